"""One row times 16-bit weights, with no matrix unit.

A program holds a few whole rows of the weights in registers, and loads them before it waits for its
input. So the memory has work while the small kernels before it run, and a matrix that fits in the
chip's registers is there by the time that they end.
"""

# In a kernel, a tuple that grows can have no annotation.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from .activation import activate_tile, finish_expert
from .chain import start_next, wait_for_inputs


@triton.jit(do_not_specialize=["num_columns"])
def multiply_vector(
    x,
    weight,
    bias,
    out,
    num_columns,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
    HEAD_STRIDE: tl.constexpr = 0,
):
    """The kernel of `multiply` for one row, and of `multiply_heads` with a grid over the heads."""
    head = tl.program_id(1)
    columns = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), num_columns - 1)
    columns += head * num_columns
    result = _sum_rows(x + head * DEPTH, weight, columns, DEPTH, BLOCK_K, CHAINED)
    if bias is not None:
        result += tl.load(bias + columns[None, :]).to(tl.float32)
    result = activate_tile(result, ACTIVATION, GATED)
    width = num_columns // 2 if GATED else num_columns
    _store(out + head * HEAD_STRIDE, result, tl.program_id(0), width)


@triton.jit
def multiply_experts(
    x,
    weight,
    bias,
    picks,
    shares,
    out,
    NUM_COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPEC: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The kernel of `multiply_grouped` for one token."""
    IS_FIRST: tl.constexpr = ACTIVATION is not None
    COLUMN_TILES: tl.constexpr = (NUM_COLUMNS + BLOCK_N - 1) // BLOCK_N
    WIDTH: tl.constexpr = NUM_COLUMNS // 2 if GATED else NUM_COLUMNS
    rank, column_tile = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES
    wait_for_inputs(CHAINED and IS_FIRST)
    start_next(CHAINED and IS_FIRST)
    expert, share = load_pick(picks, shares, rank)
    columns = tl.minimum(column_tile * BLOCK_N + tl.arange(0, BLOCK_N), NUM_COLUMNS - 1)
    columns += expert * NUM_COLUMNS
    if not IS_FIRST:
        x += rank * DEPTH
    result = _sum_rows(x, weight, columns, DEPTH, BLOCK_K, CHAINED and not IS_FIRST)
    shifts = None if bias is None else tl.load(bias + columns[None, :])
    result = finish_expert(result, share, shifts, ACTIVATION, GATED, SPEC)
    _store(out + rank * WIDTH, result, column_tile, WIDTH)


@triton.jit
def load_pick(picks, shares, rank):
    """A lone token's expert and its share. If the token is padding, it takes expert 0.

    The experts' second matmul may read them before it waits, since the first has waited for them.
    """
    expert = tl.load(picks + rank, cache_modifier=".cg")
    return tl.maximum(expert, 0), tl.load(shares + rank, cache_modifier=".cg")


@triton.jit
def _sum_rows(
    x,
    weight,
    columns,
    DEPTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WAITS: tl.constexpr,
):
    """[1, len(columns)]"""
    start_next(WAITS)
    rows, ks = weight + columns[:, None].to(tl.int64) * DEPTH, tl.arange(0, BLOCK_K)[None, :]
    held = ()
    for FIRST in tl.static_range(0, DEPTH, BLOCK_K):
        held += (_load(rows + FIRST, ks, DEPTH - FIRST, "evict_first"),)
    wait_for_inputs(WAITS)
    total = tl.zeros((columns.shape[0], BLOCK_K), tl.float32)
    for FIRST in tl.static_range(0, DEPTH, BLOCK_K):
        a = _load(x + FIRST, ks, DEPTH - FIRST, "")
        total += held[FIRST // BLOCK_K].to(tl.float32) * a.to(tl.float32)
    return tl.sum(total, 1)[None, :]


@triton.jit
def _load(rows, ks, WIDTH: tl.constexpr, EVICTION: tl.constexpr):
    if ks.shape[1] > WIDTH:
        return tl.load(rows + ks, ks < WIDTH, 0.0, eviction_policy=EVICTION)
    else:
        return tl.load(rows + ks, eviction_policy=EVICTION)


@triton.jit
def _store(row, result, column_tile, width):
    outputs = column_tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(row + outputs, result, outputs < width)
