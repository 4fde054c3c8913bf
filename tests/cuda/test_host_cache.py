"""Pinned pages and the copy stream, on a real GPU."""

import numpy as np
import pytest
import torch

from ferrule import LLM
from ferrule.conformance.target import Target, open_backend, part_setup
from tests.support.host_cache import OPTIONS, check_round_trip
from tests.support.tiny_models import save_random_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_restored_blocks_give_the_same_logprobs(tmp_path, kv_cache_dtype, monkeypatch):
    monkeypatch.setattr(
        "ferrule.worker.start_up.check_fp8_cache", lambda *_: None
    )  # random weights
    model = save_random_model(tmp_path, "llama")
    with LLM(model, device="cuda", kv_cache_dtype=kv_cache_dtype, **OPTIONS) as llm:
        check_round_trip(llm)


def test_copies_follow_earlier_work_and_later_work_follows_them():
    with Target("cuda") as target:
        backend = open_backend(target, "host_cache")
        pages = backend.transfers(part_setup(backend)).host_pages([2**22], 64)
        cache, ids = torch.zeros((64, 2**20), dtype=torch.int32, device="cuda"), np.arange(64)
        torch.cuda._sleep(10**8)
        cache += 7
        pages.save([cache], ids, ids)
        pages.wait()
        cache.zero_()
        pages.load([cache], ids, ids)
        pages.wait()
        assert cache.eq(7).all()
