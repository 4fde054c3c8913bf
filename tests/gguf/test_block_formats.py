"""Quantising and dequantising give the `gguf` package's very bits."""

import gguf
import numpy as np
import pytest
import torch

from ferrule.backend import Weight
from ferrule.backend.formats import blocks as block_formats
from ferrule.backend.formats.blocks import WEIGHT_FORMATS, dequantize, quantize
from ferrule.weights.transcode import HOLDERS, transcode
from tests.gguf.files import BLOCK_TYPES, Type, random_blocks


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(block_formats, "_HOST_CHUNK_VALUES", 4096)


def test_the_sizes_are_those_of_gguf():
    for name in WEIGHT_FORMATS.keys() & map(str.lower, Type.__members__):
        sizes = WEIGHT_FORMATS[name].num_values, WEIGHT_FORMATS[name].num_bytes
        assert sizes == gguf.GGML_QUANT_SIZES[Type[name.upper()]]


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("num_rows", "num_blocks"), [(1, 1), (131, 3), (2, 129)])
def test_dequantize(kind, dtype, num_rows, num_blocks):
    row_bytes = num_blocks * gguf.GGML_QUANT_SIZES[kind][1]
    data = np.random.default_rng(0).integers(256, size=(num_rows, 1 + row_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data[:, 1:].copy(), kind)).to(dtype)
        actual = dequantize(torch.from_numpy(data)[:, 1:], kind.name.lower(), dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", HOLDERS)
def test_a_type_moves_to_its_holder_with_no_loss(name):
    kind = Type[name.upper()]
    data = random_blocks(kind, 64, 2048)
    held = transcode(Weight(torch.from_numpy(data), name))
    np.testing.assert_array_equal(held.dequantized(torch.float32), gguf.dequantize(data, kind))
    assert held.nbytes * 8 <= 5 * 64 * 2048


def test_only_two_old_types_are_held_by_no_kernel():
    names = {kind.name.lower() for kind in BLOCK_TYPES}
    assert names - WEIGHT_FORMATS.keys() - HOLDERS.keys() == {"q4_1", "q5_1"}


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_quantize(name, dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(300, 96, generator=generator) * torch.logspace(-9, 3, 300)[:, None]
    halves = torch.arange(96.0) - 47.5
    x[0], x[1], x[2], x[3] = 0, halves, halves.nextafter(torch.tensor(0.0)), halves.sign()
    x[1:3, ::32] = 127  # a scale of 1, so that the halves are ties
    x = x.to(dtype).T.contiguous().T
    expected = gguf.quantize(x.float().contiguous().numpy(), Type[name.upper()])
    np.testing.assert_array_equal(quantize(x, name).numpy(), expected)
