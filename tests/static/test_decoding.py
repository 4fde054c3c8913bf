"""Decoding by arithmetic, beside the host's decoding by casts and tables."""

import pytest
import torch
import torch.nn.functional as F

from ferrule.backend import WEIGHT_FORMATS, Linear, LinearSpec, Weight
from ferrule.backend.formats import numbers, weight
from ferrule.backend.formats.bits import to_bytes
from ferrule.conformance.seeded_checkpoint import random_blocks, seeded
from ferrule_static.tracer import Tracer

BYTES = torch.arange(256, dtype=torch.uint8)[:, None]


def assert_equal_but_for_nan(got, expected):
    """Which must not become a number."""
    assert torch.equal(got.isfinite(), expected.isfinite())
    assert torch.equal(got[expected.isfinite()], expected[expected.isfinite()])


def test_every_float16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)[:, None]
    assert_equal_but_for_nan(numbers.half(to_bytes(values).int()), values.float())


def test_float32_at_every_exponent():
    fractions = torch.tensor([0, 1, 0x2AAAAA, 0x555555, 0x7FFFFF], dtype=torch.int32)
    words = torch.arange(-256, 256, dtype=torch.int32)[:, None] << 23 | fractions
    values = words.view(torch.float32).view(-1, 1)
    assert_equal_but_for_nan(numbers.single(to_bytes(values).int()), values)


def test_every_e4m3_up_to_448():
    expected = BYTES.view(torch.float8_e4m3fn).float()
    assert torch.equal(numbers.e4m3(BYTES.int())[~expected.isnan()], expected[~expected.isnan()])


def test_every_e8m0():
    assert torch.equal(numbers.halved_e8m0(BYTES.int()), (2 ** (BYTES.double() - 128)).float())


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_any_bytes_give_the_same_values_in_one_program(name):
    shape, trace = (64, 3 * WEIGHT_FORMATS[name].num_bytes), None
    noise = torch.randint(256, shape, dtype=torch.uint8, generator=seeded(name))
    for data in (noise, torch.zeros_like(noise)):
        with Tracer(trace) as tracer:
            got = Weight(data, name).decoded(torch.float32)
        trace = tracer.trace
        assert_equal_but_for_nan(got, Weight(data, name).dequantized(torch.float32))
    assert not {str(op) for op, *_ in trace} & {"aten.view.dtype", "aten.index_select.default"}
    dtypes = {x for entry in trace for x in entry if isinstance(x, torch.dtype)}
    assert dtypes <= {torch.uint8, torch.int32, torch.float32, torch.bool}


def test_a_large_matrix_is_never_whole_in_a_matmul(monkeypatch):
    monkeypatch.setattr(weight, "DECODED_AT_ONCE", 4 * 128)
    packed = Weight(random_blocks(10, 128, "int4_g128", 1.0, seeded("runs")), "int4_g128")
    x, bias, dense = torch.randn(2, 3, 128), torch.randn(10), packed.dequantized(torch.float32)
    with Tracer() as tracer:
        got = Linear(LinearSpec(in_features=128, out_features=10), packed, bias)(x)
    torch.testing.assert_close(got, F.linear(x, dense, bias), atol=1e-4, rtol=0)
    sizes = [x.numel() for entry in tracer.trace for x in entry if isinstance(x, torch.Size)]
    assert max(sizes) < dense.numel()
    assert torch.equal(packed.decoded(torch.float32), dense)
