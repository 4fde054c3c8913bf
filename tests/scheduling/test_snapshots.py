"""Which prefixes of a model with recurrent layers hit the cache, against a simulated worker."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from ferrule.conformance.driver import complete
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from tests.support.simulator import VOCAB_SIZE, Simulator, expected_tokens, make_info

END = VOCAB_SIZE - 1  # of a message
_ids = itertools.count()


def text(seed, length):
    return np.random.default_rng(seed).integers(END, size=length).tolist()


def hybrid(num_state_slots=24, prefix_caching=True, **sizes):
    sizes = {"block_size": 16, "num_blocks": 400, "max_model_len": 1024, "budget": 256} | sizes
    info = make_info(num_state_slots=num_state_slots, **sizes)
    return Engine(Simulator(info), prefix_caching=prefix_caching)


def request(prompt, max_tokens=2, **fields):
    return Request(
        request_id=str(next(_ids)),
        prompt_ids=np.array(prompt, np.int32),
        num_system_tokens=prompt.index(END) if END in prompt else 0,
        max_tokens=max_tokens,
        min_tokens=max_tokens,
        stop_token_ids=frozenset({END}),
        seed=0,
        **fields,
    )


def answer(engine, *requests):
    completions = complete(engine, requests)
    for each in completions[:8]:
        max_len = engine.check(each.request)
        assert each.output_ids == expected_tokens(each.request, each.index, max_len)
    assert engine._scheduler.states.pool.num_free == engine.info.num_state_slots
    return completions


def num_cached(engine, prompt, **fields):
    return answer(engine, request(prompt, **fields))[0].num_cached_tokens


def test_the_second_turn_begins_at_the_end_of_the_first_reply():
    engine, prompt = hybrid(), text(0, 100)
    (first,) = answer(engine, request(prompt, 70))
    assert num_cached(engine, [*prompt, *first.output_ids, END, *text(1, 20)]) == 160


def test_without_the_old_reasoning_it_begins_at_the_end_of_the_first_prompt():
    """The tokens that opened the reasoning lie across a block's boundary."""
    engine, history, opening = hybrid(), text(0, 94), [1, 2, 3, 4]
    answer(engine, request(history + opening, 70))
    assert num_cached(engine, [*history, 5, *text(1, 40)]) == 80


def test_the_second_conversation_begins_at_the_end_of_the_system_prompt():
    engine, system = hybrid(), [*text(0, 100), END]
    assert [num_cached(engine, system + text(seed, 90)) for seed in (1, 2)] == [0, 96]


def test_where_two_prompts_have_parted_the_third_begins():
    engine, document = hybrid(), text(0, 100)
    assert [num_cached(engine, document + text(seed, 90)) for seed in (1, 2, 3)] == [0, 0, 96]


@pytest.mark.parametrize(("salt", "expected"), [(None, [0, 96, 96]), ("other", [0, 0, 96])])
def test_of_prompts_that_wait_together_the_second_begins_where_they_part(salt, expected):
    engine, document = hybrid(), text(0, 100)
    salts = enumerate((None, salt, salt), start=1)
    requests = [request(document + text(seed, 90), cache_salt=each) for seed, each in salts]
    assert [each.num_cached_tokens for each in answer(engine, *requests)] == expected


def test_prompts_that_come_together_wait_for_the_snapshot_that_they_share():
    engine, system = hybrid(), [*text(0, 300), END]
    completions = answer(engine, *(request(system + text(seed, 20)) for seed in range(1, 7)))
    assert [each.num_cached_tokens for each in completions] == [0] + [288] * 5


def test_a_snapshot_holds_up_no_other_prompt():
    engine = hybrid()
    answer(engine, *(request(text(seed, 60), 1) for seed in range(4)))
    assert [step.layout.query_lens.tolist() for step in engine._executor.steps] == [
        [48] * 4,
        [12] * 4,
    ]


def test_one_that_would_save_little_costs_no_step():
    engine = hybrid()
    answer(engine, request(text(0, 39), 1))
    assert engine.stats().num_steps == 1


def test_any_number_of_samples_share_one_snapshot_in_a_few_slots():
    engine = hybrid(num_state_slots=4, prefix_caching=False)
    answer(engine, request(text(0, 106), 1, n=200))
    assert engine.stats().num_computed_tokens == 96 + 200 * 10


def test_a_preempted_sequence_resumes_from_the_last_snapshot_whose_blocks_are_left():
    engine = hybrid(num_blocks=13)
    answer(engine, request(text(0, 74), 34), request(text(1, 74), 34))
    assert engine.stats().num_preemptions == 1
    assert engine.stats().num_computed_tokens == 2 * (74 + 33) + (96 - 64)


def test_a_salt_and_a_reset_keep_snapshots_apart():
    engine, prompt = hybrid(), text(0, 100)
    assert [num_cached(engine, prompt, cache_salt=salt) for salt in "aba"] == [0, 0, 80]
    assert engine.reset_prefix_cache()
    assert not engine._scheduler.states.pool._hashes


def offloading():
    """Its first prompt's snapshot has left the device, whose blocks it still has."""
    engine = hybrid(num_state_slots=4, num_host_pages=1, num_host_snapshots=8)
    for seed in range(6):
        assert num_cached(engine, text(seed, 100)) == 0
    engine._executor.steps.clear()
    return engine


def test_a_snapshot_comes_back_beside_a_decode_which_never_waits_for_it():
    engine = offloading()
    _, resumed = answer(engine, request(text(9, 3), 9), request(text(0, 100)))
    assert (resumed.num_cached_tokens, engine.stats().num_restored_snapshots) == (80, 1)
    assert len(engine._executor.steps) == 9
    assert not any(step.copies_before for step in engine._executor.steps)


def test_alone_it_waits_for_no_other_step():
    engine = offloading()
    assert num_cached(engine, text(0, 100), max_tokens=1) == 80
    (step,) = engine._executor.steps
    assert [(run.is_load, run.of_states) for run in step.copies_before] == [(True, True)]


def test_a_reset_or_a_failure_takes_snapshots_from_the_host_too():
    engine = offloading()
    engine.add(replace(request(text(0, 100)), allowed_token_ids=frozenset({END})))
    assert [update.finish_reason for update in engine.step()] == ["error"]
    assert len(engine._scheduler.states.host) == 5
    assert engine.reset_prefix_cache()
    assert not len(engine._scheduler.states.host)


def test_a_sample_that_fails_leaves_no_snapshot():
    engine = hybrid()
    engine.add(replace(request(text(0, 100)), allowed_token_ids=frozenset({END})))
    while not (updates := engine.step()):
        pass
    assert updates[0].finish_reason == "error"
    assert not engine._scheduler.states.pool._hashes
