"""Matmuls, norms and activations against the core's references in float64."""

import pytest
import torch
import torch.nn.functional as F

from ferrule.backend import Activation, Elementwise, ElementwiseSpec, MLPSpec, Norm, NormSpec
from ferrule_cuda._gpu import tiles
from ferrule_cuda._gpu.kernels.activation import ACTIVATIONS, activate
from ferrule_cuda._gpu.kernels.fp8 import ScaledTensor
from ferrule_cuda._gpu.kernels.matmul import MatmulTile, multiply
from ferrule_cuda._gpu.kernels.norm import add_and_normalise
from ferrule_cuda._gpu.kernels.pointwise import FUNCTIONS, pointwise


def assert_rounded(got, expected, dtype):
    """No further off than one rounding to `dtype`, and float32's error in a sum."""
    rtol = torch.finfo(getattr(torch, dtype)).eps
    torch.testing.assert_close(got.double(), expected.double(), rtol=rtol, atol=5e-5)


def reference_activation(x, spec):
    if spec.gated:
        x = torch.cat((x[:, ::2], x[:, 1::2]), dim=1)
    return Activation(spec)(x.double())


@pytest.mark.parametrize("num_partials", [1, 3])
@pytest.mark.parametrize("depth", [200, 101])
def test_ragged_matmuls(backend, randn, dtype, depth, num_partials):
    """A depth of 101 is too odd for the bulk copy engine."""
    x, bias = randn(37, depth, dtype=dtype), randn(131, dtype=dtype)
    weight = randn(131, depth, dtype=dtype, scale=depth**-0.5)
    tile = MatmulTile(16, 64, 64, num_stages=3, num_partials=num_partials)
    partials = multiply(
        backend.launch,
        tile,
        ScaledTensor(x),
        ScaledTensor(weight),
        x.dtype,
        bias,
        upcoming=(weight, 2**20),
    )
    assert len(partials) == num_partials
    assert_rounded(partials.sum(0), F.linear(x.double(), weight.double(), bias.double()), dtype)


@pytest.mark.parametrize("depth", [101, 256, 712])
def test_one_row_with_a_ragged_end(backend, randn, depth):
    x, bias = randn(1, depth, dtype="float16"), randn(13, dtype="float16")
    weight = randn(13, depth, dtype="float16", scale=depth**-0.5)
    tile = MatmulTile(1, 4, 256, num_stages=1, num_warps=1)
    (got,) = multiply(backend.launch, tile, ScaledTensor(x), ScaledTensor(weight), x.dtype, bias)
    assert_rounded(got, F.linear(x.double(), weight.double(), bias.double()), "float16")


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_alone_and_in_a_matmul(backend, randn, activation, gated):
    spec = MLPSpec(activation=activation, gated=gated)
    wide = randn(3, 2100, dtype="float32", scale=3)
    expected = reference_activation(wide, spec)
    assert_rounded(activate(backend.launch, wide, spec), expected, "float32")

    x, weight = randn(5, 64, dtype="float16"), randn(86, 64, dtype="float16", scale=0.2)
    (got,) = multiply(
        backend.launch,
        MatmulTile(16, 64, 64, 3),
        ScaledTensor(x),
        ScaledTensor(weight),
        x.dtype,
        None,
        spec,
    )
    assert_rounded(got, reference_activation(x.double() @ weight.double().T, spec), "float16")


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "num_rows",
    [1, 64, 200, *(pytest.param(n, marks=pytest.mark.slow) for n in (17, 100, 400, 700))],
)
def test_the_tiles_that_the_rules_choose(target, backend, randn, num_rows, deterministic):
    """On a GPU the sizes are those of real models, whose tiles are the ones that matter."""
    gated = MLPSpec(activation="silu", gated=True)
    cases, dtype = [(72, 136, None), (144, 72, gated)], "float16"
    if target.device == "cuda":
        cases = [(2048, 8192, None), (6144, 4096, None), (28672, 4096, gated), (50277, 512, None)]
        dtype = "bfloat16"
    for num_columns, depth, activation in cases:
        x = randn(num_rows, depth, dtype=dtype)
        weight = randn(64, depth, dtype=dtype, scale=depth**-0.5).repeat(-(-num_columns // 64), 1)
        weight = weight[:num_columns] * randn(num_columns, 1, dtype=dtype).clamp(-1, 1)
        tile = tiles.for_matmul(
            backend.launch.chip,
            x.dtype,
            num_rows,
            num_columns,
            depth,
            may_split=activation is None,
            has_activation=activation is not None,
            deterministic=deterministic,
        )
        assert tile or not deterministic
        if tile:
            got = multiply(
                backend.launch,
                tile,
                ScaledTensor(x),
                ScaledTensor(weight),
                x.dtype,
                None,
                activation,
            ).sum(0)
            expected = x.double() @ weight.double().T
            expected = reference_activation(expected, gated) if activation else expected
            assert_rounded(got, expected, dtype)


@pytest.mark.parametrize(
    ("kind", "num_partials", "add_last"),
    [("rms", 0, False), ("rms", 3, False), ("layer", 1, False), ("layer", 2, True)],
)
def test_add_and_normalise(backend, randn, dtype, kind, num_partials, add_last):
    size = 1100
    bias = randn(size, dtype=dtype) if kind == "layer" else None
    norm = Norm(NormSpec(kind=kind, size=size, eps=1e-3), randn(size, dtype=dtype), bias)
    stream = randn(3, size, dtype=dtype) + 2
    partials = randn(num_partials, 3, size, dtype="float32" if num_partials > 1 else dtype)
    before, after = stream.double(), stream.double() + partials.double().sum(0)
    got = add_and_normalise(
        backend.launch, stream, partials if num_partials else None, norm, add_last=add_last
    )
    assert_rounded(stream, after, dtype)
    assert_rounded(got.values, norm(before if add_last else after), dtype)


@pytest.mark.parametrize("has_branch", [False, True])
def test_a_scaled_and_gated_branch_beside_another(backend, randn, dtype, has_branch):
    norm = Norm(NormSpec(kind="rms", size=1100, eps=1e-3), randn(1100, dtype=dtype))
    stream, gates = randn(3, 1100, dtype=dtype), randn(3, 1, dtype=dtype)
    partials, others = randn(2, 3, 1100, dtype="float32"), randn(5, 3, 1100, dtype=dtype)
    expected = stream.double() + others.double().sum(0)
    branch = {"branch_norm": norm, "scale": 0.22, "gates": gates} if has_branch else {}
    if has_branch:
        expected += norm(partials.double().sum(0)) * 0.22 * gates
    got = add_and_normalise(
        backend.launch, stream, partials if has_branch else None, norm, others=others, **branch
    )
    assert_rounded(stream, expected, dtype)
    assert_rounded(got.values, norm(expected), dtype)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions_of_a_constant_pass_on_what_is_no_number(backend, randn, dtype, function):
    x = randn(2, 2100, dtype=dtype, scale=3)
    x[0, 5] = torch.nan
    op = Elementwise(ElementwiseSpec(function=function, constant=1.5, gives_float32=True))
    got = pointwise(backend.launch, function, x, constant=1.5, dtype=torch.float32)
    torch.testing.assert_close(got, op(x), equal_nan=True)


@pytest.mark.parametrize("factors", [slice(2101, 4201), slice(0, 1)], ids=["channel", "row"])
def test_an_activation_times_factors_reads_views(backend, randn, dtype, factors):
    whole = randn(3, 4203, dtype=dtype)
    x, factors = whole[:, 1:2101], whole[:, factors]
    got = pointwise(backend.launch, "sigmoid", x, factors)
    assert got.is_contiguous()
    assert_rounded(got, x.double().sigmoid() * factors, dtype)
