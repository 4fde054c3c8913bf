"""Prefixes that leave the device come back from host memory, beside the steps of others."""

from contextlib import closing

import numpy as np
import pytest

from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from tests.support.simulator import VOCAB_SIZE, Simulator, expected_tokens, make_info

LENGTH = 6001


@pytest.fixture(params=[790, 1200], ids=["saving the oldest", "saving all"])
def engine(request):
    sizes = {"block_size": 16, "num_blocks": 400, "max_model_len": 6100, "budget": 512}
    with closing(Engine(Simulator(make_info(num_host_pages=request.param, **sizes)))) as engine:
        yield engine


def request(seed, length=LENGTH, max_tokens=1, **fields):
    prompt_ids = np.random.default_rng(seed).integers(VOCAB_SIZE, size=length, dtype=np.int32)
    return Request(
        request_id=str(seed), prompt_ids=prompt_ids, seed=0, max_tokens=max_tokens, **fields
    )


def run(engine, *requests):
    """The last request's cached tokens, and the steps."""
    steps = engine._executor.steps
    steps.clear()
    for each in requests:
        engine.add(each)
    updates = []
    while engine.has_unfinished:
        updates += engine.step()
    own = [update for update in updates if update.request_id == each.request_id]
    token_ids = [token_id for update in own for token_id in update.token_ids]
    assert token_ids == expected_tokens(each, 0, len(each.prompt_ids) + each.max_tokens)
    return own[0].num_cached_tokens, steps


def count(copies, is_load):
    return sum(len(run.blocks) for run in copies if run.is_load == is_load)


def test_a_prefix_loads_beside_a_decode_which_never_waits_for_it(engine):
    run(engine, request(1))
    run(engine, request(2))
    num_cached, steps = run(engine, request(3, length=3, max_tokens=30), request(1))
    assert num_cached == LENGTH - 1
    assert not any(count(step.copies_before, is_load=True) for step in steps)
    assert sum(count(step.copies_beside, is_load=True) > 0 for step in steps) > 1
    assert len(steps) == 30


def test_alone_it_waits_for_no_other_step(engine):
    run(engine, request(1))
    run(engine, request(2))
    num_cached, (step,) = run(engine, request(1))
    assert num_cached == LENGTH - 1
    assert engine.stats().num_restored_tokens == 16 * count(step.copies_before, is_load=True) > 5000


def test_in_a_full_cache_no_step_waits_for_blocks_to_be_saved(engine):
    run(engine, request(1))
    run(engine, request(2))
    run(engine, request(4, length=3))  # any step will do, to save the first blocks beside
    _, steps = run(engine, request(3))
    assert not any(step.copies_before for step in steps)
    assert run(engine, request(2))[0] == LENGTH - 1


def test_a_large_host_has_a_prompts_blocks_before_they_are_evicted(engine):
    run(engine, request(1, max_tokens=2))
    is_large = engine.info.num_host_pages >= 2 * engine.info.num_blocks
    assert (engine.stats().num_used_host_pages == LENGTH // 16) == is_large


def test_another_salt_and_a_reset_find_nothing(engine):
    run(engine, request(1, cache_salt="a"))
    run(engine, request(2))
    assert run(engine, request(1, cache_salt="b"))[0] == 0
    assert engine.reset_prefix_cache()
    assert engine.stats().num_used_host_pages == 0
    assert run(engine, request(1, cache_salt="a"))[0] == 0


def test_blocks_of_a_sequence_that_failed_leave_the_host_too(engine):
    run(engine, request(1))
    run(engine, request(2))
    engine.add(request(1, allowed_token_ids=frozenset([0]), bad_words=((0,),)))
    assert [update.finish_reason for update in engine.step()] == ["error"]
    assert run(engine, request(1))[0] == 0
