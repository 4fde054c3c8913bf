"""With no GPU: record what the backend launches on an AMD chip, and compile it for that chip."""

import json
import re
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from ferrule.backend import Graphs, Memory, Options
from ferrule.weights.source import ModelSource
from ferrule.worker.pooling import PoolingWorker
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.worker import Worker
from ferrule_cuda._gpu.chip import Chip
from ferrule_rocm import backend, plugin
from ferrule_rocm._gpu.graphs import kernel_shapes
from tests.support.fake_gpu import offer
from tests.triton.stand_ins import Driver, Recorder, _NoResults

LDS_BYTES = 64 * 1024
WAVES = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}


class Launch(NamedTuple):
    kernel: JITFunction
    args: tuple
    constants: dict[str, Any]

    @property
    def name(self):
        return self.kernel.__name__


class _AmdDriver(Driver):
    def get_current_target(self):
        return GPUTarget("hip", self.capability, WAVES[self.capability])


class _WarmedUp(Graphs):
    def eager_warm_up(self):
        return kernel_shapes(self.setup)


class _Roomy(Memory):
    def free_bytes(self):
        return 2**50

    def peak_bytes(self, run):
        return 0


class _Recorded(backend.RocmBackend):
    def bind(self, device):
        self.device = device

    def close(self):
        pass

    def graphs(self, setup):
        return _WarmedUp(setup)

    def memory(self, setup):
        return _Roomy(setup)

    def transfers(self, setup):
        return _NoResults(setup)


def _targeting(arch):
    return mock.patch.object(triton.runtime.driver, "_active", _AmdDriver(arch))


@contextmanager
def _on_a_card(arch):
    gpu = backend.Gpu(torch.device("meta"), arch, num_cores=104, memory_bytes=2**36)
    recorder = Recorder(Chip(num_cores=gpu.num_cores))
    with _targeting(arch), pytest.MonkeyPatch.context() as patch:
        offer(patch, plugin)
        patch.setattr(backend, "RocmBackend", _Recorded)
        patch.setattr(backend, "current_gpu", lambda: gpu)
        patch.setattr(backend, "torch", mock.Mock())
        patch.setattr(
            JITFunction, "run", lambda k, *a, grid, warmup, **c: recorder(k, grid, *a, **c)
        )
        yield recorder


def declared(arch):
    """The backend, for its features and formats on that chip."""
    with _on_a_card(arch):
        return _Recorded(Options())


def record(arch, model, dtype, *, block_size=16, num_blocks=2**20, pooling=None, **options):
    """One launch of each variant that warm-up makes, on tensors with no data."""
    with TemporaryDirectory() as folder, _on_a_card(arch) as recorder:
        Path(folder, "config.json").write_text(json.dumps(model | {"num_hidden_layers": 2}))
        config = WorkerConfig(
            source=ModelSource(folder),
            device="rocm",
            options=Options(**options),
            dtype=dtype,
            load_format="dummy",
            max_model_len=2048,
            block_size=block_size,
            num_blocks=num_blocks,
            pooling=pooling,
        )
        (PoolingWorker if pooling else Worker)(config).close()
    return _launches(recorder)


def record_call(arch, function, *args):
    """For a kernel that no engine on one card launches."""
    with _on_a_card(arch) as recorder:
        function(_Recorded(Options()).launch, *args)
    return _launches(recorder)


def _launches(recorder):
    return [Launch(kernel, *call) for (kernel, *_), call in recorder.launches.items()]


def assert_fit(arch, launches):
    """Each compiles and fits the LDS. Those with a matmul also spill nothing."""
    assert launches
    faults = []
    for kernel, args, constants in launches:
        with _targeting(arch):
            built = kernel.run(*args, grid=None, warmup=True, **constants)
        assembly = built.asm["amdgcn"]
        assert f"amdhsa--{arch}" in assembly
        limits = {
            "bytes of LDS": (built.metadata.shared, LDS_BYTES),
            "threads": (built.metadata.num_warps * WAVES[arch], 1024),
        }
        if "tt.dot" in built.asm["ttir"]:
            for field in ("vgpr_spill_count", "private_segment_fixed_size"):
                limits[field] = int(re.search(rf"\.{field}: +(\d+)", assembly)[1]), 0
        faults += [
            f"{built.name} on {args[0].dtype} has {count} {what}, over {limit}: {constants}"
            for what, (count, limit) in limits.items()
            if count > limit
        ]
    assert not faults, "\n".join(faults)
