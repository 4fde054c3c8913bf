"""With no GPU: every kernel compiles for the real chips, and warm-up meets every variant."""

import itertools
import json

import numpy as np
import pytest
import torch
import triton

from ferrule.backend import Options
from ferrule.cli.bench.shapes import SHAPES
from ferrule.engine.engine import Engine
from ferrule.engine.request import Request
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.worker import Worker
from ferrule_cuda._gpu.chip import Chip, Launcher
from ferrule_cuda._gpu.kernels.sampling import _resolve, resolve
from tests.triton.stand_ins import Driver, Recorded, Recorder, installed

# For sm_80 the bound is that of sm_86 and sm_89, which get the same tiles.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
MODELS = SHAPES | {
    "windowed-heads-of-256": SHAPES["qwen2-7b"]
    | {"head_dim": 256, "use_sliding_window": True, "max_window_layers": 1, "vocab_size": 50_277}
}

MODES = {
    "plain": Options(),
    "deterministic": Options(deterministic=True),
    "fp8": Options(quantization="fp8", fp8_cache=True),
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(capability, model, dtype="auto", mode="plain", **limits):
        monkeypatch.setattr(triton.runtime.driver, "_active", Driver(capability))
        recorder = Recorder(Chip(num_cores=132, is_hopper=capability == 90))
        monkeypatch.setattr(Recorded, "recorder", recorder, raising=False)
        (tmp_path / "config.json").write_text(json.dumps(MODELS[model] | {"num_hidden_layers": 2}))
        with installed("Recorded") as device:
            config = WorkerConfig(
                source=ModelSource(str(tmp_path)),
                device=device,
                options=MODES[mode],
                dtype=dtype,
                load_format="dummy",
                max_model_len=2048,
                num_blocks=4096,
                **limits,
            )
            return Worker(config), recorder

    return start


def compile_cases():
    quick = [(90, "llama-3.2-1b", "bfloat16", "plain"), (80, "pythia-2.8b", "float16", "plain")]
    dtypes = ("bfloat16", "float16", "float32")
    for case in itertools.product(SHARED_BYTES, MODELS, dtypes, MODES):
        if case[-1] != "fp8" or (case[0] == 90 and "float32" not in case):
            yield pytest.param(*case, marks=[] if case in quick else [pytest.mark.slow])


@pytest.mark.parametrize(("capability", "model", "dtype", "mode"), list(compile_cases()))
def test_every_variant_compiles_and_fits(start, capability, model, dtype, mode):
    _, recorder = start(capability, model, dtype, mode)
    kernels = list(recorder.build())
    assert len(kernels) > 8
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
        assert "tf32" not in kernel.asm["ptx"], kernel.name
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (capability == 90), kernel.name


@pytest.mark.parametrize(
    ("model", "mode", "limits"),
    [
        ("llama-3.1-8b", "plain", {"max_num_seqs": 600}),
        ("qwen2-7b", "fp8", {}),
        ("pythia-2.8b", "deterministic", {"max_num_seqs": 3, "max_num_batched_tokens": 100}),
        ("windowed-heads-of-256", "plain", {"max_num_seqs": 150}),
    ],
)
def test_no_step_needs_a_variant_that_warm_up_missed(start, model, mode, limits):
    """Graphs are left out, as with `enforce_eager`, so steps come in every size and alignment."""
    worker, _ = start(90, model, mode=mode, **limits)
    engine, random = Engine(worker), np.random.default_rng(0)
    for index, (length, n) in enumerate([(1, 1), (16, 1), (300, 40), (1500, 1), (33, 270), (2, 9)]):
        prompt = random.integers(1000, size=length, dtype=np.int32)
        n = min(n, 4 * worker.info.max_num_seqs)
        engine.add(Request(request_id=str(index), prompt_ids=prompt, n=n, max_tokens=1 + index))
        engine.step()
    while engine.has_unfinished:
        engine.step()
    assert engine.stats().num_steps > 8
    assert engine.stats().num_late_compilations == 0


def test_building_ahead_compiles_and_launches_nothing(start):
    """The stand-in driver can neither load a kernel nor launch one."""
    start(90, "llama-3.2-1b")
    launch, token_ids = Launcher(Chip(num_cores=132)), torch.zeros(4, dtype=torch.int32)
    launch.build(lambda: resolve(launch, token_ids, token_ids))
    assert launch.num_variants == 0
    compiled, *_ = _resolve.device_caches[90]
    assert any("griddepcontrol" not in kernel.asm["ptx"] for kernel in compiled.values())
