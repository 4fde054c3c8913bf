"""Attention within whole sequences that lie end to end, and pooling over each of them."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Batch, RaggedAttend

from ..chip import Launcher, cdiv, power_of_two
from .activation import tanh
from .attention import AttentionTile
from .chain import start_next, wait_for_inputs

POOL_MODES = ("first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean")

_LOW = tl.constexpr(-1e30)  # where a running maximum starts; -inf would make NaN of an empty row
_LOG2_E = tl.constexpr(math.log2(math.e))
_SEARCHED_AT_ONCE = tl.constexpr(512)
_POOL_ROWS, _POOL_COLUMNS = 32, 128


def attend_ragged(
    launch: Launcher,
    tile: AttentionTile,
    op: RaggedAttend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: Batch,
) -> Tensor:
    """`key` and `value` are [num_tokens, num_kv_heads, head_dim], alike. All three may be views."""
    spec, starts = op.spec, batch.plan["query_starts"]
    out = query.new_empty(len(query), spec.num_heads * spec.head_dim)
    num_seqs, are_short = len(starts) - 1, batch.bucket.max_query_len <= tile.rows
    num_tiles = num_seqs if are_short else num_seqs + len(query) // tile.rows
    launch(
        _attend_ragged,
        (num_tiles * spec.num_heads,),
        query,
        key,
        value,
        op.bias,
        out,
        starts,
        0 if are_short else num_seqs,
        float(spec.scale),
        float(spec.soft_cap) if spec.soft_cap else None,
        QUERY_STRIDE=query.stride(0),
        KV_STRIDE=key.stride(0),
        KV_HEAD_STRIDE=key.stride(1),
        NUM_HEADS=spec.num_heads,
        NUM_KV_HEADS=spec.num_kv_heads,
        HEAD_DIM=spec.head_dim,
        CAUSAL=spec.is_causal,
        WINDOW=spec.window,
        RADIUS=0 if op.bias is None else op.bias.shape[1] // 2,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.keys,
        BLOCK_D=max(power_of_two(spec.head_dim), 16),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


def pool(launch: Launcher, mode: str, x: Tensor, batch: Batch) -> Tensor:
    firsts, width = batch.logit_indices, x.shape[1]
    out = x.new_empty((len(firsts), width))
    launch(
        _pool,
        (len(firsts), cdiv(width, _POOL_COLUMNS)),
        x,
        out,
        batch.plan["query_starts"],
        firsts,
        MODE=mode,
        WIDTH=width,
        BLOCK_M=_POOL_ROWS,
        BLOCK_N=_POOL_COLUMNS,
    )
    return out


@triton.jit(do_not_specialize=["starts", "num_searched"])
def _attend_ragged(
    query,
    key,
    value,
    bias,
    out,
    starts,
    num_searched,
    scale,
    cap,
    QUERY_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    KV_HEAD_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes one head of a tile of queries. The first always has some, and so waits.

    Sequence `s` has the tiles from `s + starts[s] // BLOCK_M` on, which may be one too many. If
    `num_searched` is 0, it has just the tile `s`.
    """
    start_next(CHAINED)
    head, index = tl.program_id(0) % NUM_HEADS, tl.program_id(0) // NUM_HEADS
    seq = tl.where(num_searched > 0, -1, index)
    for first_seq in range(0, num_searched, _SEARCHED_AT_ONCE):
        seqs = first_seq + tl.arange(0, _SEARCHED_AT_ONCE)
        first_tiles = seqs + tl.load(starts + seqs, seqs < num_searched, 0) // BLOCK_M
        seq += tl.sum(((first_tiles <= index) & (seqs < num_searched)).to(tl.int32))
    first_token = tl.load(starts + seq)
    first_row = tl.where(num_searched > 0, index - seq - first_token // BLOCK_M, 0) * BLOCK_M
    length = tl.load(starts + seq + 1) - first_token
    if first_row >= length:
        return

    rows = first_row + tl.arange(0, BLOCK_M)
    is_row = rows < length
    positions = tl.minimum(rows, length - 1)
    start, stop = first_row * 0, length
    if CAUSAL:
        stop = tl.minimum(stop, first_row + BLOCK_M)
    if WINDOW is not None:
        start = tl.maximum(first_row - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
        stop = tl.minimum(stop, first_row + BLOCK_M + WINDOW - 1)
    channels = tl.arange(0, BLOCK_D)[None, :]
    is_channel = channels < HEAD_DIM if HEAD_DIM < BLOCK_D else tl.full((1, BLOCK_D), 1, tl.int1)
    tokens = (first_token + positions).to(tl.int64)[:, None]
    own = head * HEAD_DIM + channels
    shared = head // (NUM_HEADS // NUM_KV_HEADS) * KV_HEAD_STRIDE + channels
    wait_for_inputs(CHAINED)

    q = tl.load(query + tokens * QUERY_STRIDE + own, is_channel, other=0.0)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, mass = tl.full((BLOCK_M,), _LOW, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for first in range(start, stop, BLOCK_N):
        key_positions = first + tl.arange(0, BLOCK_N)
        is_key = key_positions < stop
        keys = (first_token + key_positions).to(tl.int64)[:, None]
        k = tl.load(key + keys * KV_STRIDE + shared, is_key[:, None] & is_channel, other=0.0)
        v = tl.load(value + keys * KV_STRIDE + shared, is_key[:, None] & is_channel, other=0.0)

        distance = key_positions[None, :] - positions[:, None]
        is_seen = is_key[None, :] & (distance <= (0 if CAUSAL else length))
        if WINDOW is not None:
            is_seen &= (distance > -WINDOW) & (distance < WINDOW)
        scores = tl.dot(q, k.T, input_precision="ieee") * scale
        if bias is not None:
            scores += tl.load(bias + head * (2 * RADIUS + 1) + RADIUS + distance, is_seen, 0.0)
        if cap is not None:
            scores = cap * tanh(scores / cap)
        scores = tl.where(is_seen, scores * _LOG2_E, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
        total = tl.dot(weights.to(q.dtype), v, total * decay[:, None], input_precision="ieee")

    at = tokens * (NUM_HEADS * HEAD_DIM) + own
    tl.store(out + at, total / mass[:, None], is_row[:, None] & is_channel)


@triton.jit(do_not_specialize=["starts", "firsts"])
def _pool(
    x,
    out,
    starts,
    firsts,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    seq, columns = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, first, stop = tl.load(starts + seq), tl.load(firsts + seq), tl.load(starts + seq + 1)
    if MODE == "first":
        stop = first + 1
    if MODE == "last":
        first = stop - 1
    NEUTRAL: tl.constexpr = float("-inf") if MODE == "max" else 0.0
    total = tl.full((BLOCK_M, BLOCK_N), NEUTRAL, tl.float32)
    wait_for_inputs(CHAINED)

    for token in range(first, stop, BLOCK_M):
        tokens = token + tl.arange(0, BLOCK_M)[:, None]
        is_read = (tokens < stop) & (columns[None, :] < WIDTH)
        rows = tl.load(x + tokens.to(tl.int64) * WIDTH + columns[None, :], is_read, NEUTRAL)
        if MODE == "max":
            total = tl.maximum(total, rows.to(tl.float32))
        elif MODE == "weighted_mean":
            total += rows.to(tl.float32) * (tokens - start + 1).to(tl.float32)
        else:
            total += rows.to(tl.float32)

    count = (stop - first).to(tl.float32)
    if MODE == "max":
        pooled = tl.max(total, 0)
    elif MODE == "mean_sqrt_len":
        pooled = tl.sum(total, 0) / tl.sqrt(count)
    elif MODE == "weighted_mean":
        pooled = tl.sum(total, 0) / (count * 0.5 * (first + stop - 2 * start + 1).to(tl.float32))
    else:
        pooled = tl.sum(total, 0) / count
    tl.store(out + seq * WIDTH + columns, pooled, columns < WIDTH)
