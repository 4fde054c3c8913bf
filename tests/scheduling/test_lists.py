"""Requests' lists and grammars: right, shared, and in nobody's way."""

import random
import socket
import weakref
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule.cluster.engine_link import RequestReceiver, RequestSender
from ferrule.cluster.engine_messages import Add
from ferrule.cluster.replica import Replica
from ferrule.ipc.channel import Channel, encode
from ferrule.scheduling.automaton import START
from ferrule.scheduling.bad_words import BadWords
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.scheduling.request import Request
from tests.support.simulator import VOCAB_SIZE, Simulator, make_info

VOCABULARY = [bytes([ord("a") + index]) for index in range(VOCAB_SIZE)]


def request(name, **fields):
    return Request(request_id=str(name), prompt_ids=np.ones(3, np.int32), **fields)


def test_bad_words_ban_what_a_plain_search_finds():
    rng = random.Random(0)
    for _ in range(300):
        words = [tuple(rng.choices(range(3), k=rng.randint(1, 6))) for _ in range(8)]
        compiled, state, output = BadWords.of(words), START, ()
        for token_id in rng.choices(range(3), k=30):
            state, output = compiled.leads.step(state, token_id), (*output, token_id)
            expected = {
                w[-1] for w in words if output[max(len(output) - len(w) + 1, 0) :] == w[:-1]
            }
            assert set(np.concatenate([compiled.whole, *compiled.completing(state)])) == expected


def test_what_prompts_share_is_sent_once_and_stays_shared():
    text, words = "a" * 100_000, BadWords.of([(1, 2, 3)])
    grammars = Grammar("regex", text), Grammar("regex", text, thinking="thinking: /a/")
    first = request(0, allowed_token_ids=frozenset(range(10_000)), bad_words=words)
    requests = [replace(first, grammar=grammars[index % 2]) for index in range(100)]
    near, far = (Channel(end, Add) for end in socket.socketpair())
    replica = Replica(0, SimpleNamespace(channel=near), make_info())
    with closing(near), closing(far):
        for each in requests:
            replica.add(each)
        replica.flush(VOCABULARY)
        (add,) = far.receive(wait=True)
    assert len(encode(add)) < 4 * len(text)
    received = list(RequestReceiver().requests(add))
    assert [each.grammar for each in received] == [each.grammar for each in requests]
    assert all(each.allowed_token_ids == first.allowed_token_ids for each in received)
    assert len({id(each.bad_words) for each in received}) == 2
    assert received[-1].bad_words.completing(words.leads.after([1, 2])) == [3]


def test_requests_with_lists_of_their_own_keep_them():
    requests = [request(index, allowed_token_ids=frozenset([index])) for index in range(3)]
    (add,) = RequestSender().commands(requests)
    assert [each.allowed_token_ids for each in RequestReceiver().requests(add)] == [{0}, {1}, {2}]


class SlowMatchers:
    """No compilation ever ends."""

    def compile(self, *_, **__):
        pass

    __init__ = poll = release = close = compile

    def is_compiling(self, key):
        return True


@pytest.fixture
def stuck(monkeypatch):
    monkeypatch.setattr("ferrule.scheduling.engine.Matchers", SlowMatchers)
    return Engine(Simulator(make_info(max_num_seqs=1)))


def test_a_plain_request_passes_any_number_of_waiting_grammars(stuck):
    for index in range(600):
        stuck.add(request(index, grammar=Grammar("regex", "a")))
    stuck.add(request("plain", max_tokens=1))
    assert [update.request_id for _ in range(3) for update in stuck.step()] == ["plain"]


def test_an_aborted_request_is_freed_wherever_it_waits(stuck):
    requests = [request(index, grammar=Grammar("regex", "a")) for index in range(300)]
    for each in (*requests, request("running", max_tokens=50)):
        stuck.add(each)
    stuck.step()
    requests.append(each := request("waiting"))
    stuck.add(each)
    for each in requests:
        stuck.abort(each.request_id)
    alive = list(map(weakref.ref, requests))
    del requests, each
    assert stuck.has_unfinished
    assert not any(ref() for ref in alive)


@pytest.mark.parametrize("is_shared", [False, True])
def test_prompts_share_a_costly_grammar_and_each_keeps_its_own_place_in_it(is_shared):
    grammar = Grammar("regex", "(ab|cd|ef){3}", is_shared=is_shared)
    texts, compilations = {}, set()
    with closing(Engine(Simulator(make_info()))) as engine:
        for index in range(300):
            fields = {"grammar": grammar, "vocabulary": VOCABULARY, "n": 2}
            engine.add(request(index, stop_token_ids=frozenset([11]), **fields))
        while engine.has_unfinished:
            for name, index, token_ids, *_ in engine.step():
                texts.setdefault((name, index), []).extend(token_ids)
                if name == "0":  # the others go on without the one that it was compiled for
                    engine.abort(name)
            compilations |= {each.key for each in engine._matchers._compilations.values()}
        assert not engine._matchers._shared
    whole = [ids for (name, _), ids in texts.items() if name != "0"]
    assert len(whole) == 598
    assert {(*ids[at : at + 2],) for ids in whole for at in (0, 2, 4, 6)} == {
        *((0, 1), (2, 3), (4, 5), (11,))
    }
    assert len(compilations) == (1 if is_shared else 300)
