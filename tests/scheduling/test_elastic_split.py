"""Memory that moves between blocks and slots of state, against a simulated worker."""

from collections import Counter

import numpy as np
import pytest

from ferrule.scheduling.cache.block_pool import BlockPool
from ferrule.scheduling.cache.host_tier import HostTier
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Stats
from tests.scheduling.test_properties import run_scenario
from tests.scheduling.test_snapshots import request, text
from tests.speculation.guessing import draft_in_full
from tests.support.simulator import Simulator, make_info, run_and_check

RUN_LEN = 20
KINDS = {
    "plain": {},
    "drafts": {"speculates": True},
    "overlapped drafts": {"speculates": True, "has_drafter": True, "overlaps": True},
}


@pytest.fixture(autouse=True)
def _small_margin(monkeypatch):
    monkeypatch.setattr("ferrule.scheduling.cache.elastic_split._SPARE_BLOCKS", 8)


def elastic(**sizes):
    """There is memory for 22 slots, or for 2 and 6,400 tokens. It begins with 10."""
    sizes = {"num_blocks": 400, "num_state_slots": 10, "max_num_seqs": 32, "budget": 512} | sizes
    info = make_info(block_size=16, max_model_len=8192, blocks_per_slot=RUN_LEN, **sizes)
    return Engine(Simulator(info))


def most_running(engine, requests):
    engine.executor.steps.clear()
    run_and_check(engine, requests)
    assert engine.stats().num_used_blocks == 0
    return max(len(step.layout.seq_lens) for step in engine.executor.steps)


def chats(count, length, first=0):
    return [request(text(first + seed, length), 24) for seed in range(count)]


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_request_ends_with_its_own_tokens_and_nothing_has_two_owners(
    kind, first, monkeypatch
):
    draft_in_full(monkeypatch)
    monkeypatch.setattr("ferrule.scheduling.cache.state_slots._MIN_SAVED_TOKENS", 2)
    monkeypatch.setattr("ferrule.scheduling.scheduler._REWRITTEN_TOKENS", 1)
    monkeypatch.setattr("ferrule.scheduling.cache.block_manager._COPIED_TOKENS_PER_STEP", 0)
    monkeypatch.setattr("ferrule.scheduling.cache.block_manager._COPIED_TOKENS_PER_TOKEN", 0)
    met, hand_over = Counter(), Simulator._hand_over

    def counting(simulator, step):
        sources, _, cleared = step.handover
        met.update(moves=len(sources) > 0, clears=len(cleared) > 0, copies=len(step.copies_before))
        hand_over(simulator, step)

    monkeypatch.setattr(Simulator, "_hand_over", counting)
    runs = []
    for seed in range(first, first + (600 if first else 24)):
        monkeypatch.setattr("ferrule.scheduling.cache.elastic_split._SPARE_BLOCKS", seed % 3)
        options = {"is_hybrid": True, "is_elastic": True, "offloads": seed % 2}
        runs.append(run_scenario(seed, **options, **KINDS[kind]))
    assert min(met.values()) > 20
    assert Stats.total(runs).num_preemptions > 3
    assert Stats.total(runs).num_cached_tokens > 100


def test_short_chats_take_the_blocks_memory_and_long_ones_the_slots():
    engine = elastic()
    assert most_running(engine, chats(20, 20)) == 13  # 9 at the first split
    assert most_running(engine, chats(6, 1000)) == 5  # and 3
    assert most_running(engine, chats(20, 20, first=20)) == 13
    assert engine.stats().num_preemptions == 0


def test_the_first_slots_come_back_whatever_margin_extra_ones_need(monkeypatch):
    monkeypatch.setattr("ferrule.scheduling.cache.elastic_split._SPARE_BLOCKS", 100)
    engine = elastic()
    most_running(engine, chats(1, 6300))
    assert most_running(engine, chats(20, 20, first=1)) == 9


def test_the_longest_request_that_is_accepted_ends():
    engine = elastic()
    most_running(engine, chats(20, 20))
    most_running(engine, [request(text(0, 6330), 71)])
    with pytest.raises(ValueError, match="holds 6400 tokens"):
        engine.add(request(text(0, 6330), 72))
    assert engine.stats().num_preemptions == 0


def test_cached_prefixes_and_snapshots_move_nothing():
    engine, handovers = elastic(), []
    most_running(engine, chats(1, 400))
    engine.executor.after_handover = handovers.append
    for seed in range(1, 20):  # more than either side holds
        most_running(engine, chats(1, 400, seed))
    assert not handovers


@pytest.mark.parametrize("load", [(20, 20), (6, 1000)])
def test_it_goes_back_once_the_load_has_gone(load):
    engine = elastic()
    most_running(engine, chats(*load))
    most_running(engine, chats(1, 20))
    assert engine._scheduler.states.num_slots == 10


def test_nobody_waits_for_a_sequence_that_has_blocks_in_every_run():
    engine, handovers = elastic(), []
    engine._scheduler.blocks.pool._blank.sort(key=lambda block: block % RUN_LEN)
    engine.executor.after_handover = handovers.append
    assert most_running(engine, [*chats(1, 300), *chats(11, 16, first=1)]) == 12
    assert [len(each.sources) > 0 for each in handovers[1:4]] == [True] * 3


def test_giving_slots_spares_the_snapshot_that_it_is_for():
    engine, prompt = elastic(), text(0, 100)
    for seed in range(5):  # its snapshot is the next to be evicted
        most_running(engine, [request(text(seed, 100))])
    most_running(engine, [request([*prompt, *text(9, 6200)])])
    assert engine.stats().num_cached_tokens == 80


def test_taking_a_slot_spares_the_blocks_that_it_is_for():
    engine, prompt = elastic(num_state_slots=2), text(0, 100)
    most_running(engine, [request(prompt)])
    pool = engine._scheduler.blocks.pool
    others = np.array(pool.allocate(len(pool._blank) - 1), np.int32)  # so its blocks are the oldest
    pool.publish(others, (b"%d" % block for block in others))
    pool.release(others)
    assert most_running(engine, [request(text(1, 3)), request(prompt)]) == 2
    assert engine.stats().num_cached_tokens == 80


def test_a_snapshot_is_on_the_host_before_its_slot_is_cleared():
    engine = elastic(num_host_pages=1000, num_host_snapshots=3)
    for seed in range(5):
        most_running(engine, [request(text(seed, 100))])
    most_running(engine, [request(text(9, 6390))])
    most_running(engine, [request(text(2, 100))])
    assert engine.stats().num_restored_snapshots == 1


def test_a_block_that_moves_before_it_is_computed_is_saved_only_afterwards():
    pool = BlockPool(4, host := HostTier(8, 4))
    old, new = np.array(pool.allocate(2), np.int32)[:, None]
    pool.publish(new, [b"failed"])
    pool.save_ahead(0)
    pool.withdraw(new)
    pool.release(new)
    pool.publish(old, [b"scheduled"])
    assert pool.claim(range(1, 2)) == {1: 2}
    pool.save_ahead(0)
    assert b"scheduled" not in host
    pool.save_ahead(0)
    assert b"scheduled" in host


def test_a_new_scheduler_clears_the_states_that_the_last_one_left():
    engine = elastic()
    for each in chats(20, 20):
        engine.add(each)
    engine.step()
    engine.clear()
    most_running(engine, chats(1, 3700))


def test_usage_counts_the_slots_that_are_held():
    engine = elastic()
    for each in chats(12, 20):
        engine.add(each)
    engine.step()
    assert engine.stats().num_used_blocks == 12 * 2 + (12 - 2) * RUN_LEN
