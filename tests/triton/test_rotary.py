"""Norms, rotation and the cache write, against the core's references in float32."""

import pytest
import torch

from ferrule.backend import CacheSpec, Norm, NormSpec, Rotary, RotarySpec
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu.kernels.rotary import RotaryArgs, rotate, rotate_and_store
from tests.triton.test_matmuls import assert_rounded


def rotary_of(randn, head_dim, dim):
    angles = randn(9, dim // 2, dtype="float32", scale=3)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
    rows = torch.tensor([8, 0, 3], dtype=torch.int32, device=angles.device)
    return Rotary(RotarySpec(head_dim=head_dim, dim=dim), cos_sin), rows


@pytest.mark.parametrize(("head_dim", "dim"), [(80, 20), (96, 96)])
def test_rotation_alone_reads_a_view(backend, randn, dtype, head_dim, dim):
    rotary, rows = rotary_of(randn, head_dim, dim)
    x = randn(3, 30 * head_dim, dtype=dtype)[:, head_dim:]
    assert_rounded(rotate(backend.launch, rotary, x, rows), rotary(x.float(), rows), dtype)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "dim", "num_partials", "kind", "is_across_heads"),
    [
        (2, 2, 32, 8, 1, None, False),
        (1, 1, 80, 20, 2, None, False),
        (7, 1, 128, 128, 1, "rms", False),
        (18, 1, 96, 96, 3, "layer", False),
        (2, 1, 256, 256, 1, None, False),
        (32, 32, 128, 128, 1, "rms", True),
        (20, 5, 80, 20, 2, "layer", True),
    ],
)
def test_queries_keys_and_values_on_their_way_to_the_cache(
    backend,
    randn,
    dtype,
    num_heads,
    num_kv_heads,
    head_dim,
    dim,
    num_partials,
    kind,
    is_across_heads,
):
    spec, (rotary, rows) = (
        CacheSpec(num_kv_heads=num_kv_heads, head_dim=head_dim),
        rotary_of(randn, head_dim, dim),
    )
    setup = part_setup(backend, dtype=dtype, cache_groups=(spec,))
    cache, slots = backend.attention(setup).allocate(spec, 2), rows + setup.block_size
    widths = [count * head_dim for count in (num_heads, num_kv_heads, num_kv_heads)]
    partials = randn(num_partials, 3, sum(widths), dtype="float32" if num_partials > 1 else dtype)
    partials[..., : widths[0]] = 3 * partials[..., : widths[0]] + 1

    def norm(size):
        bias = randn(size, dtype=dtype) if kind == "layer" else None
        return Norm(NormSpec(kind=kind, size=size, eps=0.01), randn(size, dtype=dtype), bias)

    norms = [norm(width if is_across_heads else head_dim) for width in widths[:2] if kind]
    *rotated, value = partials.float().sum(0).split(widths, dim=1)
    rotated = [each(x) for each, x in zip(norms, rotated, strict=True)] if kind else rotated
    query, key = (rotary(x, rows) for x in rotated)

    args = RotaryArgs(rotary.cos_sin, rows, *norms)
    got = rotate_and_store(backend.launch, partials, num_heads, args, slots, cache, setup.dtype)
    assert_rounded(got, query, dtype)
    expected = torch.zeros_like(cache, dtype=torch.float32)
    for index, x in enumerate((key, value)):
        expected[1, :, index].index_copy_(1, rows.long(), x.view(3, -1, head_dim).transpose(0, 1))
    assert_rounded(cache, expected, dtype)
