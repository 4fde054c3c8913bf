"""The scheduler with more adapters than slots, against a simulated worker."""

import gc
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from ferrule.cluster.engine_link import RequestReceiver, RequestSender
from ferrule.cluster.engine_messages import Add, AddPiece, DropAdapter
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.weights.adapter import Adapter, Factors
from tests.scheduling.test_properties import random_info
from tests.support.simulator import VOCAB_SIZE, Simulator, expected_tokens, make_info


def adapter(number, num_pieces=1):
    pieces = [[Factors(str(number), num_pieces, bytearray(), bytearray())]] * num_pieces
    return Adapter(b"%d" % number, pieces)


def number_of(request):
    return int(request.adapter.digest) if request.adapter else 0


class SlottedSimulator(Simulator):
    """Adapter `n` adds `n` to each token id, so a wrong slot or a shared block shows."""

    def __init__(self, info):
        super().__init__(info)
        self.slots, self.loads = {}, []

    def _forward(self, step):
        for slot, is_first, (factors,) in step.adapter_writes:
            self.slots[slot] = [factors] if is_first else [*self.slots[slot], factors]
            self.loads += [int(factors.target)] * is_first
        token_ids = []
        for token_id, slot in zip(step.token_ids.tolist(), step.adapter_slots, strict=True):
            token_id, number = token_id if token_id >= 0 else self._last[~token_id], 0
            if slot >= 0:
                first = self.slots[slot][0]
                assert self.slots[slot] == [first] * first.rank, "the adapter is not whole"
                number = int(first.target)
            token_ids.append((token_id + number) % VOCAB_SIZE)
        return super()._forward(replace(step, token_ids=np.array(token_ids, np.int32)))


def expected(request, index, max_len, rope_switch):
    token_ids, prompt_len = request.prompt_ids.tolist(), len(request.prompt_ids)
    while len(token_ids) < max_len:
        seen = replace(request, prompt_ids=(np.array(token_ids) + number_of(request)) % VOCAB_SIZE)
        token_ids += expected_tokens(seen, index, len(token_ids) + 1, rope_switch)
    return token_ids[prompt_len:]


def request(request_id, adapter, max_tokens=4, prompt=(1, 2, 3), **fields):
    fields |= {"request_id": str(request_id), "prompt_ids": np.array(prompt, np.int32)}
    return Request(adapter=adapter, max_tokens=max_tokens, seed=0, stream=True, **fields)


def start(num_slots, **sizes):
    worker = SlottedSimulator(make_info(num_adapter_slots=num_slots, **sizes))
    return worker, Engine(worker)


def drain(engine):
    """The requests' ids, in the order of their ends."""
    ended = []
    while engine.has_unfinished:
        ended += [update.request_id for update in engine.step() if update.finish_reason]
    return ended


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)], ids=str
)
def test_random_traffic_ends_with_each_requests_own_tokens(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        info = replace(random_info(rng), num_adapter_slots=rng.choice([1, 2, 3]))
        engine = Engine(SlottedSimulator(info), prefix_caching=rng.random() < 0.8)
        adapters = [None, *(adapter(number, rng.choice([1, 1, 4])) for number in range(1, 6))]
        stem, added, outputs = rng.choices(range(VOCAB_SIZE), k=10), {}, defaultdict(list)
        for tick in range(5000):
            if tick < 30 and rng.random() < 0.5:
                fields = {"n": rng.choice([1, 1, 3]), "priority": rng.choice([0, 0, 0, -1])}
                prompt = stem[: rng.randint(1, 10)]
                new = request(tick, rng.choice(adapters), rng.randint(1, 8), prompt, **fields)
                if len(prompt) + new.max_tokens <= info.num_blocks * info.block_size:
                    engine.add(new)
                    added[new.request_id] = new
            if tick < 40 and added and rng.random() < 0.1:
                engine.abort(added.pop(rng.choice(list(added))).request_id)
            for update in engine.step():
                outputs[update.request_id, update.index] += update.token_ids
            if tick > 30 and not engine.has_unfinished:
                break
        assert not engine.has_unfinished, seed
        for each in added.values():
            for index in range(each.n):
                wanted = expected(each, index, engine.check(each), info.rope_switch)
                assert outputs[each.request_id, index] == wanted, seed


def test_a_backlog_runs_one_adapter_after_another_and_base_requests_pass():
    worker, engine = start(1, max_num_seqs=16)
    for index in range(12):
        engine.add(request(index, [adapter(1), adapter(2), None][index % 3]))
    assert set(drain(engine)[-4:]) == {"1", "4", "7", "10"}
    assert worker.loads == [1, 2]
    assert len(worker.steps[0].admissions) == 8


def test_a_stream_of_newcomers_starves_nobody_and_only_one_slot_drains():
    _, engine = start(2, max_num_seqs=32, num_blocks=256)
    first_tokens = {}
    for tick in range(40):
        for number in (1, 2):
            engine.add(request(f"{number}:{tick}", adapter(number), max_tokens=6))
        if tick == 5:
            engine.add(request("rare", adapter(3)))
        for update in engine.step():
            first_tokens.setdefault(update.request_id, tick)
    assert first_tokens["rare"] <= 5 + 6 + 3
    assert min(first_tokens[f"{number}:8"] for number in (1, 2)) <= 8 + 1


def test_the_least_recently_used_slot_goes():
    worker, engine = start(2)
    for index, number in enumerate([1, 2, 1, 3, 1, 2]):
        engine.add(request(index, adapter(number)))
        drain(engine)
    assert worker.loads == [1, 2, 3, 2]


def test_a_load_goes_in_pieces_while_others_run_and_at_once_otherwise():
    worker, engine = start(2, overlap=0)
    engine.add(request("running", adapter(1, num_pieces=5), max_tokens=20))
    engine.step()
    engine.add(request("new", adapter(2, num_pieces=5)))
    assert drain(engine) == ["new", "running"]
    assert [len(step.adapter_writes) for step in worker.steps] == [5, 1, 1, 1, 1, 1] + [0] * 14


def test_slots_are_written_again_after_a_failed_step():
    worker, engine = start(1)
    engine.add(request("lost", adapter(1)))
    worker.before_step = lambda step: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.step()
    worker.before_step = lambda step: None
    engine.add(request("next", adapter(1)))
    assert drain(engine) == ["next"]
    assert worker.loads == [1]


def test_weights_cross_to_another_process_once_and_are_dropped_with_the_senders():
    sender, receiver, own = RequestSender(), RequestReceiver(), adapter(1, num_pieces=2)

    def send(*requests):
        *others, add = sender.commands(list(requests))
        for command in others:
            receiver.obey(command)
        assert isinstance(add, Add)
        for sent, got, given in zip(add.requests, receiver.requests(add), requests, strict=True):
            assert not (sent.adapter and sent.adapter.pieces)
            assert not given.adapter or got.adapter.pieces == own.pieces
        return [type(command) for command in others]

    assert send(request(0, own), request(1, own)) == [AddPiece, AddPiece]
    assert send(request(2, own), request(3, None)) == []
    own = adapter(1, num_pieces=2)
    gc.collect(0)
    assert send(request(4, own)) == [DropAdapter, AddPiece, AddPiece]
