"""Steps that follow a drafter's draft before the host has seen how much of it was accepted."""

# ruff: noqa: F401, F811 - fixtures of another file

import numpy as np
import pytest

from ferrule import SamplingParams
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.speculation import speculator
from ferrule.scheduling.speculation.drafter import Drafter
from ferrule.scheduling.speculation.speculator import Speculation
from ferrule.worker.protocol import SamplerSettings
from tests.speculation import drafters
from tests.speculation.drafters import assert_drafted_as, record_drafts
from tests.speculation.guessing import (
    ON_A_GPU,
    count_lags,
    overlap_on_the_cpu,
    what_was_said,
)
from tests.speculation.test_drafters import (
    MTP,
    STEM,
    _long_drafts,
    check,
    eagle3,
    llama,
    pair,
    start,
    with_mtp,
)
from tests.speculation.test_policy import request
from tests.support.simulator import Simulator, expected_tokens, make_info
from tests.support.tiny_models import save_tiny

WORKERS = [{}, pytest.param(ON_A_GPU, marks=pytest.mark.gpu)]
LONG = SamplingParams(max_tokens=70, seed=0, temperature=2, logprobs=0, ignore_eos=True)


@pytest.fixture
def lags(monkeypatch):
    overlap_on_the_cpu(monkeypatch)
    return count_lags(monkeypatch)


def simulated(wanted, spoil=lambda index, result: result):
    """The launches and the waits of one request, with drafts of two."""
    device, events = Simulator(make_info(has_drafter=True, overlaps_drafts=True)), []
    execute = device.execute

    def noting(step):
        events.append(step.graph)
        index, wait = len(device.steps), execute(step)

        def result():
            events.append(f"{step.graph} is back")
            return spoil(index, wait()) if step.graph == "model" else wait()

        return result

    device.execute, engine, token_ids = noting, Engine(device), []
    engine.speculate(Speculation(Drafter(device), 2))
    engine.add(wanted)
    while engine.has_unfinished:
        token_ids += (each for update in engine.step() for each in update.token_ids)
    assert token_ids == expected_tokens(wanted, 0, engine.check(wanted))
    return events


def test_each_step_is_launched_before_the_last_is_back():
    events = simulated(request(max_tokens=60))
    launches = ["accept", "draft_head", "draft_head", "model"]
    waits = [f"{graph} is back" for graph in launches[1:]]
    assert events[events.index("accept") :][:70] == (launches + waits) * 10


def test_a_request_with_a_penalty_has_the_host_accept_its_drafts():
    events = simulated(request(max_tokens=60, settings=SamplerSettings(presence_penalty=1)))
    assert "draft_head" in events
    assert "accept" not in events


def test_after_a_draft_that_overflows_the_steps_ahead_are_dropped():
    def spoil(index, result):
        return result._replace(token_ids=np.full(3, -1)) if index == 8 else result

    events = simulated(request(max_tokens=60), spoil)
    assert 0 < events.count("accept") < 8


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_guesses_and_answers_are_those_of_transformers(pair, lags, monkeypatch, options):
    folder, config, reference = pair
    check(folder, config, reference(), monkeypatch, with_logits=not options, **options)
    assert lags.keys() == {0, 1, 2, 3}


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_drafters_cache_stays_whole_while_it_rests(pair, lags, monkeypatch, options):
    monkeypatch.setattr(speculator, "_DRAFTER_RESTS", (2,))
    (folder, config, reference), drafts = pair, record_drafts(monkeypatch, with_logits=not options)
    with start(folder, config, **options) as llm:
        llm.generate([STEM[:20]], LONG, use_tqdm=False)
        stats = llm.llm_engine._core.stats()
    assert 10 < len(drafts) < stats.num_steps - 20
    assert lags.keys() == {0, 1}
    assert_drafted_as(reference(), drafts)


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_hybrids_snapshots_within_drafts_are_right_to_the_bit(with_mtp, lags, options):
    found = []
    for config in (None, MTP):
        with start(with_mtp("qwen3_5"), config, max_model_len=192, **options) as llm:
            first = llm.generate([STEM[:size] for size in (3, 9, 20)], LONG, use_tqdm=False)
            prompts = [[*each.prompt_token_ids, *each.outputs[0].token_ids, 7] for each in first]
            second = llm.generate(prompts, LONG, use_tqdm=False)
        found.append((what_was_said(first + second), [each.num_cached_tokens for each in second]))
    assert found[0] == found[1]
    assert found[1][1] == [64, 64, 80]
    assert lags.keys() == {0, 1, 2, 3}


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_windows_keep_what_the_shortest_case_sees(tmp_path, lags, options):
    folder = save_tiny(tmp_path / "model", "mistral", num_hidden_layers=3, sliding_window=18)
    head = drafters.save_eagle3(tmp_path / "eagle3", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    found = []
    for config in (None, {"model": head, "num_speculative_tokens": 6}):
        with start(folder, config, **options) as llm:
            found.append(what_was_said(llm.generate([[5], STEM[:7]], LONG, use_tqdm=False)))
    assert found[0] == found[1]
    assert max(lags) > 3


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_requests_that_need_the_host_may_join(pair, lags, options):
    """Their first step has rows that lag. With these logprobs, the sampler runs by itself."""
    folder, config, _ = pair
    ruled = SamplingParams(max_tokens=2, seed=1, logprobs=0, logit_bias={7: 2})
    found = []
    for each in (None, config):
        with start(folder, each, logprobs_mode="processed_logprobs", **options) as llm:
            engine, outputs, count = llm.llm_engine, {}, 0
            engine.add_request("long", {"prompt_token_ids": [5]}, LONG)
            while engine.has_unfinished_requests() or count < 30:
                if (count := count + 1) in (10, 20, 30):
                    engine.add_request(str(count), {"prompt_token_ids": STEM[:count]}, ruled)
                outputs |= {output.request_id: output.outputs for output in engine.step()}
        found.append(outputs)
    assert found[0] == found[1]
    assert lags.total() > 5


@pytest.mark.slow
def test_ranks_accept_the_same_guesses(pair, monkeypatch):
    (folder, config, reference), lags = pair, count_lags(monkeypatch)
    options = {"worker_extension_cls": "tests.speculation.overlapping.Rank"}
    options["tensor_parallel_size"] = 2
    check(folder, config, reference(), monkeypatch, with_logits=False, **options)
    assert lags.keys() == {0, 1, 2, 3}
