"""The Python path on a stand-in for the GPU. Stock Triton has no Intel target to compile for."""

import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton.backends

from ferrule.backend import Norm, NormSpec, Options, Unavailable
from ferrule.conformance.target import part_setup
from ferrule_xpu import backend, choice, fused, ipex, plugin
from tests.support.fake_gpu import GIB, FakeGpu, assert_generates_rightly, offer
from tests.support.odd_model import assert_runs_the_odd_model

ARC = backend.Gpu(torch.device("cpu"), num_cores=2, memory_bytes=16 * GIB, has_bfloat16=True)
IPEX = "intel_extension_for_pytorch"
SERIES = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture
def gpu(monkeypatch):
    offer(monkeypatch, plugin)
    for module in (backend, fused):
        monkeypatch.setattr(module, "current_gpu", lambda: ARC)
    monkeypatch.setenv("CXX", "c++")
    return FakeGpu(monkeypatch, torch.xpu)


@pytest.fixture
def intel_triton(monkeypatch):
    monkeypatch.setitem(triton.backends.backends, "intel", None)
    monkeypatch.setattr(choice, "missing_headers", lambda: None)


def create(**backend_options):
    return choice.create(Options(backend_options=backend_options))


@pytest.mark.parametrize(
    ("options", "kinds"), [({}, {"launch"}), ({"graphs": True}, {"launch", "capture", "replay"})]
)
def test_the_shared_kernels_give_the_right_tokens(gpu, intel_triton, tmp_path, options, kinds):
    assert_generates_rightly(tmp_path, "xpu", backend_options=options)
    assert {kind for kind, _ in gpu.events} == kinds


@pytest.mark.slow
def test_any_graph_runs_on_the_shared_kernels(gpu, intel_triton, tmp_path, monkeypatch):
    assert_runs_the_odd_model(tmp_path, monkeypatch, "xpu")
    assert gpu.events


def test_without_intels_triton_the_references_run_and_say_so(gpu, tmp_path, caplog):
    assert_generates_rightly(tmp_path, "xpu")
    assert not gpu.events
    assert "plain PyTorch, which is much slower: this Triton has no Intel target" in caplog.text


def test_the_portable_path_imports_no_triton():
    program = "import sys, ferrule_xpu.choice, ferrule_xpu.ipex; assert 'triton' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "triton"}, "need the Triton kernels, but this Triton has no Intel target"),
        ({"graphs": True}, "need the Triton kernels"),
        ({"kernels": "fast"}, "kernels='fast' must be one of"),
        ({"graphs": "yes"}, "must be true or false"),
        ({"kernels": "portable", "graphs": True}, "graphs need kernels='triton'"),
    ],
)
def test_what_was_asked_for_is_never_silently_dropped(gpu, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        create(**options)


def test_graphs_need_a_torch_that_has_them(gpu, intel_triton, monkeypatch):
    monkeypatch.delattr(torch.xpu, "XPUGraph")
    with pytest.raises(RuntimeError, match="upgrade torch, or leave graphs off"):
        create(graphs=True)


@pytest.fixture
def fatal_ipex(tmp_path, monkeypatch):
    (tmp_path / f"{IPEX}.py").write_text("raise SystemExit(127)")
    monkeypatch.syspath_prepend(tmp_path)


def with_ipex_version(monkeypatch, version):
    found = SimpleNamespace(version=lambda _: version, PackageNotFoundError=LookupError)
    monkeypatch.setattr(ipex, "metadata", found if version else metadata)


@pytest.mark.parametrize("version", [None, "2.8.10+xpu", f"{SERIES}.0", f"{SERIES}0.0+xpu"])
def test_an_ipex_that_does_not_match_is_never_imported(gpu, fatal_ipex, monkeypatch, version):
    with_ipex_version(monkeypatch, version)
    with pytest.raises(RuntimeError, match=rf"needs .* {SERIES}\.\*\+xpu .* found"):
        create(kernels="ipex")


def test_ipex_is_imported_only_on_request(gpu, fatal_ipex, monkeypatch):
    with_ipex_version(monkeypatch, f"{SERIES}.10+xpu")
    create()
    create(kernels="portable")
    with pytest.raises(SystemExit):
        create(kernels="ipex")


def test_a_matching_ipex_does_the_norms(gpu, tmp_path, monkeypatch):
    def rms_norm(hidden_states, weight, eps):
        calls.append(eps)
        return F.rms_norm(hidden_states, hidden_states.shape[-1:], weight, eps)

    calls, functional = [], SimpleNamespace(rms_norm=rms_norm)
    with_ipex_version(monkeypatch, f"{SERIES}.10+xpu")
    monkeypatch.setitem(
        sys.modules, IPEX, SimpleNamespace(llm=SimpleNamespace(functional=functional))
    )
    assert_generates_rightly(tmp_path, "xpu", backend_options={"kernels": "ipex"})
    assert calls
    calls.clear()
    assert_runs_the_odd_model(tmp_path, monkeypatch, "xpu", backend_options={"kernels": "ipex"})
    assert calls  # on runs of channels, as for Qwen3's heads

    xpu = create(kernels="ipex")
    wide_gain = Norm(NormSpec(kind="rms", size=8, eps=1e-6), torch.ones(8, dtype=torch.float32))
    assert xpu.lower(wide_gain, replace(part_setup(xpu), dtype=torch.bfloat16)) is wide_gain


def test_a_driver_that_cannot_say_what_is_free(gpu, monkeypatch):
    def refuse(device):
        raise RuntimeError("no such query")

    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    xpu = choice.create(Options(memory_utilization=0.5))
    gpu.reserved = 3 * GIB
    assert xpu.memory(part_setup(xpu)).free_bytes() == 5 * GIB


@pytest.mark.parametrize(
    ("name", "first"), [("Arc B580", torch.bfloat16), ("Arc A770", torch.float16)]
)
def test_bfloat16_is_declared_only_where_it_works(monkeypatch, name, first):
    FakeGpu(monkeypatch, torch.xpu)
    found = SimpleNamespace(
        name=name, has_bfloat16_conversions=True, gpu_subslice_count=20, total_memory=GIB
    )
    monkeypatch.setattr(torch.xpu, "current_device", int)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: found)
    assert create(kernels="portable").dtypes[0] == first


def test_the_probe(monkeypatch):
    probe = plugin.ferrule_backends()[0].probe
    monkeypatch.setattr(torch.version, "xpu", None)
    with pytest.raises(Unavailable, match="not built for Intel GPUs"):
        probe()
    monkeypatch.setattr(torch.version, "xpu", "20250101")
    monkeypatch.setattr(torch.xpu, "device_count", int)
    with pytest.raises(Unavailable, match="ZE_AFFINITY_MASK"):
        probe()
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    assert probe() == "2 Intel GPUs"
