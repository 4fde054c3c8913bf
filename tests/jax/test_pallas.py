"""The Pallas kernel: in both of its interpreters, and lowered for a TPU."""

from zipfile import ZipFile

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ferrule.backend import Options
from ferrule.cli import main
from ferrule.conformance import CHECKS, Target, Unsupported
from ferrule.conformance.tiny_models import QWEN2
from ferrule_jax.declarations import Declarations
from ferrule_jax.pallas import pallas_attention
from ferrule_jax.softmax import Rule

NAMES = ("attention/", "model/qwen2/float32")


@pytest.fixture(scope="module")
def target():
    with Target("jax", {"pallas": "cpu"}) as target:
        yield target


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [pytest.param(check, id=check.name) for check in CHECKS if check.name.startswith(NAMES)],
)
def test_conformance(target, check):
    try:
        check.run(target)
    except Unsupported as reason:
        pytest.skip(str(reason))


def step(dtype):
    """A chunk of 8 tokens after 300, a decode after 4, and a tile that is not in use."""
    random = np.random.default_rng(0)
    query, cache = (random.normal(size=s).astype(dtype) for s in [(16, 512), (5 * 4 * 128, 128)])
    tokens = np.array([range(8), [8] * 8, [0] * 8], np.int32)
    positions = np.array([*range(300, 308), 4, *[0] * 7], np.int32)
    table, seqs = np.array([[3, 1, 4], [2, 0, 0]], np.int32), np.array([0, 1, 0], np.int32)
    return query, cache, None, positions, positions, table, seqs, tokens, np.int32(2)


RULE = Rule(128, 128, 128, 2, 2, scale=0.1, cap=None, window=None, is_chunked=False)


def test_it_waits_for_each_block(monkeypatch):
    """This interpreter has a TPU's memories, starts them as NaN, and copies only on a wait."""
    expected, real, used = pallas_attention(*step(np.float32), RULE), pl.pallas_call, []

    def strictly(*args, interpret=False, **kwargs):
        used.append(interpret)
        return real(*args, interpret=pltpu.InterpretParams(dma_execution_mode="on_wait"), **kwargs)

    monkeypatch.setattr(pl, "pallas_call", strictly)
    got = pallas_attention.__wrapped__(*step(np.float32), RULE)
    assert used
    np.testing.assert_allclose(got, expected, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_model_compiles_for_a_tpu_with_the_kernel_in_mosaic(tmp_path, dtype):
    QWEN2.save(tmp_path)
    flags = ["--device=jax", f"--dtype={dtype}", '--backend-options={"pallas": "tpu"}']
    flags += ["--max-model-len=256", "--max-num-batched-tokens=16", "--num-gpu-blocks-override=8"]
    assert main(["compile", str(tmp_path), *flags, f"--output={tmp_path / 'programs.zip'}"]) == 0
    with ZipFile(tmp_path / "programs.zip") as archive:
        (code,) = (archive.read(name) for name in archive.namelist() if name != "manifest.json")
    assert "tpu_custom_call" in jax.export.deserialize(bytearray(code)).mlir_module()


def test_the_option_names_a_platform():
    with pytest.raises(ValueError, match="'tpu' or 'cpu', not True"):
        Declarations(Options(backend_options={"pallas": True}))
