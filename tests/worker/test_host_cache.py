"""Blocks that come back from host memory give the very logprobs of blocks that stayed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ferrule import LLM
from ferrule.backend import Buffers, HostPages, Options, Placement
from ferrule.worker.host_cache import size_host_cache
from ferrule.worker.ranks import Ranks
from tests.lora.adapters import save_adapter
from tests.support.host_cache import OPTIONS, check_round_trip
from tests.support.tiny_models import save_tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its layers have a window or none."""
    return save_tiny(tmp_path_factory.mktemp("host") / "gemma3", "gemma3")


def test_with_windows_salts_and_adapters(folder):
    adapters = [save_adapter(folder.parent / str(seed), folder, seed) for seed in (1, 2)]
    with LLM(folder, device="cpu", enable_lora=True, **OPTIONS) as llm:
        assert len(llm.llm_engine._core.info.windows) > 1
        check_round_trip(llm, [None, *adapters])


@pytest.mark.parametrize(
    "sizes",
    [
        {"tensor_parallel_size": 2},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_over_ranks(folder, sizes):
    with LLM(folder, device="cpu", **OPTIONS, **sizes) as llm:
        check_round_trip(llm)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 3}], ids=str
)
def test_with_recurrent_states(tmp_path, sizes):
    """Of three stages, some have no attention and some no state."""
    few_slots = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 80_000}
    with LLM(save_tiny(tmp_path, "qwen3_5"), device="cpu", **OPTIONS | few_slots, **sizes) as llm:
        check_round_trip(llm, num_hit=64)
        assert llm.llm_engine._core.stats().num_restored_snapshots >= 4


@pytest.mark.parametrize(
    ("slot_bytes", "expected"), [(50 * 2**20, (8284, 81)), (2**17, (16132, 1008))]
)
def test_snapshots_take_half_of_the_memory_or_less_if_they_are_small(
    slot_bytes, expected, monkeypatch
):
    monkeypatch.setattr("ferrule.worker.host_cache.available_host_bytes", lambda: 2**40)
    setup = SimpleNamespace(options=Options(), block_size=16, cache_groups=[None])
    assert size_host_cache(2**33, 2**19, slot_bytes, setup, Ranks(Placement(), None)) == expected


def test_a_page_has_all_of_a_blocks_bytes(monkeypatch):
    """An FP8 cache is a view that skips its scales."""
    monkeypatch.setattr("ferrule.backend.host_pages._SLAB_BYTES", 256)
    monkeypatch.setattr("ferrule.backend.host_pages._MIN_SLAB_PAGES", 1)
    monkeypatch.setattr("ferrule.backend.host_pages._STAGED_BYTES", 256)
    storages = [torch.randint(256, (6, width), dtype=torch.uint8) for width in (40, 64)]
    caches = [storages[0].view(torch.float8_e4m3fn)[:, :32], storages[1].view(torch.bfloat16)]
    before, buffers = [each.clone() for each in storages], Buffers(torch.device("cpu"))
    pages = HostPages(SimpleNamespace(buffers=buffers, device=buffers.device), [40, 64], 5)
    pages.save(caches, np.array([1, 2, 3]), np.array([4, 0, 3]))
    pages.load(caches, np.array([5, 1, 4]), np.array([0, 3, 4]))
    for storage, old in zip(storages, before, strict=True):
        assert torch.equal(storage, old[[0, 3, 2, 3, 1, 2]])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_offloading_size": 2**19}, "is free; lower it"),
        ({"kv_offloading_size": 1e-8}, "one block takes"),
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"device": "static"}, "does not support host_cache"),
    ],
)
def test_what_cannot_work_is_refused(folder, options, words):
    with pytest.raises(ValueError, match=words):
        LLM(folder, **{"device": "cpu"} | OPTIONS | options)
