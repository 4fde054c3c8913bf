"""Normalising and rotating queries and keys, and storing keys and values in the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Norm, Rotary

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs
from .fp8 import LARGEST, cache_scales
from .matmul import sum_partials
from .norm import is_centred, norm_arguments

_CHANNELS_PER_PROGRAM = 2048


class RotaryArgs(NamedTuple):
    cos_sin: Tensor | None
    rows: Tensor
    """[num_tokens] Of `cos_sin`."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    """Both or neither: of each head, or of all queries and of all keys."""
    value_norm: Norm | None = None
    """Only with norms of each head, and like them but for its gain."""


def rotate_and_store(
    launch: Launcher,
    qkv_partials: Tensor,  # [num_partials, num_tokens, (num_heads + 2 * num_kv_heads) * head_dim]
    num_heads: int,
    rotary: RotaryArgs,
    slots: Tensor,
    cache: Tensor,  # [num_blocks, num_kv_heads, 2, block_size, head_dim]
    dtype: torch.dtype,
) -> Tensor:
    """Returns the queries, [num_tokens, num_heads * head_dim]."""
    num_partials, num_tokens, width = qkv_partials.shape
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    half = 0 if rotary.cos_sin is None else rotary.cos_sin.shape[1] // 2
    query = cache.new_empty(num_tokens, num_heads * head_dim, dtype=dtype)
    heads = max(_CHANNELS_PER_PROGRAM // power_of_two(head_dim * min(num_partials, 2)), 1)
    is_across_heads = rotary.query_norm is not None and rotary.query_norm.spec.size > head_dim
    launch(
        _rotate_and_store,
        (num_tokens * cdiv(width // head_dim, heads),),
        qkv_partials,
        rotary.cos_sin,
        rotary.rows,
        slots,
        query,
        cache,
        num_tokens,
        *norm_arguments(rotary.query_norm),
        *norm_arguments(rotary.key_norm)[:2],
        rotary.value_norm.weight if rotary.value_norm else None,
        CENTRED=is_centred(rotary.query_norm),
        BLOCK_QUERIES=power_of_two(num_heads * head_dim) if is_across_heads else None,
        BLOCK_KEYS=power_of_two(num_kv_heads * head_dim) if is_across_heads else None,
        NUM_PARTIALS=num_partials,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        HALF=half,
        BLOCK_SIZE=block_size,
        PAGE=cache.stride(2),
        BLOCK_GAP=cache.stride(0) - 2 * num_kv_heads * cache.stride(2),
        BLOCK_HEADS=heads,
        BLOCK_DIM=power_of_two(head_dim),
        BLOCK_HALF=power_of_two(half),
        BLOCK_REST=power_of_two(head_dim - 2 * half),
    )
    return query


def rotate(launch: Launcher, rotary: Rotary, x: Tensor, rows: Tensor) -> Tensor:
    """The rotation alone. `x` may be some columns of a wider tensor."""
    out, (num_rows, width) = x.new_empty(x.shape), x.shape
    launch(
        _rotate,
        (num_rows, cdiv(width, _CHANNELS_PER_PROGRAM)),
        x,
        rotary.cos_sin,
        rows,
        out,
        WIDTH=width,
        STRIDE=x.stride(0),
        HEAD_DIM=rotary.spec.head_dim,
        HALF=rotary.spec.dim // 2,
        BLOCK=_CHANNELS_PER_PROGRAM,
    )
    return out


@triton.jit(do_not_specialize=["positions"])
def _rotate(
    x,
    cos_sin,
    positions,
    out,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channels, mask = columns % HEAD_DIM, columns < WIDTH
    is_first, rotates = channels < HALF, mask & (channels < 2 * HALF)
    wait_for_inputs(CHAINED)
    angles = cos_sin + tl.load(positions + row).to(tl.int64) * (2 * HALF) + channels % HALF
    cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + HALF, rotates, 0.0)
    source = x + row * STRIDE + columns
    partner = tl.load(source + tl.where(is_first, HALF, -HALF), rotates, 0.0).to(tl.float32)
    y = tl.load(source, mask).to(tl.float32) * cos + tl.where(is_first, -partner, partner) * sin
    tl.store(out + row * WIDTH + columns, y, mask)


@triton.jit(do_not_specialize=["positions", "slots", "num_tokens"])
def _rotate_and_store(
    qkv,
    cos_sin,
    positions,
    slots,
    query,
    cache,
    num_tokens,
    query_gain,
    query_shift,
    eps,
    key_gain,
    key_shift,
    value_gain,
    CENTRED: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_GAP: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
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
    partial_size = num_tokens * (ALL_HEADS * HEAD_DIM)

    slot = tl.load(slots + token).to(tl.int64)
    is_value = heads >= NUM_HEADS + NUM_KV_HEADS
    kv_head = heads - tl.where(is_value, NUM_HEADS + NUM_KV_HEADS, NUM_HEADS)
    page = cache + ((slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * 2 + is_value) * PAGE
    if BLOCK_GAP:
        page += slot // BLOCK_SIZE * BLOCK_GAP
    target = (
        heads < NUM_HEADS,
        query + (token * NUM_HEADS + heads) * HEAD_DIM,
        page + slot % BLOCK_SIZE * HEAD_DIM,
    )
    if HALF:
        pairs = tl.arange(0, BLOCK_HALF)[None, :]
        angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
        cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    wait_for_inputs(CHAINED)

    if BLOCK_QUERIES is not None:  # the norms span heads that other programs store
        QUERIES: tl.constexpr = NUM_HEADS * HEAD_DIM
        KEYS: tl.constexpr = NUM_KV_HEADS * HEAD_DIM
        row, is_query = qkv + token * ALL_HEADS * HEAD_DIM, heads < NUM_HEADS
        query_mean, query_scale = _moments(
            row, _any(is_query), partial_size, eps, QUERIES, BLOCK_QUERIES, NUM_PARTIALS, CENTRED
        )
        has_keys = _any(~is_query & ~is_value)
        key_mean, key_scale = _moments(
            row + QUERIES, has_keys, partial_size, eps, KEYS, BLOCK_KEYS, NUM_PARTIALS, CENTRED
        )
        mean = tl.where(is_query, query_mean, key_mean)
        scale = tl.where(is_query, query_scale, key_scale)
        starts = heads % NUM_HEADS * HEAD_DIM, tl.abs(kv_head) % NUM_KV_HEADS * HEAD_DIM
        norm = is_query, is_value, mean, scale, starts
    elif query_gain is not None:
        mean, scale = _moments(
            source, heads < ALL_HEADS, partial_size, eps, HEAD_DIM, BLOCK_DIM, NUM_PARTIALS, CENTRED
        )
        norm = heads < NUM_HEADS, is_value, mean, scale, (0, 0)
    SCALED: tl.constexpr = PAGE > BLOCK_SIZE * HEAD_DIM
    peak = tl.full((BLOCK_HEADS, 1), 1e-20, tl.float32)
    if HALF:
        is_pair = (heads < ALL_HEADS) & (pairs < HALF)
        a = sum_partials(source + pairs, is_pair, partial_size, NUM_PARTIALS)
        b = sum_partials(source + HALF + pairs, is_pair, partial_size, NUM_PARTIALS)
        if query_gain is not None:
            a = _normalise(
                a, pairs, HALF, norm, query_gain, query_shift, key_gain, key_shift, value_gain
            )
            later = HALF + pairs
            b = _normalise(
                b, later, 2 * HALF, norm, query_gain, query_shift, key_gain, key_shift, value_gain
            )
        a, b = tl.where(is_value, a, a * cos - b * sin), tl.where(is_value, b, b * cos + a * sin)
        peak = _peak(b, is_pair, _peak(a, is_pair, peak))
    if 2 * HALF < HEAD_DIM:
        rest = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        is_rest = (heads < ALL_HEADS) & (rest < HEAD_DIM)
        x = sum_partials(source + rest, is_rest, partial_size, NUM_PARTIALS)
        if query_gain is not None:
            x = _normalise(
                x, rest, HEAD_DIM, norm, query_gain, query_shift, key_gain, key_shift, value_gain
            )
        peak = _peak(x, is_rest, peak)

    gain = LARGEST / peak if SCALED else None
    if SCALED:
        is_stored = (heads >= NUM_HEADS) & (heads < ALL_HEADS)
        tl.store(cache_scales(page, slot % BLOCK_SIZE, BLOCK_SIZE * HEAD_DIM), peak, is_stored)
    if HALF:
        _store(target, pairs, a, gain, is_pair)
        _store(target, HALF + pairs, b, gain, is_pair)
    if 2 * HALF < HEAD_DIM:
        _store(target, rest, x, gain, is_rest)


@triton.jit
def _peak(x, mask, least):
    return tl.maximum(tl.max(tl.where(mask, tl.abs(x), 0.0), 1, keep_dims=True), least)


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32), 0, keep_dims=True) > 0


@triton.jit
def _moments(
    source,
    is_head,
    partial_size,
    eps,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    CENTRED: tl.constexpr,
):
    """What to take off each head, and what then to multiply it by."""
    channels = tl.arange(0, BLOCK)[None, :]
    x, mean = (
        sum_partials(source + channels, is_head & (channels < SIZE), partial_size, NUM_PARTIALS),
        0.0,
    )
    if CENTRED:
        mean = tl.sum(x, 1, keep_dims=True) / SIZE
        x = tl.where(channels < SIZE, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)


@triton.jit
def _normalise(x, channels, end, norm, query_gain, query_shift, key_gain, key_shift, value_gain):
    is_query, is_value, mean, scale, starts = norm
    y = (x - mean) * scale * _either(is_query, query_gain, key_gain, starts, channels, end)
    if query_shift is not None:
        y += _either(is_query, query_shift, key_shift, starts, channels, end)
    if value_gain is not None:
        x = (x - mean) * scale * tl.load(value_gain + channels, channels < end, 0.0).to(tl.float32)
    return tl.where(is_value, x, y)


@triton.jit
def _either(is_query, for_queries, for_keys, starts, channels, end):
    """`starts` are where each head's channels begin, in the one and in the other."""
    first = tl.load(for_queries + starts[0] + channels, channels < end, 0.0).to(tl.float32)
    second = tl.load(for_keys + starts[1] + channels, channels < end, 0.0).to(tl.float32)
    return tl.where(is_query, first, second)


@triton.jit
def _store(target, channels, x, gain, mask):
    is_query, query, cache = target
    tl.store(query + channels, x, mask & is_query)
    tl.store(cache + channels, x if gain is None else x * gain, mask & ~is_query)
