"""The Python path on a stand-in for the GPU, and the probe on a stand-in for the driver."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ferrule.backend import Options, Placement, Unavailable
from ferrule.conformance.target import part_setup
from ferrule_cuda import plugin as cuda_plugin
from ferrule_rocm import backend, memory, plugin
from tests.rocm.long_heads import assert_attends_rightly
from tests.support.fake_gpu import GIB, FakeGpu, assert_generates_rightly, offer
from tests.support.odd_model import assert_runs_the_odd_model

MI300 = backend.Gpu(torch.device("cpu"), "gfx942", num_cores=2, memory_bytes=16 * GIB)


@pytest.fixture
def gpu(monkeypatch):
    offer(monkeypatch, plugin)
    monkeypatch.setattr(backend, "current_gpu", lambda: MI300)
    return FakeGpu(monkeypatch, torch.cuda)


def test_graphs_give_the_right_tokens(gpu, tmp_path):
    assert_generates_rightly(tmp_path, "rocm")
    assert all(each["matrix_instr_nonkdim"] == 16 for each in gpu.launch_options)
    captures = [index for index, (kind, _) in enumerate(gpu.events) if kind == "capture"]
    assert {gpu.events[index - 1] for index in captures} == {("launch", "side")}
    assert {kind for kind, _ in gpu.events[captures[-1] + 1 :]} == {"replay"}


@pytest.mark.slow
def test_any_graph_runs_under_graphs(gpu, tmp_path, monkeypatch):
    assert_runs_the_odd_model(tmp_path, monkeypatch, "rocm")
    assert gpu.events[-1][0] == "replay"


@pytest.mark.parametrize(("head_dim", "dtype"), [(256, "float16"), (144, "float32")])
def test_a_radeon_attends_over_long_heads(gpu, monkeypatch, head_dim, dtype):
    monkeypatch.setattr(backend, "current_gpu", lambda: MI300._replace(arch="gfx1100"))
    assert_attends_rightly(head_dim, dtype)


@pytest.mark.parametrize(
    ("outside", "is_integrated", "expected"),
    [(0.25, False, 5.75), (9, False, 4), (0.25, True, 1.5)],
    ids=["libraries", "another process", "integrated"],
)
def test_memory_outside_the_allocator_counts(gpu, monkeypatch, outside, is_integrated, expected):
    def run():
        gpu.peak, gpu.free = 3 * GIB, gpu.free - int(outside * GIB)

    monkeypatch.setattr(backend, "current_gpu", lambda: MI300._replace(is_integrated=is_integrated))
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 3 * GIB)
    rocm = backend.RocmBackend(Options(memory_utilization=0.5))
    profiler, gpu.reserved = rocm.memory(part_setup(rocm)), 2 * GIB
    assert profiler.peak_bytes(run) == GIB
    assert profiler.free_bytes() == expected * GIB


def test_the_architecture_is_read_without_its_features(monkeypatch):
    found = SimpleNamespace(
        gcnArchName="gfx1036:xnack-", multi_processor_count=1, total_memory=GIB, is_integrated=1
    )
    monkeypatch.setattr(torch.cuda, "current_device", int)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    with pytest.raises(RuntimeError, match=r"is a gfx1036, .* HIP_VISIBLE_DEVICES"):
        backend.RocmBackend(Options())


@pytest.fixture
def probe(tmp_path, monkeypatch):
    def probe(versions, hip="7.0", num_visible=1, may_open=True):
        for node, version in enumerate([0, *versions]):
            (tmp_path / str(node)).mkdir()
            (tmp_path / f"{node}/properties").write_text(
                f"simd_count 4\ngfx_target_version {version}\n"
            )
        monkeypatch.setattr(plugin, "_TOPOLOGY", tmp_path)
        monkeypatch.setattr(plugin, "_DRIVER", tmp_path / ("0" if may_open else "missing"))
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: num_visible)
        monkeypatch.setattr(plugin, "missing_tool", lambda: None)
        return plugin.ferrule_backends()[0].probe()

    return probe


def test_the_probe_names_the_chips(probe):
    assert probe([90010, 90010, 90402, 100306, 110000]) == "AMD gfx90a, gfx942, gfx1036, gfx1100"


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"versions": []}, "lists no GPU"),
        ({"versions": [100306]}, "found AMD gfx1036, and the kernels need gfx90a"),
        ({"versions": [90402], "may_open": False}, "join the render group"),
        ({"versions": [90402], "hip": None}, "install a ROCm build of torch"),
        ({"versions": [90402], "num_visible": 0}, "HIP_VISIBLE_DEVICES"),
    ],
)
def test_the_probe_says_why_not(probe, machine, reason):
    with pytest.raises(Unavailable, match=reason):
        probe(**machine)


def test_the_cuda_backend_declines_a_hip_build(monkeypatch):
    monkeypatch.setattr(
        cuda_plugin, "_first_gpu", lambda: cuda_plugin._GPU("H100", (9, 0), (13, 0))
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(Unavailable, match="built for ROCm"):
        cuda_plugin.ferrule_backends()[0].probe()


def test_host_buffers_ignore_the_default_device(gpu):
    rocm = backend.RocmBackend(Options())
    transfers, sampler = rocm.transfers(part_setup(rocm)), rocm.sampler(part_setup(rocm))
    ids = np.array([3, 5], np.int32)
    with torch.device("meta"):
        assert transfers.download([transfers.upload([ids])])()[0].tolist() == [3, 5]
        sampler.set_history(0, ids, ids[:1])
    assert sampler.history[0, 3:6].tolist() == [3, 0, 1]


def test_a_worker_beyond_the_last_card_is_refused(gpu):
    with pytest.raises(ValueError, match=r"needs GPU 1, .* HIP_VISIBLE_DEVICES"):
        backend.RocmBackend(Options(placement=Placement(device_index=1)))
