"""The gated delta rule and Mamba 2's scan, which is the same without the delta.

A program keeps some columns of one head's state in registers, from a sequence's start to its stop.
A decode or a draft updates it token by token. A prompt goes by chunks, in which matmuls do the
work. What a chunk needs that does not depend on the state is prepared first, for all at once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Batch, GatedDelta, SSMScan

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs
from .runs import FEW_TOKENS, find_run, sequence_at
from .token_scan import (
    SHORTEST_PROMPT,
    load_gates,
    open_gates,
    scan_tokens,
    state_cells,
    to_unit_length,
)

_NUM_FACTORS = tl.constexpr(4)
_CELLS_OF_A_WARP = 2048


def scan(
    launch: Launcher,
    op: GatedDelta | SSMScan,
    deterministic: bool,
    batch: Batch,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    beta: Tensor | None = None,
) -> Tensor:
    """The inputs may be columns of wider tensors. Padding gets anything.

    Prompts too go token by token in float32, which no matrix unit takes, and if `deterministic`,
    so that no sum depends on a chunk's end. So do those in a step of few tokens.
    """
    spec, bucket, out = op.spec, batch.bucket, x.new_empty(len(x), op.spec.value_width)
    keys, values = spec.key_width, spec.value_width
    query_at, key_at, value_at = (values + keys, values, 0) if beta is None else (0, keys, 2 * keys)
    block_k = max(power_of_two(spec.key_dim), 16)
    of_keys: dict[str, Any] = {
        "NUM_HEADS": spec.num_heads,
        "GROUP_SIZE": spec.num_heads // spec.num_key_heads,
        "KEY_DIM": spec.key_dim,
        "QUERY_AT": query_at,
        "KEY_AT": key_at,
        "STRIDE": x.stride(0),
        "BLOCK_K": block_k,
    }
    of_values = {"VALUE_DIM": spec.value_dim, "VALUE_AT": value_at}
    of_gates = {"DT_STRIDE": dt.stride(0), "BETA_STRIDE": 0 if beta is None else beta.stride(0)}
    gates, table = (dt, beta, op.rates, op.dt_bias), batch.state_table
    ends = op.skip if beta is None else None, states, states.stride(0), table, out
    by_token = deterministic or x.itemsize > 2
    takes_all = by_token or len(x) <= FEW_TOKENS  # two idle launches would cost drafts more
    # Over a whole prompt, several warps would mostly wait for each other's sums.
    columns, num_warps = (min(max(_CELLS_OF_A_WARP // block_k, 4), 32), 1) if by_token else (32, 4)
    launch(
        scan_tokens,
        (cdiv(spec.value_dim, columns), spec.num_heads, bucket.num_seqs),
        *(x, *gates, *ends, int(takes_all)),
        **of_keys | of_values | of_gates,
        BLOCK_V=columns,
        LAYERS=1,
        num_warps=num_warps,
        num_stages=1,
    )
    if bucket.max_query_len < SHORTEST_PROMPT.value or takes_all:
        return out

    is_roomy = block_k <= 128 and launch.chip.is_hopper
    chunk, columns = (64, 64) if is_roomy else (16, 16)
    scores = x.new_empty(spec.num_heads, len(x), chunk)
    factors = x.new_empty((spec.num_heads, len(x), _NUM_FACTORS.value), dtype=torch.float32)
    prepared = scores, None if beta is None else torch.empty_like(scores), factors, len(x)
    num_prompts = min(bucket.num_seqs, len(x) // SHORTEST_PROMPT.value)
    launch(
        _prepare_chunks,
        (num_prompts + len(x) // chunk, spec.num_heads),
        *(x, *gates, table, bucket.num_seqs, *prepared),
        **of_keys | of_gates,
        CHUNK=chunk,
        LEVELS=chunk.bit_length() - 1,
        num_stages=1,
    )
    launch(
        _scan_chunks,
        (bucket.num_seqs, spec.num_heads, cdiv(spec.value_dim, columns)),
        *(x, *prepared, *ends),
        **of_keys | of_values,
        BLOCK_V=columns,
        CHUNK=chunk,
        STAGES=2 if is_roomy else 1,
    )
    return out


@triton.jit(do_not_specialize=["table", "num_seqs", "num_tokens"])
def _prepare_chunks(
    x,
    dts,
    betas,
    rates,
    dt_bias,
    table,
    num_seqs,
    scores,
    solutions,
    factors,
    num_tokens,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    QUERY_AT: tl.constexpr,
    KEY_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Each token adds its key times a *change* to the state. For one head of one chunk, this gives:

    - `scores`: how much of each token's change is in each token's answer.
    - `solutions`: under the delta rule a change depends on those before it, which makes a
      triangular system. Its inverse turns what the chunk's first state misses into the changes.
    - `factors`, for each token: of its key (with no delta, of its value) and of its query against
      the first state, of its change in the last state, and the decay so far.
    """
    start_next(CHAINED)
    seq, offset = find_run(table, num_seqs, CHUNK, SHORTEST_PROMPT)
    wait_for_inputs(CHAINED)
    if seq == num_seqs:
        return

    start, stop, _, _ = sequence_at(table, seq)
    head, places, channels = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    is_token = start + offset + places < stop
    tokens = tl.minimum(start + offset + places, stop - 1).to(tl.int64)
    heads = x + tokens[:, None] * STRIDE + head // GROUP_SIZE * KEY_DIM + channels
    query = tl.load(heads + QUERY_AT, channels < KEY_DIM, 0.0)
    key = tl.load(heads + KEY_AT, channels < KEY_DIM, 0.0)
    gates = load_gates(dts, betas, tokens, DT_STRIDE, BETA_STRIDE)
    rate, shift = tl.load(rates + head), tl.load(dt_bias + head)
    log_decay, gain = open_gates(gates, rate, shift, betas is not None)
    log_decay = tl.where(is_token, log_decay, 0.0)
    so_far = tl.cumsum(log_decay, 0)
    from_start, to_end = tl.exp(so_far), tl.exp(tl.minimum(tl.sum(log_decay, 0) - so_far, 0.0))
    later, earlier = places[:, None], places[None, :]
    between = tl.exp(tl.where(later >= earlier, so_far[:, None] - so_far[None, :], -float("inf")))

    rows = head * num_tokens.to(tl.int64) + tokens
    at, of_key, of_query = rows[:, None] * CHUNK + earlier, gain, from_start
    query_scale = tl.full((CHUNK,), 1, tl.float32)
    if betas is not None:
        query_scale = to_unit_length(query.to(tl.float32), 1) * KEY_DIM**-0.5
        key_scale = to_unit_length(key.to(tl.float32), 1)
        between *= key_scale[None, :]
        of_key, of_query = from_start * key_scale, from_start * query_scale
        if not key.dtype.is_fp16():
            to_end *= key_scale
    tl.store(scores + at, query_scale[:, None] * between * _dot(query, key.T), is_token[:, None])
    factors += rows * _NUM_FACTORS
    tl.store(factors, of_key, is_token)
    tl.store(factors + 1, of_query, is_token)
    tl.store(factors + 2, to_end, is_token)
    tl.store(factors + 3, from_start, is_token)
    if betas is not None:
        overlaps = (gain * key_scale)[:, None] * between * _dot(key, key.T)
        inverse = _inverse(tl.where(later > earlier, overlaps, 0.0), LEVELS)
        tl.store(solutions + at, inverse * gain[None, :], is_token[:, None])


@triton.jit(do_not_specialize=["table", "num_tokens"])
def _scan_chunks(
    x,
    scores,
    solutions,
    factors,
    num_tokens,
    skip,
    states,
    slot_stride,
    table,
    out,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_AT: tl.constexpr,
    KEY_AT: tl.constexpr,
    VALUE_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """All is transposed, so that each result is the next matmul's left side, from registers."""
    start_next(CHAINED)
    start, stop, read, write = sequence_at(table, tl.program_id(0))
    wait_for_inputs(CHAINED)
    if stop - start < SHORTEST_PROMPT:
        return

    head, places, channels = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    is_channel, is_column = channels < KEY_DIM, columns < VALUE_DIM
    cells = state_cells(states, slot_stride, read, channels, columns, KEY_DIM, VALUE_DIM)
    state = tl.load(cells, is_channel & is_column & (read >= 0), 0.0)
    key_at, value_at = head // GROUP_SIZE * KEY_DIM + channels, head * VALUE_DIM + columns
    WIDTH: tl.constexpr = NUM_HEADS * VALUE_DIM
    key_at += places[:, None] * STRIDE
    square = places[:, None] * CHUNK + places[None, :]

    for first in tl.range(start.to(tl.int64), stop, CHUNK, num_stages=STAGES):
        count = tl.minimum(stop - first, CHUNK).to(tl.int32)
        is_row, is_token = places[:, None] < count, places[None, :] < count
        inputs, row = x + first * STRIDE, head * num_tokens.to(tl.int64) + first
        query = tl.load(inputs + QUERY_AT + key_at, is_row & is_channel, 0.0)
        key = tl.load(inputs + KEY_AT + key_at, is_row & is_channel, 0.0)
        is_value = is_token & is_column
        value = tl.load(inputs + VALUE_AT + (places[None, :] * STRIDE + value_at), is_value, 0.0)
        own = factors + row * _NUM_FACTORS
        of_key = tl.load(own + places[None, :] * _NUM_FACTORS, is_token, 0.0)

        rounded = state.to(key.dtype)
        if solutions is None:
            changes = of_key * value
        else:
            misses = value - of_key * _dot(rounded, key.T)
            changes = _dot(misses, tl.load(solutions + row * CHUNK + square, is_row, 0.0).T)
        y = _dot(rounded, query.T)
        y *= tl.load(own + 1 + places[None, :] * _NUM_FACTORS, is_token, 0.0)
        y = _dot(changes, tl.load(scores + row * CHUNK + square, is_row, 0.0).T, y)
        if skip is not None:
            y += tl.load(skip + head) * value
        tl.store(out + first * WIDTH + (places[None, :] * WIDTH + value_at), y, is_value)
        if solutions is not None and key.dtype.is_fp16():  # a key's scale could overflow a change
            key = (key * to_unit_length(key.to(tl.float32), 1)[:, None]).to(tl.float16)
        to_end = tl.load(own + 2 + places[None, :] * _NUM_FACTORS, is_token, 0.0)
        decay = tl.load(own + 3 + (count - 1) * _NUM_FACTORS)
        state = _dot(to_end * changes, key, decay * state)

    tl.debug_barrier()  # as in `scan_tokens`
    cells = state_cells(states, slot_stride, write, channels, columns, KEY_DIM, VALUE_DIM)
    tl.store(cells, state, is_channel & is_column)


@triton.jit
def _inverse(lower, LEVELS: tl.constexpr):
    """Of the identity plus a strictly lower triangle, from diagonal blocks that double in size.

    The entries of both lie within 1, so float16 serves whatever the model's dtype.
    """
    rows, columns = tl.arange(0, 2**LEVELS)[:, None], tl.arange(0, 2**LEVELS)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    lower = lower.to(tl.float16)
    for level in range(1, LEVELS):  # unrolled, it runs out of registers
        corners = tl.where((rows ^ columns) >> level == 1, -lower, 0.0).to(tl.float16)
        inverse = _dot(_dot(inverse, corners), inverse.to(tl.float16), inverse)
    return inverse


@triton.jit
def _dot(a, b, total=None):
    """The left side is rounded to the dtype of the right."""
    return tl.dot(a.to(b.dtype), b, total)
