"""A step through transformers' code under captured graphs and the Triton kernels, on a fake GPU."""

import pkgutil

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("ferrule_rocm")

from ferrule_rocm import backend, plugin
from tests.support.fake_gpu import GIB, FakeGpu, assert_generates_rightly, offer


@pytest.mark.slow
def test_replays_give_the_right_tokens(monkeypatch, tmp_path):
    pkgutil.resolve_name("transformers:LlamaForCausalLM")  # its imports need the real torch.cuda
    offer(monkeypatch, plugin)
    chip = backend.Gpu(torch.device("cpu"), "gfx942", num_cores=2, memory_bytes=16 * GIB)
    monkeypatch.setattr(backend, "current_gpu", lambda: chip)
    gpu = FakeGpu(monkeypatch, torch.cuda)
    assert_generates_rightly(tmp_path, "rocm", model_impl="transformers")
    kinds = [kind for kind, _ in gpu.events]
    assert set(kinds[len(kinds) - kinds[::-1].index("capture") :]) == {"replay"}
