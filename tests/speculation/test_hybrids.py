"""Drafts in models with recurrent layers: the same tokens, and on the CPU the same logprobs."""

from functools import cache

import numpy as np
import pytest

from ferrule import LLM, SamplingParams
from ferrule.scheduling.speculation.speculator import Speculation
from tests.speculation.guessing import (
    NGRAM,
    ON_A_GPU,
    knowing,
    make_drafts_free,
    silent,
    what_was_said,
)
from tests.support.tiny_models import TINY, TINY_HYBRIDS, save_tiny

ONE_OF_EACH_OP = ["qwen3_5", "granite4", "lfm2"]
OPTIONS = {"device": "cpu", "dtype": "float32", "max_model_len": 192, "max_num_seqs": 6}
PROMPTS = [np.random.default_rng(size).integers(250, size=size).tolist() for size in (70, 9, 47)]
PARAMS = [
    SamplingParams(max_tokens=60, seed=seed, logprobs=2, ignore_eos=True, **fields)
    for seed, fields in enumerate([{"n": 3}, {"temperature": 0}, {"frequency_penalty": 0.5}])
]


@pytest.fixture(autouse=True)
def _free_drafts(monkeypatch):
    make_drafts_free(monkeypatch)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_tiny(tmp_path_factory.mktemp(name), name))


def start(folder, **options):
    return LLM(folder, skip_tokenizer_init=True, **OPTIONS | options)


def two_turns(llm, params=PARAMS):
    """Each second prompt goes on from a first reply."""
    first = llm.generate(PROMPTS, params, use_tqdm=False)
    prompts = [[*each.prompt_token_ids, *each.outputs[0].token_ids, 7] for each in first]
    return first + llm.generate(prompts, params, use_tqdm=False)


def with_and_without_drafts(folder, params=PARAMS, **options):
    with start(folder, **options) as llm:
        expected = two_turns(llm, params)
    with start(folder, speculative_config=NGRAM, **options) as llm:
        engine = llm.llm_engine._core
        engine.speculate(Speculation(knowing(expected, TINY["vocab_size"]), 4))
        found, stats = two_turns(llm, params), engine.stats()
        assert what_was_said(found) == what_was_said(expected)
        assert stats.num_generated_tokens / 3 < stats.num_accepted_tokens < stats.num_draft_tokens
        assert stats.num_accepted_by_position[-1] > 0, "no draft was accepted whole"
        assert engine._scheduler.states.pool.num_free == engine.info.num_state_slots
        assert stats.num_late_compilations == 0
    return found, expected, stats


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x in ONE_OF_EACH_OP else pytest.mark.slow) for x in TINY_HYBRIDS],
)
def test_states_and_their_snapshots_are_right_to_the_bit(saved, name):
    found, expected, _ = with_and_without_drafts(saved(name), dtype="bfloat16")
    hits = [[output.num_cached_tokens for output in outputs] for outputs in (found, expected)]
    assert hits == [[0, 0, 0, 128, 64, 96]] * 2  # each reply's last whole block


def test_drafts_longer_than_the_workers_replay_are_refused(saved):
    with start(saved("qwen3_5"), speculative_config=NGRAM) as llm:  # noqa: SIM117
        with pytest.raises(ValueError, match="take drafts of 5 tokens only in a worker"):
            llm.llm_engine._core.speculate(Speculation(silent(), 5))


def test_with_preemption_and_host_memory(saved):
    options = {"num_gpu_blocks_override": 16, "kv_offloading_size": 0.01}
    *_, stats = with_and_without_drafts(saved("qwen3_5"), **options)
    assert stats.num_preemptions > 0
    assert stats.num_restored_tokens > 0


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel_size": 3}, marks=pytest.mark.slow),
        pytest.param(ON_A_GPU, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ONE_OF_EACH_OP)
def test_on_other_workers(saved, name, options):
    with_and_without_drafts(saved(name), **options)


def check_a_short_reply(folder, **options):
    """For devices that round a step of another size differently."""
    params = SamplingParams(max_tokens=16, temperature=0, logprobs=0, ignore_eos=True)
    with start(folder, speculative_config=NGRAM, **options) as llm:
        engine = llm.llm_engine._core
        engine.speculate(Speculation(silent(), 3))
        (expected,) = llm.generate([PROMPTS[1]], params, use_tqdm=False)
        engine.speculate(Speculation(knowing([expected], TINY["vocab_size"]), 3))
        (found,) = llm.generate([PROMPTS[1]], params, use_tqdm=False)
        stats = engine.stats()
    (sample,), (wanted,) = found.outputs, expected.outputs
    assert sample.token_ids == wanted.token_ids
    assert sample.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)
    assert 3 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert stats.num_late_compilations == 0
