"""The drafts that are made with no `speculative_config`."""

import random

import numpy as np
import pytest

from ferrule import LLM, SamplingParams
from ferrule.backend import DraftCost
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.scheduling.speculation import thrifty
from ferrule.scheduling.speculation.thrifty import longest_match
from ferrule.worker.protocol import SamplerSettings
from tests.speculation.guessing import what_was_said
from tests.support.simulator import VOCAB_SIZE, Simulator, expected_tokens, make_info, run_and_check
from tests.support.tiny_models import save_tiny

LIKE_A_GPU, LIKE_A_CPU = DraftCost(1.0, 0.03), DraftCost(0.1, 0.25)
OPTIONS = {"dtype": "float32", "max_model_len": 128, "skip_tokenizer_init": True}
FEW = {"max_tokens": 100, "ignore_eos": True, "allowed_token_ids": [3, 4], "logprobs": 1}
PARAMS = SamplingParams(temperature=0.3, seed=1, **FEW)


class Meter(Simulator):
    """It counts the steps that began with none in flight."""

    num_in_flight = num_idle_starts = 0

    def execute(self, step):
        self.num_idle_starts += not self.num_in_flight
        self.num_in_flight += 1
        result = super().execute(step)

        def wait():
            self.num_in_flight -= 1
            return result()

        return wait


def start(cost=LIKE_A_GPU, **fields):
    sizes = {"max_model_len": 1024, "num_blocks": 600, "max_num_seqs": 32}
    device = Meter(make_info(draft_cost=cost, **sizes | fields))
    return Engine(device, default_drafts=True, prefix_caching=False), device


def request(index=0, **fields):
    fields = {"seed": index, "max_tokens": 400} | fields
    return Request(request_id=str(index), prompt_ids=np.array([index, 1, 2], np.int32), **fields)


def run(engine, *requests):
    """Returns each step's number of tokens."""
    first = len(engine.executor.steps)
    run_and_check(engine, requests)
    assert engine.stats().num_used_blocks == 0
    return [len(step.token_ids) for step in engine.executor.steps[first:]]


def test_the_longest_match_is_the_one_that_a_plain_search_finds():
    rng = random.Random(0)
    for _ in range(500):
        text = rng.choices(range(rng.choice([2, 3])), k=rng.randint(1, 40))
        size, end = max(
            (size, end)
            for end in range(len(text))
            for size in range(end + 1)
            if text[end - size : end] == text[len(text) - size :]
        )
        assert longest_match(np.array(text)) == ((len(text) - end) * (size >= 4), size)


@pytest.mark.parametrize("cost", [LIKE_A_GPU, LIKE_A_CPU])
@pytest.mark.parametrize("worker", [{"overlap": 0}, {}, {"defers_sampling": True}], ids=str)
def test_a_text_that_repeats_itself_comes_many_tokens_a_step(cost, worker):
    engine, _ = start(cost, **worker)
    assert len(run(engine, request(allowed_token_ids=frozenset([5]), bad_words=((1, 2),)))) < 60


@pytest.mark.parametrize("cost", [LIKE_A_GPU, LIKE_A_CPU])
@pytest.mark.parametrize("length", [75, 256, 1000])
@pytest.mark.parametrize("size", [4, 64])
def test_guesses_that_are_all_wrong_cost_under_three_percent(monkeypatch, cost, length, size):
    wanted = request(max_tokens=length)
    text = [*wanted.prompt_ids, *expected_tokens(wanted, 0, 3 + length), 0]

    def misleading(token_ids):
        wrong = (d for d in range(1, len(token_ids)) if token_ids[-d] != text[len(token_ids)])
        return next(wrong), size

    monkeypatch.setattr(thrifty, "longest_match", misleading)
    engine, device = start(cost)
    run(engine, wanted)
    stats = engine.stats()
    assert stats.num_drafts > stats.num_accepted_tokens == 0
    assert stats.num_drafts * cost.fixed + stats.num_draft_tokens * cost.per_token <= 0.03 * length
    assert device.num_idle_starts <= 1 + 2 * stats.num_drafts


@pytest.mark.parametrize("seed", range(20))
def test_a_lone_requests_steps_do_not_depend_on_earlier_ones(seed):
    rng = random.Random(seed)

    def drawn(index):
        settings = SamplerSettings(presence_penalty=rng.choice([0, 0, 1]))
        allowed = rng.sample(range(VOCAB_SIZE), 2)
        stops = frozenset(allowed[:1] if index % 2 else ())  # which leave a step in flight
        fields = {"allowed_token_ids": frozenset(allowed), "stop_token_ids": stops}
        return request(index, settings=settings, min_tokens=rng.choice([0, 9]), **fields)

    (fresh, _), (used, _), lone = start(), start(num_blocks=300), drawn(4)
    run(used, *map(drawn, range(3)))
    run(used, drawn(1))
    assert run(used, lone) == run(fresh, lone)
    assert fresh.stats().num_drafts > 0


def test_several_sequences_run_as_with_no_drafts(monkeypatch):
    monkeypatch.delattr(thrifty, "longest_match")
    engine, device = start()
    requests = [request(index, allowed_token_ids=frozenset([5])) for index in range(2)]
    assert run(engine, *requests) == [6] + [2] * 399
    assert device.num_idle_starts == 1


def drafts_of(folder, **options):
    with LLM(folder, **{"device": "cpu"} | OPTIONS | options) as llm:
        said = what_was_said(llm.generate([[3, 4, 3]], PARAMS, use_tqdm=False))
        stats = llm.llm_engine._core.stats()
    assert stats.num_late_compilations == 0
    return said, stats.num_draft_tokens


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_they_are_on_until_turned_off_and_change_no_output(tmp_path, name):
    said, num_drafted = drafts_of(folder := save_tiny(tmp_path, name))
    assert num_drafted > 0
    assert drafts_of(folder, speculative_config={"method": "none"}) == (said, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", {}),
        ("llama", {"load_format": "dummy"}),
        pytest.param("llama", {"device": "static"}, marks=pytest.mark.slow),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_where_they_are_off_the_engine_runs_without(tmp_path, name, options):
    assert drafts_of(save_tiny(tmp_path, name), **options)[1] == 0


@pytest.mark.gpu
def test_on_a_gpu_a_lone_request_repeats_to_the_bit(tmp_path):
    folder = save_tiny(tmp_path, "llama")
    options = {"device": "cuda", "dtype": "bfloat16", "gpu_memory_utilization": 0.04}
    said, num_drafted = drafts_of(folder, **options)
    assert num_drafted > 0
    assert drafts_of(folder, **options) == (said, num_drafted)
