"""With no GPU: what the backend launches compiles for AMD's chips, fits, and does not spill.

The default run has every attention tile and every kernel on each chip. `nox -s rocm` crosses them
with every dtype, block size and model shape.
"""

import itertools
import json
import re
from unittest.mock import Mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from ferrule.backend import Graphs, Memory, Options
from ferrule.cli.bench.shapes import SHAPES
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.worker import Worker
from ferrule_cuda._gpu.chip import Chip
from ferrule_rocm import backend, plugin
from ferrule_rocm._gpu.graphs import kernel_shapes
from tests.support.fake_gpu import offer
from tests.triton.stand_ins import Driver, Recorder, _NoResults

LDS_BYTES = 64 * 1024
WAVES = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}
MUST_NOT_SPILL = ("_attend", "_multiply", "_multiply_blocks", "_multiply_grouped")

WINDOWED = SHAPES["qwen2-7b"] | {"use_sliding_window": True, "max_window_layers": 1}
MODELS = SHAPES | {f"windowed-heads-of-{n}": WINDOWED | {"head_dim": n} for n in (32, 64, 128, 256)}


class AmdDriver(Driver):
    def get_current_target(self):
        return GPUTarget("hip", self.capability, WAVES[self.capability])


class WarmedUp(Graphs):
    def eager_warm_up(self):
        return kernel_shapes(self.setup)


class Roomy(Memory):
    def free_bytes(self):
        return 2**50

    def peak_bytes(self, run):
        return 0


class Recorded(backend.RocmBackend):
    def graphs(self, setup):
        return WarmedUp(setup)

    def memory(self, setup):
        return Roomy(setup)

    def transfers(self, setup):
        return _NoResults(setup)


@pytest.fixture
def launches(tmp_path, monkeypatch):
    """One launch of each variant that warm-up makes, on tensors with no data."""

    def launches(arch, model, dtype, *, block_size=16, num_blocks=2**20, **options):
        gpu = backend.Gpu(torch.device("meta"), arch, num_cores=104, memory_bytes=2**36)
        recorder = Recorder(Chip(num_cores=gpu.num_cores))
        monkeypatch.setattr(triton.runtime.driver, "_active", AmdDriver(arch))
        (tmp_path / "config.json").write_text(json.dumps(MODELS[model] | {"num_hidden_layers": 2}))
        config = WorkerConfig(
            source=ModelSource(str(tmp_path)),
            device="rocm",
            options=Options(**options),
            dtype=dtype,
            load_format="dummy",
            max_model_len=2048,
            block_size=block_size,
            num_blocks=num_blocks,
        )
        with monkeypatch.context() as patch:
            offer(patch, plugin)
            patch.setattr(backend, "RocmBackend", Recorded)
            patch.setattr(backend, "current_gpu", lambda: gpu)
            patch.setattr(backend, "torch", Mock())
            patch.setattr(
                JITFunction, "run", lambda k, *a, grid, warmup, **c: recorder(k, grid, *a, **c)
            )
            Worker(config).close()
        return recorder

    return launches


def assert_fits(recorder, arch, model, only=None):
    if only:
        recorder.launches = {k: v for k, v in recorder.launches.items() if k[0].__name__ in only}
    kernels = list(recorder.build())
    for kernel in kernels:
        assembly, what = kernel.asm["amdgcn"], f"{kernel.name} {kernel.src.constants}"
        assert f"amdhsa--{arch}" in assembly
        assert kernel.metadata.shared <= LDS_BYTES, what
        assert kernel.metadata.num_warps * WAVES[arch] <= 1024, what
        is_known_to_spill = (arch, model, kernel.name) == (
            "gfx1100",
            "windowed-heads-of-256",
            "_attend",
        )
        if kernel.name in MUST_NOT_SPILL and not is_known_to_spill:
            assert re.search(r"\.vgpr_spill_count: +(\d+)", assembly)[1] == "0", what
            assert re.search(r"\.private_segment_fixed_size: +(\d+)", assembly)[1] == "0", what
    return {kernel.name for kernel in kernels}


@pytest.mark.parametrize("arch", WAVES)
def test_every_kernel(launches, arch):
    names = assert_fits(launches(arch, "llama-3.1-8b", "bfloat16"), arch, "llama-3.1-8b")
    recorder = launches(arch, "pythia-2.8b", "float16", deterministic=True)
    names |= assert_fits(recorder, arch, "pythia-2.8b", only=MUST_NOT_SPILL)
    assert names >= {"_attend", "_multiply", "_merge", "_rotate_and_store", "_draw", "_score"}


@pytest.mark.parametrize("num_blocks", [256, 2**20])
def test_the_cache_write_on_both_sides_of_2_gib(launches, num_blocks):
    """AMD's compiler fails on a `tl.where` between pointers of the two kinds."""
    recorder = launches("gfx942", "llama-3.1-8b", "bfloat16", num_blocks=num_blocks)
    assert assert_fits(recorder, "gfx942", "llama-3.1-8b", only={"_rotate_and_store"})


@pytest.mark.parametrize("arch", WAVES)
def test_the_product_in_float32(launches, arch):
    recorder = launches(arch, "llama-3.2-1b", "float32", deterministic=True)
    assert assert_fits(recorder, arch, "llama-3.2-1b", only={"_multiply"})


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("arch", WAVES)
def test_every_attention_tile(launches, arch, head_dim, dtype):
    model = f"windowed-heads-of-{head_dim}"
    recorder = launches(arch, model, dtype)
    recorder.launches = {k: v for k, v in recorder.launches.items() if v[1].get("WINDOW")}
    assert assert_fits(recorder, arch, model) == {"_attend"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("arch", WAVES)
def test_every_model_in_every_dtype(launches, arch, model, dtype):
    """Two of the models between them take every branch of the smaller kernels."""
    only = None if model in ("llama-3.1-8b", "pythia-2.8b") else MUST_NOT_SPILL
    for deterministic in (False, True):
        recorder = launches(arch, model, dtype, deterministic=deterministic)
        assert "_attend" in assert_fits(recorder, arch, model, only)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama-3.2-1b", "pythia-2.8b", "windowed-heads-of-128"])
@pytest.mark.parametrize("arch", WAVES)
def test_every_block_size_in_caches_on_both_sides_of_2_gib(launches, arch, model):
    """Triton reads a tensor below that size with other instructions."""
    for size, num_blocks in itertools.product(Recorded.block_sizes, (256, 2**20)):
        recorder = launches(arch, model, "bfloat16", block_size=size, num_blocks=num_blocks)
        assert assert_fits(recorder, arch, model, only={"_attend", "_rotate_and_store"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "format"),
    [*itertools.product(("gfx90a", "gfx942"), (None, "q8_0", "q4_k", "q6_k")), ("gfx1100", None)],
)
def test_experts_and_block_formats(launches, arch, format):
    model, kernels = "qwen3-30b-a3b", {"_multiply_grouped", "_pick", "_group", "_rotate_and_store"}
    if format:
        kernels = {"_multiply_grouped", "_multiply_blocks", "_widen"}
    recorder = launches(arch, model, "bfloat16", quantization=format)
    assert assert_fits(recorder, arch, model, only=kernels) == kernels
