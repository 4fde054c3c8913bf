"""Updates, pauses and sleep reach every replica."""

import asyncio

import pytest

from ferrule import EngineNotReadyError, SamplingParams
from ferrule.cluster import replicas
from ferrule.cluster.replica import readable
from tests.training import test_async
from tests.training.policies import EVERY_LOGPROB, EXTENSION, PROMPTS, answers, rows


@pytest.fixture(scope="module")
def pair(old):
    with old.start(device="cpu", data_parallel_size=2, worker_extension_cls=EXTENSION) as llm:
        yield llm


@pytest.fixture
def llm(pair, old):
    pair.update_weights(old.folder)
    return pair


def answers_of_each(llm):
    """A lone request with a salt of its own goes to the replica whose turn it is."""
    salted = [PROMPTS[0] | {"cache_salt": salt} for salt in "ab"]
    return [answers(llm, [prompt]) for prompt in salted]


def test_an_update_and_sleep(llm, old, new, expected):
    assert llm.collective_rpc("place") == [[0, 0], [1, 0]]
    assert answers_of_each(llm) == [expected[old][:3]] * 2
    version = llm.weight_version
    assert llm.update_weights(new.tensors) == version + 1
    assert answers_of_each(llm) == [expected[new][:3]] * 2
    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(EngineNotReadyError, match="lacks some of its weights"):
        answers(llm)
    assert llm.update_weights(old.folder) == version + 2
    assert answers_of_each(llm) == [expected[old][:3]] * 2


def test_a_refusal_changes_nothing(llm, old, new, expected):
    with pytest.raises(ValueError, match="no weight was changed"):
        llm.update_weights(new.tensors | {"odd": new.tensors["model.norm.weight"]})
    with pytest.raises(TypeError):
        llm.collective_rpc("describe", args=[object()])
    assert answers_of_each(llm) == [expected[old][:3]] * 2


def test_replicas_that_part_ways_refuse_work(llm, new):
    llm.collective_rpc("load_in_replica", args=[str(new.folder / "model.safetensors"), 1])
    with pytest.raises(EngineNotReadyError):
        answers(llm)


def test_news_that_comes_late_keeps_its_version(llm, old, new, expected):
    engine, version = llm.llm_engine, llm.weight_version
    engine.add_request("late", PROMPTS[0], SamplingParams(temperature=0, max_tokens=1, logprobs=-1))
    channels = [replica.channel for replica in engine._core._replicas]
    for replica in engine._core._replicas:
        replica.flush(None)
    while engine._core._requests:  # as if it had ended just before the replica heard of the update
        readable(channels, 1)
        engine._core.call("place", [], {}, None)
    llm.update_weights(new.folder)
    (output,) = engine.step()
    assert (output.first_weight_version, output.weight_version) == (version, version)
    assert rows([output]) == expected[old][:1]
    (later,) = llm.generate(PROMPTS[0], EVERY_LOGPROB, use_tqdm=False)
    assert (later.first_weight_version, later.weight_version) == (version + 1, version + 1)


def test_a_replica_that_is_held_is_not_taken_for_dead(llm, old, expected, monkeypatch):
    engine = llm.llm_engine
    engine._steer("pause", clear_cache=True)
    engine.add_request("held", PROMPTS[0], EVERY_LOGPROB)
    with monkeypatch.context() as patch:
        patch.setattr(replicas, "_GRACE_SECONDS", -engine._core._timeout)
        assert [engine.step() for _ in range(3)] == [[], [], []]
    engine._steer("resume")
    while engine.has_unfinished_requests():
        outputs = engine.step()
    assert rows(outputs) == expected[old][:3]
    assert len(llm.collective_rpc("place")) == 2


@pytest.mark.slow
def test_an_update_in_a_pause(old, new, expected):
    with test_async.start(old, data_parallel_size=2) as engine:
        test_async.test_an_update_in_a_pause(engine, old, new, expected)
        assert len(asyncio.run(engine.collective_rpc("place"))) == 2
