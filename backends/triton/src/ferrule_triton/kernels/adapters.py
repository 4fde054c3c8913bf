"""LoRA's two thin matmuls, for tokens in any order.

A tile of tokens meets each slot that one of them uses, with the others' rows masked to zero. So
nothing is sorted, a slot that nobody uses is not read, and a token's sum never changes its order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import MLPSpec

from ..chip import Launcher, cdiv
from .activation import activated
from .chain import start_next, wait_for_inputs


class AdapterTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_stages: int


def shrink(
    launch: Launcher,
    tile: AdapterTile,
    x: Tensor,
    slots: Tensor,
    down: Tensor,
    out: Tensor,
    *,
    is_beside: bool,
) -> None:
    """Each row that has a slot, times that slot's `down`, into `out`.

    It `is_beside` a matmul of ours on the same `x`, launched just before. That one has waited for
    `x` already, so the two run together, and `out` must have been allocated before it.
    """
    (num_rows, depth), width = x.shape, out.shape[1]
    launch(
        _shrink,
        (cdiv(num_rows, tile.rows), len(down), cdiv(width, tile.columns)),
        x,
        slots,
        down,
        out,
        num_rows,
        WIDTH=width,
        DEPTH=depth,
        BESIDE=is_beside,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_stages=tile.num_stages,
    )


def expand(
    launch: Launcher,
    tile: AdapterTile,
    low: Tensor,
    slots: Tensor,
    up: Tensor,
    widths: tuple[int, ...],
    y: Tensor,
    activation: MLPSpec | None = None,
) -> Tensor:
    """Adds each row of `low` times its slot's `up` to `y`, and activates. In place if ungated."""
    is_gated, out = activation is not None and activation.gated, y
    if is_gated:
        widths, out = widths[:1], y.new_empty(len(y), widths[0])
    launch(
        _expand,
        (cdiv(max(widths), tile.columns), cdiv(len(y), tile.rows), len(widths)),
        low,
        slots,
        up,
        y,
        out,
        len(y),
        WIDTHS=widths,
        WIDTH=y.shape[1],
        LOW_WIDTH=low.shape[1],
        RANK=up.shape[2],
        ACTIVATION=activation and activation.activation,
        GATED=is_gated,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_stages=tile.num_stages,
    )
    return out


@triton.jit(do_not_specialize=["slots", "num_rows"])
def _shrink(
    x,
    slots,
    down,
    out,
    num_rows,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BESIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    wait_for_inputs(CHAINED and not BESIDE)
    start_next(CHAINED)
    rows, slot = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.program_id(1)
    is_own = tl.load(slots + rows, rows < num_rows, -1, cache_modifier=".cg") == slot
    if tl.max(is_own.to(tl.int32)) > 0:
        columns = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)
        x_rows = x + rows.to(tl.int64) * DEPTH
        weights = down + (slot * WIDTH + columns[:, None] % WIDTH).to(tl.int64) * DEPTH
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, DEPTH, BLOCK_K):
            ks = first + tl.arange(0, BLOCK_K)[None, :]
            a = tl.load(x_rows + ks, is_own & (ks < DEPTH), 0.0, cache_modifier=".cg")
            w = tl.load(weights + ks, ks < DEPTH, 0.0)
            total = tl.dot(a, w.T, total, input_precision="ieee")
        tl.store(out + rows * WIDTH + columns[None, :], total, is_own & (columns[None, :] < WIDTH))
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        wait_for_inputs(CHAINED and BESIDE)


@triton.jit(do_not_specialize=["slots", "num_rows"])
def _expand(
    low,
    slots,
    up,
    y,
    out,
    num_rows,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    LOW_WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    ROUNDS: tl.constexpr = (RANK + BLOCK_K - 1) // BLOCK_K
    start_next(CHAINED)
    part, start, stop = tl.program_id(2), tl.program_id(0) * BLOCK_N, 0
    for INDEX in tl.static_range(len(WIDTHS)):
        start += tl.where(part > INDEX, WIDTHS[INDEX], 0)
        stop += tl.where(part >= INDEX, WIDTHS[INDEX], 0)
    if start >= stop:
        return
    rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = start + tl.arange(0, BLOCK_N)
    is_output = (rows < num_rows) & (columns[None, :] < stop)
    wait_for_inputs(CHAINED)

    own = tl.load(slots + rows, rows < num_rows, -1)
    last = tl.max(own)
    if ACTIVATION is None and last < 0:
        return
    at = rows.to(tl.int64) * WIDTH + columns[None, :]
    result = tl.load(y + at, is_output).to(tl.float32)
    if GATED:
        gated = tl.load(y + at + WIDTH // 2, is_output).to(tl.float32)
    first = tl.min(tl.where(own < 0, last + 1, own))
    for index in range(first * ROUNDS, (last + 1) * ROUNDS):
        slot, ks = index // ROUNDS, index % ROUNDS * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        lows, is_low = low + rows * LOW_WIDTH + part * RANK + ks, (own == slot) & (ks < RANK)
        ups = up + (slot * WIDTH + columns[:, None]).to(tl.int64) * RANK + ks
        is_up = (columns[:, None] < stop) & (ks < RANK)
        result = _add_matmul(result, lows, is_low, ups, is_up)
        if GATED:
            gated = _add_matmul(gated, lows + RANK, is_low, ups + WIDTH // 2 * RANK, is_up)
    result = activated(result, ACTIVATION)
    if GATED:
        result, at = result * gated, at - rows.to(tl.int64) * (WIDTH // 2)
    tl.store(out + at, result, is_output)


@triton.jit
def _add_matmul(total, lows, is_low, ups, is_up):
    a, w = tl.load(lows, is_low, 0.0), tl.load(ups, is_up, 0.0)
    return tl.dot(a, w.T, total, input_precision="ieee")
