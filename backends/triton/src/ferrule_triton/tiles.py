"""Tile sizes, as rules drawn from benchmarks/gpu/tune.py on an H100. Nothing is tuned at start-up.

Other chips get modest tiles that fit their shared memory, and their vendor's products.
"""

from functools import cache

import torch

from ferrule.backend import CacheSpec, Setup

from .chip import Chip, cdiv, power_of_two
from .kernels.attention import AttentionTile
from .kernels.product import ProductTile

ROW_TILES = (16, 32, 64, 128)
"""A product's tile changes only where the number of rows passes one of these."""

PREFETCH_BYTES = 8 * 2**20


@cache
def for_product(
    chip: Chip,
    dtype: torch.dtype,
    num_rows: int,
    num_columns: int,
    depth: int,
    *,
    may_split: bool,
    deterministic: bool,
) -> ProductTile | None:
    """None leaves the product to the vendor's library."""
    if not chip.is_hopper or dtype.itemsize > 2:
        return ProductTile(32, 64, 32, num_stages=2, bulk_copy=False) if deterministic else None
    if num_rows > ROW_TILES[-1]:
        if not deterministic:
            return None
        return ProductTile(128, 128, 64, num_stages=4, num_warps=8, programs_per_core=1)
    rows = max(power_of_two(num_rows), ROW_TILES[0])
    num_terms = 1
    if may_split and not deterministic:
        while cdiv(num_columns, 64) * num_terms < chip.num_cores and depth // num_terms >= 1024:
            num_terms *= 2
    return ProductTile(rows, 64, 128 if rows < 64 else 64, num_stages=4, num_terms=num_terms)


def for_attention(chip: Chip, setup: Setup, spec: CacheSpec) -> tuple[AttentionTile, AttentionTile]:
    """For narrow tasks, and for wide ones."""
    key_bytes = power_of_two(spec.head_dim) * setup.dtype.itemsize
    if setup.dtype.itemsize > 2:  # no matrix unit does IEEE float32
        narrow = wide = AttentionTile(16, 32 if key_bytes <= 512 else 16, 4, 2)
    elif chip.is_hopper and key_bytes <= 256:
        narrow, wide = AttentionTile(16, 64, 4, 3), AttentionTile(128, 128, 8, 3, peel=True)
    else:
        keys = 64 if key_bytes <= 256 else 32
        narrow, wide = AttentionTile(16, keys, 4, 2), AttentionTile(64, keys, 4, 2, peel=True)
    if setup.options.deterministic:  # a token must meet the same code as a decode and in a prompt
        narrow = wide = narrow._replace(rows=min(wide.rows, 64))
    return narrow, wide


def spare_attention_tasks(chip: Chip, setup: Setup) -> int:
    if setup.options.deterministic:
        return 0
    return cdiv(4 * chip.num_cores, max(min(s.num_kv_heads for s in setup.cache_groups), 4))
