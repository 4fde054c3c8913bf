"""The FP8 kernels against the core's definition of the format, and against dense attention."""

from dataclasses import replace

import pytest
import torch

from ferrule.backend import CacheSpec, MLPSpec, Norm, NormSpec, Rotary, RotarySpec
from ferrule.backend.formats import fp8
from ferrule.conformance.attention_rig import AttentionRig
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu import tiles
from ferrule_cuda._gpu.kernels.fp8 import ScaledTensor, quantize
from ferrule_cuda._gpu.kernels.matmul import multiply
from ferrule_cuda._gpu.kernels.norm import add_and_normalise
from ferrule_cuda._gpu.kernels.rotary import RotaryArgs, rotate_and_store
from tests.triton.test_attention import spec
from tests.triton.test_matmuls import reference_activation


@pytest.fixture(autouse=True)
def _needs_fp8(backend):
    if "fp8" not in backend.weight_formats:
        pytest.skip("FP8 needs a Hopper GPU")
    torch.manual_seed(0)


def dequantized(rows):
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
        expected = ScaledTensor(*fp8.quantize_rows(exact))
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
def test_matmuls(target, backend, num_rows, record_property):
    """Hopper cuts a running sum of FP8 matmuls to 14 bits, once for every 32 of them."""
    gated, device = MLPSpec(activation="silu", gated=True), backend.device
    cases = [(72, 144, None), (80, 72, gated)]
    if target.device == "cuda":
        cases += [(4096, 14336, None), (6144, 4096, None), (28672, 4096, gated)]
    for num_columns, depth, activation in cases:
        x, weight = (
            ScaledTensor(*fp8.quantize_rows(size * torch.randn(count, depth, device=device)))
            for count, size in ((num_rows, 1), (num_columns, depth**-0.5))
        )
        bias = torch.randn(num_columns, device=device).half()
        tile = tiles.for_matmul(
            backend.launch.chip,
            fp8.DTYPE,
            num_rows,
            num_columns,
            depth,
            may_split=activation is None,
            deterministic=False,
        )
        got = multiply(backend.launch, tile, x, weight, torch.float16, bias, activation).sum(0)
        expected = dequantized(x) @ dequantized(weight).T + bias
        expected = reference_activation(expected, gated) if activation else expected
        error = ((got - expected).norm(dim=1) / expected.norm(dim=1)).max()
        assert error < (2**-8 + depth / 32 * 2**-14) * (2 if activation else 1)
        if num_rows == 700:
            record_property("measured", f"FP8 matmul of depth {depth}: relative error {error:.1e}")


@pytest.mark.parametrize("head_dim", [80, 128])
def test_an_fp8_cache(backend, head_dim):
    """Each head is values that e4m3 holds times a scale of its own, so storing it loses nothing.

    Without scales, the largest keys would saturate and the smallest values would vanish.
    """
    backend.options = replace(backend.options, fp8_cache=True)
    layer = spec(4, 2, head_dim)
    rig = AttentionRig(backend, [layer], dtype="float16")
    cache = rig.caches[0]
    assert cache.dtype == fp8.DTYPE
    assert cache.stride(0) == rig.attention.bytes_per_block(layer.cache)
    cache.untyped_storage().fill_(0xFF)  # NaN, in the values and in the scales
    contexts = [rig.context(42), rig.context(3)]
    for context in contexts:
        heads = context.qkv[0].unflatten(1, (-1, head_dim))
        values, _ = fp8.quantize_rows(heads[:, 4:])
        sizes = 2.0 ** torch.randint(-3, 1, (len(heads), 4, 1))
        heads[:, :4] /= 1024
        heads[:, 4:] = values.float() * sizes * torch.tensor([[8], [8], [2**-7], [2**-12]])
    rig.step([(contexts[0], 40), (contexts[1], 1)])
    rig.step([(contexts[0], 1), (contexts[1], 1)])


@pytest.mark.parametrize("rotary_dim", [16, 64])
def test_an_fp8_cache_rounds_rotated_keys_as_the_format_does(backend, rotary_dim):
    cache_spec = CacheSpec(num_kv_heads=2, head_dim=64)
    backend.options = replace(backend.options, fp8_cache=True)
    setup = part_setup(backend, dtype="float16", cache_groups=(cache_spec,))
    cache, device = backend.attention(setup).allocate(cache_spec, 1), backend.device
    qkv = torch.randn(5, 8, 64, device=device).half() * 300
    angles = 6 * torch.rand(5, rotary_dim // 2, device=device)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
    tokens = torch.arange(5, dtype=torch.int32, device=device)
    args = RotaryArgs(cos_sin, tokens)
    rotate_and_store(backend.launch, qkv.view(1, 5, -1), 4, args, tokens, cache, torch.float16)
    rotary = Rotary(RotarySpec(head_dim=64, dim=rotary_dim), cos_sin)
    expected, _ = fp8.quantize_rows(rotary(qkv[:, 4:6].flatten(1).float(), tokens).view(5, 2, 64))
    got = cache[0, :, 0, :5].transpose(0, 1)
    assert (got.float() != expected.float()).float().mean() < 0.01
