"""Paged attention over a list of tasks, and the merge of contexts that were cut into parts.

`plan.py` says what tasks and lanes are. A program takes one KV head of one task, and `BLOCK_M` of
its (lane, query head) pairs, so all the heads that share a key read it once.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import AttentionSpec

from ..chip import Launcher, cdiv, power_of_two
from .activation import tanh
from .chain import start_next, wait_for_inputs
from .fp8 import LARGEST, cache_scales

_LOW = tl.constexpr(-1e30)  # where a running maximum starts; -inf would make NaN of an empty row
_LOG2_E = tl.constexpr(math.log2(math.e))
_HEADS_PER_MERGE = 4
_RUN = tl.constexpr(32)


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    peel: bool = False
    """The keys that all rows see get a loop of their own, with no mask."""
    in_runs: bool = False
    """Scores are summed over runs of channels, for chips whose registers hold no whole query."""


class Outputs(NamedTuple):
    final: Tensor
    """[num_tokens, num_heads * head_dim]"""
    parts: Tensor
    """[num_parts, num_heads, head_dim] float32: attention over one part of a context."""
    log_masses: Tensor
    """[num_parts, num_heads] float32: log2 of each part's softmax denominator."""


def attend(
    launch: Launcher,
    tile: AttentionTile,
    tasks: Tensor,
    max_lanes: int,
    query: Tensor,
    cache: Tensor,
    outputs: Outputs,
    spec: AttentionSpec,
    plan: Mapping[str, Tensor],
    group: int,
    sinks: Tensor | None = None,
) -> None:
    _, num_kv_heads, _, block_size, key_dim = cache.shape
    head_dim = spec.cache.latent_dim or key_dim
    row_tiles = cdiv(max_lanes * spec.num_heads // num_kv_heads, tile.rows)
    cap = spec.cache.soft_cap
    launch(
        _attend,
        (len(tasks) * row_tiles * num_kv_heads,),
        query,
        cache,
        *outputs,
        tasks,
        plan["lanes"],
        plan["tables"],
        group,
        row_tiles,
        (cap or spec.scale) * math.log2(math.e),
        spec.scale / cap if cap else None,
        cdiv(head_dim, _RUN.value) if tile.in_runs else None,
        sinks,
        plan.get("horizons"),
        WINDOW=spec.cache.window,
        CHUNKED=spec.cache.is_chunked,
        NUM_GROUPS=len(plan["slots"]),
        NUM_HEADS=spec.num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=block_size,
        KEY_DIM=key_dim,
        PAGE=cache.stride(2),
        BLOCK_STRIDE=cache.stride(0),
        BLOCK_M=tile.rows,
        BLOCK_N=tile.keys,
        BLOCK_D=max(power_of_two(head_dim), 16),
        BLOCK_R=max(power_of_two(key_dim - head_dim), 16) if spec.cache.latent_dim else 0,
        PEEL=tile.peel and spec.cache.window is None,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


def merge(launch: Launcher, outputs: Outputs, lanes: Tensor, num_lanes: int) -> None:
    _, num_heads, head_dim = outputs.parts.shape
    heads = _HEADS_PER_MERGE if head_dim <= 256 else 1
    launch(
        _merge,
        (num_lanes, cdiv(num_heads, heads)),
        *outputs,
        lanes,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_P=8,
        BLOCK_H=heads,
        BLOCK_D=power_of_two(head_dim),
    )


@triton.jit(do_not_specialize=["tasks", "lanes", "tables", "group", "row_tiles", "horizons"])
def _attend(
    query,
    cache,
    out,
    parts,
    log_masses,
    tasks,
    lanes,
    tables,
    group,
    row_tiles,
    scale,
    cap_scale,
    num_runs,
    sinks,
    horizons,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PEEL: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """With `BLOCK_R`, a key is a latent, which is its value too, and then a rotary part."""
    SHARERS: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    SCALED: tl.constexpr = PAGE > BLOCK_SIZE * KEY_DIM
    start_next(CHAINED)
    kv_head, index = tl.program_id(0) % NUM_KV_HEADS, tl.program_id(0) // NUM_KV_HEADS
    task, first_row = tasks + index // row_tiles * 6, index % row_tiles * BLOCK_M
    first_lane, num_rows = tl.load(task), tl.load(task + 1) * SHARERS
    table = tables + tl.load(task + 2) * NUM_GROUPS + group
    start, stop, part = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    if first_row >= num_rows:
        if tl.program_id(0) == 0:
            wait_for_inputs(CHAINED)
        return

    rows = first_row + tl.arange(0, BLOCK_M)
    is_row = rows < num_rows
    rows = tl.minimum(rows, num_rows - 1)
    lane, heads = lanes + (first_lane + rows // SHARERS) * 3, kv_head * SHARERS + rows % SHARERS
    place = tl.load(lane).to(tl.int64) * NUM_HEADS + heads
    at = place * HEAD_DIM
    query_at = place * KEY_DIM if BLOCK_R else at
    positions = tl.load(lane + 1)
    newest = positions if horizons is None else tl.load(horizons + tl.load(lane))
    stop = tl.minimum(stop, tl.max(newest) + 1)
    oldest = start
    if WINDOW is not None:  # whole tiles are skipped, so their edges do not move with the queries
        if CHUNKED:
            oldest = tl.maximum(start, tl.min(positions) // WINDOW * WINDOW)
        else:
            oldest = tl.maximum(start, tl.min(positions) - WINDOW + 1)
        start += (oldest - start) // BLOCK_N * BLOCK_N
    channels = tl.arange(0, BLOCK_D)[None, :]
    is_channel = channels < HEAD_DIM if HEAD_DIM < BLOCK_D else tl.full((1, BLOCK_D), 1, tl.int1)
    keys = cache + kv_head * 2 * PAGE + channels
    wait_for_inputs(CHAINED)

    q = tl.load(query + query_at[:, None] + channels, is_channel, other=0.0)
    if BLOCK_R:
        rest = HEAD_DIM + tl.arange(0, BLOCK_R)[None, :]
        rotary_q = tl.load(query + query_at[:, None] + rest, rest < KEY_DIM, other=0.0)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, mass = tl.full((BLOCK_M,), _LOW, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:  # of a context's parts, the first has them
        peak = tl.where(part <= 0, tl.load(sinks + heads) * _LOG2_E, peak)
        mass = tl.where(part <= 0, 1.0, mass)
    for MASKED in tl.static_range(0 if PEEL else 1, 2):
        end = stop
        if not MASKED:  # a part may begin after a lane's position
            seen_by_all = tl.maximum(tl.minimum(stop, tl.min(positions) + 1) - start, 0)
            end = start + seen_by_all // BLOCK_N * BLOCK_N
        # Blocks are read a round ahead, or the pipeliner could not fetch their keys early.
        blocks = _blocks(table, start, stop, NUM_GROUPS, BLOCK_SIZE, BLOCK_N)
        for first in range(start, end, BLOCK_N):
            key_positions = first + tl.arange(0, BLOCK_N)
            is_key = tl.full((BLOCK_N,), 1, tl.int1)
            if MASKED:
                is_key = key_positions < stop
                if WINDOW is not None:
                    is_key &= key_positions >= oldest
            # A task starts at a block's edge.
            offsets = tl.arange(0, BLOCK_N) if BLOCK_N >= BLOCK_SIZE else key_positions
            pages = blocks.to(tl.int64) * BLOCK_STRIDE
            slots = pages + offsets % BLOCK_SIZE * KEY_DIM
            k = tl.load(keys + slots[:, None], is_key[:, None] & is_channel, other=0.0)
            if BLOCK_R:
                v, is_rest = k, is_key[:, None] & (rest < KEY_DIM)
                rotary_k = tl.load(cache + slots[:, None] + rest, is_rest, other=0.0)
            else:
                v = tl.load(keys + PAGE + slots[:, None], is_key[:, None] & is_channel, other=0.0)
            if SCALED:
                own = cache + kv_head * 2 * PAGE + pages
                scales = cache_scales(own, offsets % BLOCK_SIZE, BLOCK_SIZE * HEAD_DIM)
                key_scales = tl.load(scales, is_key, other=0.0) * (1 / LARGEST)
                value_scales = tl.load(scales + PAGE // 4, is_key, other=0.0)
            blocks = _blocks(table, first + BLOCK_N, stop, NUM_GROUPS, BLOCK_SIZE, BLOCK_N)

            if num_runs is None:
                scores = tl.dot(q, k.to(q.dtype).T, input_precision="ieee")
            else:
                key_rows = cache + kv_head * 2 * PAGE + slots
                scores = _sum_runs(query + query_at, key_rows, is_key, num_runs, HEAD_DIM)
            if BLOCK_R:
                scores = tl.dot(rotary_q, rotary_k.T, scores, input_precision="ieee")
            if SCALED:
                scores *= key_scales[None, :]
            if cap_scale is not None:
                scores = tanh(scores * cap_scale)
            if MASKED:
                is_seen = key_positions[None, :] <= tl.minimum(newest, stop - 1)[:, None]
                if CHUNKED:
                    is_seen &= key_positions[None, :] >= (positions // WINDOW * WINDOW)[:, None]
                elif WINDOW is not None:
                    is_seen &= key_positions[None, :] > positions[:, None] - WINDOW
                scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
            decay = tl.exp2(peak - new_peak)
            mass, peak = tl.fma(mass, decay, tl.sum(weights, 1)), new_peak
            total *= decay[:, None]
            if SCALED:  # `LARGEST` goes last, or these would be too small for float16
                weights *= value_scales[None, :]
            total = tl.dot(weights.to(q.dtype), v.to(q.dtype), total, input_precision="ieee")
        start = end

    total *= (1 / tl.where(mass == 0, 1.0, mass * LARGEST if SCALED else mass))[:, None]
    if part < 0:
        tl.store(out + at[:, None] + channels, total, is_row[:, None] & is_channel)
    else:
        slot = (tl.load(lane + 2) + part) * NUM_HEADS + heads
        tl.store(parts + slot[:, None] * HEAD_DIM + channels, total, is_row[:, None] & is_channel)
        tl.store(log_masses + slot, peak + tl.log2(mass), is_row)


@triton.jit
def _sum_runs(queries, keys, is_key, num_runs, HEAD_DIM: tl.constexpr):
    """Were `num_runs` a constant, LLVM would unroll the loop and hold the queries after all."""
    scores = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for run in range(num_runs):
        channels = run * _RUN + tl.arange(0, _RUN)[None, :]
        q = tl.load(queries[:, None] + channels, channels < HEAD_DIM, other=0.0)
        k = tl.load(keys[:, None] + channels, is_key[:, None] & (channels < HEAD_DIM), other=0.0)
        scores = tl.dot(q, k.to(q.dtype).T, scores, input_precision="ieee")
    return scores


@triton.jit
def _blocks(
    table, first, stop, NUM_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
):
    """The block of each key in a tile."""
    entries = first // BLOCK_SIZE + tl.arange(0, BLOCK_N) // BLOCK_SIZE
    return tl.load(table + tl.minimum(entries, (stop - 1) // BLOCK_SIZE) * NUM_GROUPS)


@triton.jit(do_not_specialize=["lanes"])
def _merge(
    out,
    parts,
    log_masses,
    lanes,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    lane = lanes + tl.program_id(0) * 3
    token, start, stop = tl.load(lane).to(tl.int64), tl.load(lane + 2), tl.load(lane + 5)
    if start >= stop:
        if tl.program_id(0) == 0:
            wait_for_inputs(CHAINED)
        return

    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    channels = tl.arange(0, BLOCK_D)[None, None, :]
    total = tl.zeros((BLOCK_H, 1, BLOCK_D), tl.float32)
    peak, mass = tl.full((BLOCK_H, 1, 1), _LOW, tl.float32), tl.zeros((BLOCK_H, 1, 1), tl.float32)
    wait_for_inputs(CHAINED)
    for first in range(start, stop, BLOCK_P):
        indices = first + tl.arange(0, BLOCK_P)[None, :, None]
        slots, is_part = indices * NUM_HEADS + heads, (indices < stop) & (heads < NUM_HEADS)
        log_mass = tl.load(log_masses + slots, is_part, other=float("-inf"))
        part = tl.load(parts + slots * HEAD_DIM + channels, is_part & (channels < HEAD_DIM), 0.0)
        new_peak = tl.maximum(peak, tl.max(log_mass, 1, keep_dims=True))
        weights, decay = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(part * weights, 1, keep_dims=True)
        mass, peak = mass * decay + tl.sum(weights, 1, keep_dims=True), new_peak
    at = (token * NUM_HEADS + heads) * HEAD_DIM + channels
    tl.store(out + at, total / mass, (heads < NUM_HEADS) & (channels < HEAD_DIM))
