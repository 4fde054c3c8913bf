"""10,000 requests that mix drafts, a hybrid, grammars, preemption and aborts: `nox -s soak`.

Each is one of a few hundred whose answers an engine without drafts gave first.
"""

import random
from collections import Counter

import psutil
import pytest

from ferrule import LLM, SamplingParams
from tests.speculation.drafters import save_with_mtp
from tests.speculation.guessing import count_lags, draft_in_full, overlap_on_the_cpu
from tests.speculation.test_constraints import CASES, EOS, VOCAB_SIZE, params
from tests.support.text import sentencepiece_tokenizer

pytestmark = pytest.mark.slow

NUM_KINDS, NUM_ROUNDS, NUM_SETTLING_ROUNDS, MAX_OPEN = 300, 10, 3, 10
MAX_GROWTH_BYTES = 4 * 2**20
OPTIONS = {"device": "cpu", "dtype": "float32", "max_model_len": 160, "reasoning_parser": "qwen3"}
CRAMPED = {"max_num_seqs": 8, "num_gpu_blocks_override": 18, "max_num_batched_tokens": 64}


def make_kinds(rng):
    """Prompts that share prefixes, each with its `SamplingParams`."""
    stems = ["".join(rng.choices("abcdef() ", k=70)) for _ in range(6)]
    rules = [*map(params, CASES), *[SamplingParams()] * 4]
    for _ in range(NUM_KINDS):
        wanted = rng.choice(rules).clone()
        wanted.max_tokens, wanted.n = rng.randint(1, 40), rng.choice([1, 1, 1, 3])
        wanted.min_tokens = min(wanted.min_tokens, wanted.max_tokens)
        wanted.seed, wanted.temperature = rng.getrandbits(31), rng.choice([0.5, 1, 2])
        yield rng.choice(stems)[: rng.randint(1, 70)] + "<think>", wanted


def run_round(engine, kinds, answers, rng, request_ids, outcomes):
    """Requests come in bursts, as steps that compute a prompt make no drafts."""
    waiting, open_kinds = list(request_ids), {}
    while waiting or open_kinds:
        if rng.random() < 0.15 or not open_kinds:
            for _ in range(min(MAX_OPEN - len(open_kinds), len(waiting))):
                kind = open_kinds[waiting[-1]] = rng.randrange(len(kinds))
                engine.add_request(waiting.pop(), *kinds[kind])
        if rng.random() < 0.02:
            engine.abort_request(request_id := rng.choice(list(open_kinds)))
            del open_kinds[request_id]
            outcomes["aborted"] += 1
        for output in engine.step():
            expected = answers[open_kinds[output.request_id]]
            if output.finished:
                assert output.outputs == expected
                del open_kinds[output.request_id]
                outcomes["answered"] += 1
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize(("method", "round_size"), [("mtp", 1000), ("suffix", 200)])
def test_every_answer_is_the_plain_one_and_nothing_leaks(
    tmp_path, monkeypatch, record_property, method, round_size
):
    overlap_on_the_cpu(monkeypatch)
    lags = count_lags(monkeypatch)
    draft_in_full(monkeypatch)
    folder = save_with_mtp(tmp_path, "qwen3_5", vocab_size=VOCAB_SIZE, eos_token_id=EOS)
    sentencepiece_tokenizer().wrapped.save_pretrained(folder)
    rng, outcomes, resident = random.Random(0), Counter(), []
    kinds = list(make_kinds(rng))
    with LLM(folder, **OPTIONS) as llm:
        answers = [each.outputs for each in llm.generate(*zip(*kinds, strict=True), use_tqdm=False)]

    config = {"method": method, "num_speculative_tokens": 4}
    with LLM(
        folder, speculative_config=config, kv_offloading_size=0.002, **OPTIONS | CRAMPED
    ) as llm:
        core = llm.llm_engine._core
        for index in range(NUM_ROUNDS):
            request_ids = (f"{index}.{count}" for count in range(round_size))
            run_round(llm.llm_engine, kinds, answers, rng, request_ids, outcomes)
            scheduler, stats = core._scheduler, core.stats()
            assert stats.num_used_blocks == 0
            assert scheduler.states.pool.num_free == core.info.num_state_slots
            assert scheduler.batch.num_lendable == core.info.limits.max_num_seqs
            assert not core._matchers._compilations
            resident.append(psutil.Process().memory_info().rss)

    shown = " ".join(f"{size / 2**20:.1f}" for size in resident)
    record_property("measured", f"{method}: {dict(outcomes)}; resident MiB by round: {shown}")
    record_property(
        "measured",
        f"{method}: {stats.num_accepted_tokens} of {stats.num_draft_tokens} guesses accepted, "
        f"{stats.num_preemptions} preemptions, {stats.num_cached_tokens} cached tokens, "
        f"{lags.total()} drafts overlapped",
    )
    assert outcomes.total() == NUM_ROUNDS * round_size
    assert min(outcomes["aborted"], stats.num_preemptions) > round_size / 10
    assert min(stats.num_accepted_tokens, stats.num_cached_tokens) > round_size
    assert stats.num_restored_tokens > 0
    assert method != "mtp" or len(lags) == 5
    assert resident[-1] - max(resident[:NUM_SETTLING_ROUNDS]) < MAX_GROWTH_BYTES
