"""States in the KV caches' memory, on the kernels, while it changes hands in both directions."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from ferrule import SamplingParams
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.scenarios import Traffic
from ferrule.models.config import ModelConfig
from ferrule.worker.memory_plan import memory_plan
from ferrule.worker.state_overlay import StateOverlay, blocks_per_slot
from tests.speculation import drafters
from tests.speculation.guessing import draft_in_full
from tests.speculation.test_drafters import MTP, assert_sampled_as_transformers_does, start
from tests.support.logprobs import random_prompts, rows_of, small_worker
from tests.support.ranks import job
from tests.support.tiny_models import reference_rows, save_tiny
from tests.triton.stand_ins import Interpreted

SIZES = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64, "block_size": 8}
TWO_OF_EACH = {"num_hidden_layers": 4, "num_key_value_heads": 1}


@pytest.fixture
def met(monkeypatch):
    """Counts what changes hands, all of which is NaN in any dtype until its new owner writes it."""
    from ferrule.scheduling.cache.elastic_split import ElasticSplit

    met, overlays = Counter(), []
    hand_over, take_slot = StateOverlay.hand_over, ElasticSplit._take_slot

    def poison(blocks):
        for table in overlays[-1]._tables:
            table[blocks.tolist()] = -1

    def handing_over(overlay, handover):
        overlays[:] = [overlay]
        poison(handover.cleared)
        hand_over(overlay, handover)
        assert not any(table[handover.cleared.tolist()].any() for table in overlay._tables)
        met.update(cleared=len(handover.cleared) > 0, moved=len(handover.sources))

    def taking_slot(split):
        was_slot = split._is_slot.copy()
        take_slot(split)
        poison(split._runs[split._is_slot & ~was_slot].ravel())
        met.update(taken=1)

    monkeypatch.setattr(StateOverlay, "hand_over", handing_over)
    monkeypatch.setattr(ElasticSplit, "_take_slot", taking_slot)
    monkeypatch.setattr("ferrule.scheduling.cache.elastic_split._SPARE_BLOCKS", 0)
    return met


def there_and_back(worker, met):
    """Short prompts take runs that all have a running sequence's blocks. A long one needs them."""
    info = worker.info = replace(worker.info, num_state_slots=2)
    traffic, engine, size = Traffic(worker, "overlay"), new_engine(worker), info.block_size
    engine._scheduler.blocks.pool._blank.sort(key=lambda block: block % info.blocks_per_slot)
    first = traffic.prompt(5 * size + 1)
    done = complete(engine, [traffic.request(first, 1)])
    done += complete(engine, [traffic.request(first, 4), *(traffic.request(n, 3) for n in (2, 7))])
    assert done[1].num_cached_tokens  # so the blocks that moved were computed before they did
    assert min(met["taken"], met["moved"]) > 0
    done += complete(engine, [traffic.request(info.num_blocks * size - 3, 2)])
    assert met["cleared"] > 1
    done += complete(engine, [traffic.request(first, 2)])
    assert worker.num_late_compilations() == 0
    return done, engine.stats()


def test_each_state_has_bytes_of_its_own_within_its_slots_run():
    block_bytes, shapes = [256, 512, 256], [(3, 50), (2, 9, 31), (3, 50), (2, 9, 31), (1, 7)]
    run_len = blocks_per_slot(block_bytes, [4 * np.prod(shape) for shape in shapes])
    caches = [torch.zeros(1 + 4 * run_len + 2, size, dtype=torch.uint8) for size in block_bytes]
    states = StateOverlay(caches, block_bytes).states(shapes, run_len)
    assert [state.shape for state in states] == [(4, *shape) for shape in shapes]
    for slot in range(4):
        for state in states:
            state[slot].view(torch.int32).fill_(-1)
        run = slice(1 + slot * run_len, 1 + (slot + 1) * run_len)
        assert sum(int(cache[run].count_nonzero()) for cache in caches) == sum(
            state[slot].nbytes for state in states
        )
        for cache in caches:
            cache[run] = 0
        assert not any(cache.any() for cache in caches)


@pytest.mark.parametrize("offloads", [pytest.param(False, marks=pytest.mark.slow), True])
def test_it_answers_as_transformers_does(target, tmp_path, monkeypatch, met, offloads):
    monkeypatch.setattr(Interpreted, "features", Interpreted.features | {"host_cache"})
    folder = save_tiny(tmp_path, "qwen3_5", **TWO_OF_EACH)
    sizes = {"num_blocks": None, "kv_cache_bytes": 130_000, "host_cache_bytes": offloads << 20}
    with small_worker(folder, target.device, **SIZES, **sizes) as worker:
        storages = [cache.untyped_storage() for cache in worker._runner._caches]
        assert sum({x.data_ptr(): x.nbytes() for x in storages}.values()) <= 130_000
        done, stats = there_and_back(worker, met)
    assert (stats.num_restored_snapshots > 0) == (stats.num_restored_tokens > 0) == offloads
    assert (rows_of(done) - reference_rows(folder, done)).abs().max() < 1e-4


def test_an_fp8_cache_gives_the_same_bits_as_with_states_apart(target, tmp_path, monkeypatch, met):
    if target.device != "cuda":
        pytest.skip("it takes minutes in Triton's interpreter; pass --device cuda")
    folder, states = save_tiny(tmp_path, "qwen3_5", num_hidden_layers=4), StateOverlay.states
    options = SIZES | {"dtype": "float16", "fp8_cache": True, "block_size": 16}

    def rows():
        met.clear()
        sizes = {"num_blocks": None, "kv_cache_bytes": 122_000}
        with small_worker(folder, target.device, **options | sizes) as worker:
            return rows_of(there_and_back(worker, met)[0])

    overlaid = rows()
    monkeypatch.setattr(StateOverlay, "states", lambda *args: [x.clone() for x in states(*args)])
    assert torch.equal(overlaid, rows())


@pytest.mark.slow
def test_with_a_drafter_and_after_sleep(target, tmp_path, monkeypatch, met):
    draft_in_full(monkeypatch)
    layers = {"num_hidden_layers": 3, "full_attention_interval": 3}  # the drafter has a cache too
    folder = drafters.add_mtp(save_tiny(tmp_path, "qwen3_5", **TWO_OF_EACH | layers), is_qwen=True)
    params = SamplingParams(max_tokens=6, seed=0, temperature=2, ignore_eos=True)
    options = SIZES | {"kv_cache_memory_bytes": 130_000, "gpu_memory_utilization": 0.04}
    with start(folder, MTP, device=target.device, **options) as llm:
        llm.sleep()
        llm.wake_up()
        core = llm.llm_engine._core
        lengths = [core.info.num_blocks * 8 - 6], [9, 2, 3, 1]
        waves = [llm.generate(random_prompts(250, *n), params, use_tqdm=False) for n in lengths]
        assert core.stats().num_accepted_tokens > 0
    assert min(met["cleared"], met["taken"]) > 1
    for output in waves[0] + waves[1]:
        assert_sampled_as_transformers_does(folder, output)


def test_the_plan_has_the_workers_capacity(target, tmp_path):
    folder = save_tiny(tmp_path, "qwen3_5", **TWO_OF_EACH)
    sizes = SIZES | {"num_blocks": None, "kv_cache_bytes": 130_000}
    config = job(folder, device=target.device, **sizes)
    plan = memory_plan(config, ModelConfig.load(config.source, {}), 2**32)
    with small_worker(folder, target.device, enforce_eager=True, **sizes) as worker:
        assert plan.num_blocks < plan.max_blocks == worker.info.num_blocks
