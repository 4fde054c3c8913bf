"""Matmuls that read quantised weights, against the formats' own decoders."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ferrule.backend import WEIGHT_FORMATS, JoinedLinear, Linear, LinearSpec, MLPSpec, Options
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu import packing, tiles
from ferrule_cuda._gpu.kernels.blocks import dequantize
from ferrule_cuda._gpu.kernels.unpack import look_up_code
from ferrule_cuda._gpu.matmuls import make_matmul
from tests.support.formats import FORMATS
from tests.triton.matrices import copied, random_weight

GATED = MLPSpec(activation="silu", gated=True)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def ragged_width(format):
    return 256 + WEIGHT_FORMATS[format].num_values


def linear(parts, width, device, bias=None):
    """`parts` are the weights of its runs of rows."""
    sizes = [len(part.data) for part in parts]
    biases = [None] * len(parts) if bias is None else bias.to(device, copy=True).split(sizes)
    linears = [
        Linear(LinearSpec(in_features=width, out_features=size), copied(part, device), offsets)
        for part, size, offsets in zip(parts, sizes, biases, strict=True)
    ]
    spec = LinearSpec(in_features=width, out_features=sum(sizes))
    return JoinedLinear(spec, linears) if len(parts) > 1 else linears[0]


def assert_close_to_matmul(got, x, parts, bias=None, activation=None):
    """Scales, weights and results are rounded to the dtype, and their errors add in squares."""
    weight = torch.cat([part.dequantized(torch.float64) for part in parts]).to(got.device)
    expected = F.linear(x.double(), weight, None if bias is None else bias.to(weight))
    if activation:
        gate, up = expected.chunk(2, dim=1)
        expected = F.silu(gate) * up
    eps = max(torch.finfo(x.dtype).eps, 4e-6)  # float32 loses more in the sum
    assert (got.double() - expected).norm() <= eps * expected.norm()
    assert (got.double() - expected).abs().max() <= 2 * eps * expected.abs().max()


@pytest.mark.parametrize("format", packing.CODINGS)
def test_repacking_loses_no_bit(backend, generator, monkeypatch, format):
    monkeypatch.setattr(packing, "_WEIGHTS_AT_ONCE", 5000)
    width = ragged_width(format)
    weight = random_weight(format, 37, width, None, generator)
    packed, expected = (
        packing.repack(copied(weight, backend.device)),
        weight.dequantized(torch.float32),
    )
    assert torch.equal(dequantize(backend.launch, packed, torch.float32).cpu(), expected)

    ids = torch.tensor([136, 99, 100, 137, 105], dtype=torch.int32, device=backend.device)
    rows = dequantize(backend.launch, packed, torch.float32, ids, first_id=100).cpu()
    assert torch.equal(rows[[0, 2, 4]], expected[[36, 0, 5]])
    assert not rows[[1, 3]].any()


@pytest.mark.parametrize("format", packing.CODINGS)
def test_packed_weights_are_about_as_large_as_blocks(generator, format):
    weight = copied(random_weight(format, 1, 4096, None, generator), "meta")
    weight = replace(weight, data=weight.data.expand(14336, -1))
    size = sum(each.nbytes for each in packing.repack(weight).tensors if each is not None)
    assert size <= (1.17 if format in ("q2_k", "q3_k") else 1.07) * weight.data.nbytes


@pytest.mark.parametrize("format", FORMATS)
def test_a_matmul_with_a_bias(backend, generator, dtype, format):
    setup, width = part_setup(backend, dtype=dtype), ragged_width(format)
    weight = random_weight(format, 13, width, None, generator)
    x, bias = (torch.randn(s, generator=generator).to(setup.dtype) for s in ((3, width), (13,)))
    x = x.to(backend.device)
    multiply = make_matmul(linear([weight], width, backend.device, bias), setup, backend.launch)
    assert_close_to_matmul(multiply(x)[0], x, [weight], bias)
    if backend.launch.chip.has_gluon:
        assert_close_to_matmul(multiply(x[:1])[0], x[:1], [weight], bias)


@pytest.mark.parametrize(
    ("formats", "activation", "num_rows"),
    [
        (["q4_k", "q6_k"], None, 2),
        (["q4_k", "q6_k"], None, 1),
        (["q4_k", "q6_k"], None, 513),
        (["q4_0"], GATED, 70),
        (["q4_0"], GATED, 513),
        (["q8_0", "dense"], None, 2),
        (["q4_k", "q5_k"], GATED, 2),
    ],
    ids=str,
)
def test_joined_gated_and_unlike_matmuls(backend, generator, formats, activation, num_rows):
    setup, width = part_setup(backend, dtype="float16"), 256 if activation else 1024
    parts = [random_weight(format, 24, width, setup.dtype, generator) for format in formats]
    x = torch.randn(num_rows, width, generator=generator).to(backend.device, setup.dtype)
    bias = torch.randn(24 * len(parts), generator=generator).half()
    module, split = linear(parts, width, backend.device, bias), not activation
    partials = make_matmul(module, setup, backend.launch, activation=activation, may_split=split)(x)
    is_split = split and "dense" not in formats
    is_split &= num_rows in ((2,) if backend.launch.chip.has_gluon else (1, 2))
    assert len(partials) == 1 + is_split
    assert_close_to_matmul(partials.sum(0), x, parts, bias, activation)


def test_columns_in_another_order(backend, generator):
    setup, order = part_setup(backend, dtype="float16"), torch.randperm(128, generator=generator)
    weight = random_weight("int4_g32", 16, 128, None, generator)
    spec = LinearSpec(in_features=128, out_features=16, has_order=True)
    module = Linear(spec, copied(weight, backend.device), None, order.int().to(backend.device))
    x = torch.randn(2, 128, generator=generator).to(backend.device, setup.dtype)
    assert_close_to_matmul(make_matmul(module, setup, backend.launch)(x)[0], x[:, order], [weight])


def run_ptx(code, word):
    """The few instructions that `look_up_code` has, as NVIDIA's PTX manual defines them."""
    registers = {"$1": word}
    for line in code.strip("{ }").split(";")[1:-1]:
        name, target, *operands = line.replace(",", "").split()[:5]
        a, b, *c = (
            registers[x] if x in registers else int(x, 16 if "x" in x else 10) for x in operands
        )
        if name == "prmt.b32":
            assert not c[0] & 0x8888  # which would spread a sign
            sources = (a | b << 32).to_bytes(8, "little")
            result = sum(sources[c[0] >> 4 * i & 7] << 8 * i for i in range(4))
        else:
            result = {"shr.b32": a >> b % 32, "and.b32": a & b, "lop3.b32": a & b | sum(c)}[name]
        registers[target] = result
    return registers["$0"]


@pytest.mark.parametrize("format", [name for name, x in packing.CODINGS.items() if x.table])
def test_the_ptx_for_a_table(format):
    """The interpreter takes another way."""
    for word, half in itertools.product((0x76543210, 0xFEDCBA98, 0x1F8E07A5), (0, 1)):
        indices = [word >> 16 * half + 4 * i & 15 for i in range(4)]
        expected = bytes(WEIGHT_FORMATS[format].table[index] + 128 for index in indices)
        assert run_ptx(look_up_code(format, half), word).to_bytes(4, "little") == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", packing.CODINGS)
def test_one_row_of_a_tall_matrix(target, backend, generator, format, dtype):
    """Inputs with a mean are the worst case for sums from which an offset is taken."""
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    setup = part_setup(backend, dtype=dtype)
    for size, width, activation in [(9000, 2304, GATED), (8451, 768, None)]:
        weight = random_weight(format, size, width, None, generator)
        module = linear([weight], width, backend.device)
        x = (torch.randn(1, width, generator=generator) + 1).to(backend.device, setup.dtype)
        (got,) = make_matmul(module, setup, backend.launch, activation=activation)(x)
        assert_close_to_matmul(got, x, [weight], None, activation)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("format", packing.CODINGS)
def test_real_sizes_in_every_tile(target, backend, generator, format, deterministic):
    if target.device != "cuda":
        pytest.skip("pass --device cuda")
    setup = replace(part_setup(backend), options=Options(deterministic=deterministic))
    for size, width, activation in [(4096, 14336, None), (7168, 4096, GATED), (1031, 768, None)]:
        weight = random_weight(format, size, width, None, generator)
        module, split = linear([weight], width, backend.device), not activation
        multiply = make_matmul(
            module, setup, backend.launch, activation=activation, may_split=split
        )
        dense = [copied(type(weight)(weight.dequantized(torch.float32)), backend.device)]
        x = torch.randn(700, width, generator=generator).to(backend.device, setup.dtype)
        for num_rows in (1, *tiles.ROW_TILES, 700):
            partials = multiply(x[:num_rows], multiply)
            assert_close_to_matmul(partials.sum(0), x[:num_rows], dense, None, activation)
            assert not deterministic or torch.equal(partials[:, :1], multiply(x[:1]))
