"""Turning queries and keys, and storing keys and values in the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import SelfAttention

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs
from .product import sum_terms

_CHANNELS_PER_PROGRAM = 2048


def rotate_and_store(
    launch: Launcher,
    qkv_terms: Tensor,  # [num_terms, num_tokens, (num_heads + 2 * num_kv_heads) * head_dim]
    layer: SelfAttention,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,  # [num_blocks, num_kv_heads, 2, block_size, head_dim]
    dtype: torch.dtype,
) -> Tensor:
    """Returns the queries, [num_tokens, num_heads * head_dim]."""
    num_terms, num_tokens, width = qkv_terms.shape
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    half = 0 if layer.cos_sin is None else layer.cos_sin.shape[1] // 2
    query = cache.new_empty(num_tokens, layer.spec.num_heads * head_dim, dtype=dtype)
    heads = max(_CHANNELS_PER_PROGRAM // power_of_two(head_dim * min(num_terms, 2)), 1)
    launch(
        _rotate_and_store,
        (num_tokens * cdiv(width // head_dim, heads),),
        qkv_terms,
        layer.cos_sin,
        positions,
        slots,
        query,
        cache,
        num_tokens,
        NUM_TERMS=num_terms,
        NUM_HEADS=layer.spec.num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        HALF=half,
        BLOCK_SIZE=block_size,
        BLOCK_HEADS=heads,
        BLOCK_HALF=power_of_two(half),
        BLOCK_REST=power_of_two(head_dim - 2 * half),
    )
    return query


@triton.jit(do_not_specialize=["positions", "slots", "num_tokens"])
def _rotate_and_store(
    qkv,
    cos_sin,
    positions,
    slots,
    query,
    cache,
    num_tokens,
    NUM_TERMS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    CHAINED: tl.constexpr,
):
    ALL_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    NUM_TILES: tl.constexpr = (ALL_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    start_next(CHAINED)
    token = (tl.program_id(0) // NUM_TILES).to(tl.int64)
    heads = tl.program_id(0) % NUM_TILES * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    source = qkv + (token * ALL_HEADS + heads) * HEAD_DIM
    term_size = num_tokens * (ALL_HEADS * HEAD_DIM)

    slot = tl.load(slots + token).to(tl.int64)
    is_value = heads >= NUM_HEADS + NUM_KV_HEADS
    kv_head = heads - tl.where(is_value, NUM_HEADS + NUM_KV_HEADS, NUM_HEADS)
    page = (slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * 2 + is_value
    target = (
        heads < NUM_HEADS,
        query + (token * NUM_HEADS + heads) * HEAD_DIM,
        cache + (page * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_DIM,
    )
    if HALF:
        pairs = tl.arange(0, BLOCK_HALF)[None, :]
        angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
        cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    wait_for_inputs(CHAINED)

    if HALF:
        mask = (heads < ALL_HEADS) & (pairs < HALF)
        a = sum_terms(source + pairs, mask, term_size, NUM_TERMS)
        b = sum_terms(source + HALF + pairs, mask, term_size, NUM_TERMS)
        _store(target, pairs, tl.where(is_value, a, a * cos - b * sin), mask)
        _store(target, HALF + pairs, tl.where(is_value, b, b * cos + a * sin), mask)
    if 2 * HALF < HEAD_DIM:
        rest = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        mask = (heads < ALL_HEADS) & (rest < HEAD_DIM)
        _store(target, rest, sum_terms(source + rest, mask, term_size, NUM_TERMS), mask)


@triton.jit
def _store(target, channels, x, mask):
    is_query, query, cache = target
    tl.store(query + channels, x, mask & is_query)
    tl.store(cache + channels, x, mask & ~is_query)
