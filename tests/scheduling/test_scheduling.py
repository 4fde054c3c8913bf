from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from ferrule.backend import Buckets
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from tests.support.simulator import VOCAB_SIZE, Simulator, expected_tokens, make_info


def request(name, length, **fields):
    prompt = np.random.default_rng(list(name.encode())).integers(VOCAB_SIZE, size=length)
    return Request(request_id=name, prompt_ids=prompt.astype(np.int32), **{"seed": 0} | fields)


def start(prefix_caching=True, chunked_prefill=True, **sizes):
    simulator = Simulator(make_info(**sizes))
    engine = Engine(simulator, prefix_caching=prefix_caching, chunked_prefill=chunked_prefill)
    return engine, simulator


def run(engine, *requests):
    for each in requests:
        engine.add(each)
    updates = defaultdict(list)
    while engine.has_unfinished:
        for update in engine.step():
            updates[update.request_id].append(update)
    return updates


def tokens(updates):
    return [token_id for update in updates for token_id in update.token_ids]


def query_lens(simulator):
    return [step.layout.query_lens.tolist() for step in simulator.steps]


def test_a_long_prompt_is_chunked_beside_running_decodes():
    engine, simulator = start(budget=8)
    run(engine, request("a", 2, max_tokens=4), request("b", 20, max_tokens=1))
    assert query_lens(simulator) == [[2, 6], [1, 7], [1, 7], [1]]


def test_short_prompts_pass_a_long_one_and_leave_it_half_of_each_step():
    engine, simulator = start(budget=8)
    shorts = [request(name, 3, max_tokens=1) for name in "bc"]
    run(engine, request("a", 30, max_tokens=1), *shorts)
    assert query_lens(simulator) == [[8], [3, 5], [3, 5], [8], [4]]


def test_without_chunking_a_prompt_waits_until_it_fits_whole():
    engine, simulator = start(budget=8, max_model_len=8, chunked_prefill=False)
    run(engine, request("a", 4, max_tokens=2), request("b", 6, max_tokens=1))
    assert query_lens(simulator) == [[4], [1, 6]]


def test_prompts_and_decodes_take_turns_where_no_bucket_holds_both():
    info = make_info()
    buckets = Buckets([info.limits.shape(8, 8, 1), info.limits.shape(16, 1, 16)])
    simulator = Simulator(replace(info, buckets=buckets))
    run(Engine(simulator), request("a", 5, max_tokens=4), request("b", 32, max_tokens=2))
    assert query_lens(simulator) == [[5], [1], [16], [1], [16], [1, 1]]


def test_the_next_step_is_launched_before_this_one_is_read():
    engine, simulator = start(overlap=1)
    engine.add(request("a", 3))
    engine.step()
    assert [step.token_ids.tolist() for step in simulator.steps][1:] == [[~0]]


@pytest.mark.parametrize(("defers_sampling", "num_steps"), [(True, 8), (False, 12)])
def test_a_row_whose_bias_follows_its_token_sits_out_unless_sampling_is_deferred(
    defers_sampling, num_steps
):
    engine, simulator = start(defers_sampling=defers_sampling)
    no_repeats = tuple((token, token) for token in range(VOCAB_SIZE))
    bound = request("a", 3, max_tokens=8, bad_words=no_repeats)
    updates = run(engine, bound, request("b", 3, max_tokens=8))
    assert [t for u in updates["a"] for t in u.token_ids] == expected_tokens(bound, 0, 11)
    assert len(simulator.steps) == num_steps


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("n", [3, 300])
def test_samples_compute_the_prompts_whole_blocks_once(n, prefix_caching):
    engine, _ = start(prefix_caching, num_blocks=24)
    updates = run(engine, request("a", 42, n=n, max_tokens=2))
    assert sorted(u.index for u in updates["a"] if u.finish_reason) == list(range(n))
    assert engine.stats().num_computed_tokens == 40 + n * (2 + 1)


def test_samples_are_made_only_as_rows_come_free():
    engine, _ = start(max_num_seqs=4)
    engine.add(request("a", 5, n=16_384))
    for _ in range(50):
        engine.step()
        assert len(engine._scheduler.requests["a"].sequences) <= 5


def test_the_plan_learns_which_sequences_share_a_prefix():
    engine, simulator = start()
    run(engine, request("a", 9, n=3), request("b", 6), request("c", 5, n=2))
    prefixes = simulator.steps[3].layout.shared_prefixes()
    assert sorted((len(p.seqs), p.num_blocks) for p in prefixes) == [(2, 1), (3, 2)]


def test_a_follow_up_finds_the_earlier_answer_in_the_cache():
    engine, _ = start()
    first = request("a", 6, max_tokens=11)
    history = np.array([*first.prompt_ids, *tokens(run(engine, first)["a"])], np.int32)
    follow_up = replace(first, prompt_ids=history)
    assert run(engine, follow_up)["a"][0].num_cached_tokens == 16
    assert run(engine, replace(follow_up, cache_salt="x"))["a"][0].num_cached_tokens == 0
    assert engine.reset_prefix_cache()
    assert run(engine, follow_up)["a"][0].num_cached_tokens == 0


def test_a_lower_priority_value_goes_first():
    engine, _ = start(max_num_seqs=1)
    updates = run(
        engine, request("a", 3, priority=1), request("b", 3), request("c", 3, priority=-1)
    )
    assert list(updates) == ["c", "b", "a"]


def test_a_request_that_can_never_fit_is_refused_with_both_sizes():
    engine, _ = start(num_blocks=4)
    with pytest.raises(ValueError, match=r"30 prompt tokens .* holds 16 tokens"):
        engine.add(request("a", 30))
    assert len(tokens(run(engine, request("b", 5, max_tokens=12))["b"])) == 12
    assert len(tokens(run(engine, request("c", 5, max_tokens=None))["c"])) == 12


def test_an_id_in_use_is_refused():
    engine, _ = start()
    engine.add(request("a", 3))
    with pytest.raises(ValueError, match="'a' is in use"):
        engine.add(request("a", 4))


def test_a_row_with_no_token_to_draw_ends_in_an_error_alone():
    engine, _ = start()
    stuck = request("a", 3, allowed_token_ids=frozenset([1]), bad_words=((1, 1),))
    other = request("b", 3)
    updates = run(engine, stuck, other)
    assert (tokens(updates["a"]), updates["a"][-1].finish_reason) == ([1], "error")
    assert tokens(updates["b"]) == expected_tokens(other, 0, 19)


def test_an_interrupted_step_leaves_the_engine_usable():
    engine, simulator = start()
    engine.add(request("a", 30))

    def interrupt(step):
        raise KeyboardInterrupt

    simulator.before_step = interrupt
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    simulator.before_step = lambda step: None
    assert not engine.has_unfinished
    again = request("a", 30)
    assert tokens(run(engine, again)["a"]) == expected_tokens(again, 0, 46)
