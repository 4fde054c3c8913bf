"""The FP8 kernels against the core's definition of the format, and against dense attention."""

from dataclasses import replace

import pytest
import torch

from ferrule.backend import MLPSpec, Norm, NormSpec, fp8
from ferrule.conformance.attention_rig import AttentionRig
from ferrule_cuda._gpu import tiles
from ferrule_cuda._gpu.kernels.fp8 import Rows, quantize
from ferrule_cuda._gpu.kernels.norm import add_and_normalise
from ferrule_cuda._gpu.kernels.product import multiply
from tests.triton.test_attention import spec
from tests.triton.test_products import reference_activation


@pytest.fixture(autouse=True)
def _needs_fp8(backend):
    if "fp8" not in backend.weight_formats:
        pytest.skip("FP8 needs a Hopper GPU")
    torch.manual_seed(0)


def widened(rows):
    return rows.values.double() * rows.scales[:, None]


def test_rounding_alone_and_after_a_norm(backend):
    x = torch.randn(4, 1100, device=backend.device) * torch.logspace(-3, 3, 4)[:, None].to(
        backend.device
    )
    x[1] = 0
    norm = Norm(NormSpec(kind="layer", size=1100, eps=1e-5), x[0] * 1e3, x[2] / 100)
    for got, exact in (
        (quantize(backend.launch, x), x),
        (add_and_normalise(backend.launch, x, None, norm, fp8=True), norm(x)),
    ):
        expected = Rows(*fp8.quantize_rows(exact))
        torch.testing.assert_close(got.scales, expected.scales, rtol=1e-5, atol=0)
        # Only a value on the edge between two may fall the other way.
        assert (got.values.float() != expected.values.float()).float().mean() < 0.002
        torch.testing.assert_close(
            got.values.float(), expected.values.float(), rtol=0.13, atol=0.01
        )


@pytest.mark.parametrize(
    "num_rows",
    [1, 100, *(pytest.param(n, marks=pytest.mark.slow) for n in (17, 64, 200, 400, 700))],
)
def test_products(target, backend, num_rows, record_property):
    """Hopper cuts a running sum of FP8 products to 14 bits, once for every 32 of them."""
    gated, device = MLPSpec(activation="silu", gated=True), backend.device
    cases = [(72, 144, None), (80, 72, gated)]
    if target.device == "cuda":
        cases += [(4096, 14336, None), (6144, 4096, None), (28672, 4096, gated)]
    for num_columns, depth, activation in cases:
        x, weight = (
            Rows(*fp8.quantize_rows(size * torch.randn(count, depth, device=device)))
            for count, size in ((num_rows, 1), (num_columns, depth**-0.5))
        )
        bias = torch.randn(num_columns, device=device).half()
        tile = tiles.for_product(
            backend.launch.chip,
            fp8.DTYPE,
            num_rows,
            num_columns,
            depth,
            may_split=activation is None,
            deterministic=False,
        )
        got = multiply(backend.launch, tile, x, weight, torch.float16, bias, activation).sum(0)
        expected = widened(x) @ widened(weight).T + bias
        expected = reference_activation(expected, gated) if activation else expected
        error = ((got - expected).norm(dim=1) / expected.norm(dim=1)).max()
        assert error < (2**-8 + depth / 32 * 2**-14) * (2 if activation else 1)
        if num_rows == 700:
            record_property("measured", f"FP8 product of depth {depth}: relative error {error:.1e}")


@pytest.mark.parametrize("head_dim", [80, 128])
def test_an_fp8_cache(backend, head_dim):
    """The inputs are values that e4m3 holds, and are not turned, so storing them loses nothing."""
    backend.options = replace(backend.options, fp8_cache=True)
    layer = replace(spec(4, 2, head_dim), rotary=None)
    rig = AttentionRig(backend, [layer], dtype="float16")
    assert rig.caches[0].dtype == fp8.DTYPE
    assert rig.caches[0][0].nbytes == rig.attention.bytes_per_block(layer.cache)
    rig.caches[0].view(torch.uint8).fill_(0x7F)  # NaN
    contexts = [rig.context(42), rig.context(3)]
    for context in contexts:
        context.qkv[0] = context.qkv[0].to(fp8.DTYPE).half()
    rig.step([(contexts[0], 40), (contexts[1], 1)])
    rig.step([(contexts[0], 1), (contexts[1], 1)])
