"""Suffix drafts, against a search of every text that a sequence may see."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule import LLM, SamplingParams
from ferrule.scheduling.speculation import suffix
from ferrule.scheduling.speculation.proposer import NO_GUESS
from tests.speculation.guessing import make_drafts_free
from tests.support.simulator import make_info
from tests.support.tiny_models import save_quick_llama


class Rig:
    def __init__(self, **options):
        usual = {"depth": 24, "factor": 1, "keeps_replies": True, "is_shared": False}
        self.lookup = suffix.SuffixLookup(make_info(max_num_seqs=1), **usual | options)
        self.generation = 0

    def batch(self, text, salt, prompt_len=0):
        self.generation += 1
        sequence = SimpleNamespace(
            request=SimpleNamespace(cache_salt=salt),
            request_state=SimpleNamespace(prompt_len=prompt_len),
        )
        return SimpleNamespace(
            token_ids=np.array([text], np.int32),
            num_tokens=np.array([len(text)]),
            generations=np.array([self.generation]),
            sequences=[sequence],
            tokens=lambda row: np.array(text, np.int32),
        )

    def finish(self, prompt, reply, salt=None):
        self.lookup.remember(self.batch([*prompt, *reply], salt, len(prompt)), 0)

    def draft(self, text, salt=None):
        (guesses,) = self.lookup.propose(self.batch(text, salt), np.array([0]), np.array([30]))
        return [each for each in guesses.tolist() if each != NO_GUESS]


@pytest.mark.parametrize(
    ("factor", "match", "length"), [(1, 1, 1), (1, 7, 7), (1, 40, 24), (0.5, 1, 0), (2.5, 3, 7)]
)
def test_a_draft_reaches_as_far_as_its_match(factor, match, length):
    text = [*range(100), 500, *range(10, 10 + match)]
    assert Rig(factor=factor).draft(text) == list(range(10 + match, 10 + match + length))


@pytest.mark.parametrize(
    ("options", "first", "second", "is_seen"),
    [
        ({}, None, None, False),
        ({}, "", "", False),
        ({}, "a", "a", True),
        ({}, "a", "b", False),
        ({}, "a", None, False),
        ({"is_shared": True}, None, None, True),
        ({"is_shared": True}, "a", None, False),
        ({"is_shared": True}, None, "a", False),
        ({"keeps_replies": False}, "a", "a", False),
    ],
)
def test_who_drafts_from_a_reply(options, first, second, is_seen):
    rig = Rig(**options)
    rig.finish([50, 51, 52], [1, 2, 3, 4, 5], first)
    assert rig.draft([9, 1, 2, 3], second) == [4, 5] * is_seen
    assert rig.draft([50, 51], second) == []  # a prompt is never kept
    rig.lookup.forget()
    assert rig.draft([9, 1, 2, 3], second) == []


def test_no_draft_crosses_into_another_reply_as_the_ring_and_the_table_overflow(monkeypatch):
    monkeypatch.setattr(suffix, "_KEPT_TOKENS", 64)
    monkeypatch.setattr(suffix, "_TABLE_BITS", 6)
    rng, rig, replies, num_found = random.Random(0), Rig(factor=3), {"a": [], "b": []}, 0
    for _ in range(400):
        salt = rng.choice("ab")
        replies[salt].append(bytes(rng.choices(range(8), k=rng.randint(0, 40))))
        rig.finish([], replies[salt][-1], salt)
        text, salt = rng.sample(range(8), 4), rng.choice("ab")
        if draft := rig.draft(text, salt):
            num_found += 1
            match = text[len(text) - -(-len(draft) // 3) :]
            assert any(bytes(match + draft) in reply for reply in replies[salt][-64:])
    assert num_found > 50


def test_an_engine_drafts_a_repeated_reply_only_under_its_salt(tmp_path, monkeypatch):
    make_drafts_free(monkeypatch)
    params = SamplingParams(max_tokens=60, seed=0, temperature=2, ignore_eos=True)
    options = {"skip_tokenizer_init": True, "max_model_len": 128, "max_num_seqs": 2}
    with LLM(save_quick_llama(tmp_path), speculative_config={"method": "suffix"}, **options) as llm:

        def run(salt):
            stats, prompt = (
                llm.llm_engine._core.stats,
                {"prompt_token_ids": [5], "cache_salt": salt},
            )
            before = sum(stats().num_accepted_by_position)
            (output,) = llm.generate(prompt, params, use_tqdm=False)
            return output.outputs[0].token_ids, sum(stats().num_accepted_by_position) - before

        texts, accepted = zip(*map(run, "aab"), strict=True)
    assert texts[0] == texts[1] == texts[2]
    assert max(accepted[0], accepted[2]) < 5 < 40 < accepted[1]
