"""`x @ weight.T`, with the bias and the activation, in an order of summation that is ours.

With few rows a matmul only streams its weights, and a narrow one has too few tiles to keep the
memory busy. So it may split its depth, and leave float32 partial sums to the next kernel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ferrule.backend import MLPSpec

from ..chip import Launcher, cdiv
from .activation import activate_tile
from .chain import prefetch, start_next, wait_for_inputs
from .fp8 import ScaledTensor
from .gemv import multiply_vector


class MatmulTile(NamedTuple):
    """Its kernel follows from `in_gluon`, and from whether it has one row or several."""

    rows: int
    columns: int
    depth: int
    num_stages: int
    num_partials: int = 1
    num_warps: int = 4
    programs_per_core: int = 1
    max_registers: int | None = None
    in_gluon: bool = False


def multiply(
    launch: Launcher,
    tile: MatmulTile,
    inputs: ScaledTensor,
    weights: ScaledTensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    activation: MLPSpec | None = None,
    upcoming: tuple[Tensor, int] | None = None,
) -> Tensor:
    """[num_partials, num_rows, width], whose sum is the result.

    `upcoming` is the next matmul's weights, and how many bytes of them to send for at the end, so
    that the memory has work while the small kernels in between run. One row needs none.
    """
    x, weight = inputs.values, weights.values
    (num_rows, depth), num_columns = x.shape, len(weight)
    is_gated = activation is not None and activation.gated
    out = x.new_empty(
        (tile.num_partials, num_rows, num_columns // 2 if is_gated else num_columns),
        dtype=dtype if tile.num_partials == 1 else torch.float32,
    )
    constants = {
        "ACTIVATION": activation and activation.activation,
        "GATED": is_gated,
        "BLOCK_N": tile.columns,
        "BLOCK_K": tile.depth,
        "num_warps": tile.num_warps,
    }
    if tile.rows == 1:
        grid = (cdiv(num_columns, tile.columns),)
        launch(multiply_vector, grid, x, weight, bias, out, num_columns, depth, **constants)
        return out
    num_tiles = cdiv(num_rows, tile.rows) * cdiv(num_columns, tile.columns) * tile.num_partials
    num_rounds = cdiv(num_tiles, launch.chip.num_cores * tile.programs_per_core)
    is_bulk = launch.chip.is_hopper and x.itemsize <= 2 and depth * x.itemsize % 16 == 0
    next_weight, num_bytes = upcoming or (weight, 0)
    launch(
        _multiply,
        (cdiv(num_tiles, num_rounds),),
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]) if is_bulk else x,
        TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]) if is_bulk else weight,
        inputs.scales,
        weights.scales,
        bias,
        out,
        next_weight,
        min(num_bytes, next_weight.nbytes),
        num_rows,
        num_tiles,
        cdiv(depth, tile.depth * tile.num_partials),
        num_columns,
        out.shape[2],
        depth,
        **constants,
        BLOCK_M=tile.rows,
        BULK=is_bulk,
        num_stages=tile.num_stages,
    )
    return out


@triton.jit(do_not_specialize=["upcoming_bytes", "num_rows", "num_tiles", "num_steps"])
def _multiply(
    x,
    weight,
    x_scales,
    weight_scales,
    bias,
    out,
    upcoming,
    upcoming_bytes,
    num_rows,
    num_tiles,
    num_steps,
    num_columns,
    out_width,
    depth,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BULK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    # Matrix units want 64 rows or more on the left, so with few the weights go there.
    SWAPPED: tl.constexpr = BLOCK_M <= 64 and BLOCK_M < BLOCK_N
    OUT_N: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    column_tiles = tl.cdiv(num_columns, BLOCK_N)
    tl.assume(num_steps > 0)
    wait_for_inputs(CHAINED)
    start_next(CHAINED)

    # The epilogue counts for itself, which lets the next tile's loads start before it ends.
    finished = tl.program_id(0) - tl.num_programs(0)
    for index in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=BULK):
        partial, row, column_tile = _place(index, num_rows, column_tiles, BLOCK_M)
        total = tl.zeros((BLOCK_N, BLOCK_M) if SWAPPED else (BLOCK_M, BLOCK_N), tl.float32)
        for step in range(num_steps):
            k = (partial * num_steps + step) * BLOCK_K
            w = _load(weight, column_tile * BLOCK_N, k, num_columns, depth, BLOCK_N, BLOCK_K, BULK)
            a = _load(x, row, k, num_rows, depth, BLOCK_M, BLOCK_K, BULK)
            if SWAPPED:
                total = tl.dot(w, a.T, total, input_precision="ieee")
            else:
                total = tl.dot(a, w.T, total, input_precision="ieee")

        finished += tl.num_programs(0)
        partial, row, column_tile = _place(finished, num_rows, column_tiles, BLOCK_M)
        result = total.T if SWAPPED else total
        rows = row + tl.arange(0, BLOCK_M)[:, None]
        columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        gains, shifts = 1.0, 0.0
        if x_scales is not None:
            result *= tl.load(x_scales + rows, rows < num_rows, 0.0)
            gains = tl.load(weight_scales + columns, columns < num_columns, 0.0)
        if bias is not None:
            # Interpreters mistype a scalar mask.
            partials = tl.full(columns.shape, partial, tl.int32)
            shifts = tl.load(bias + columns, (columns < num_columns) & (partials == 0), 0.0)
            shifts = shifts.to(tl.float32)
        if x_scales is not None or bias is not None:
            result = tl.fma(result, gains, shifts)
        result = activate_tile(result, ACTIVATION, GATED)
        outputs = column_tile * OUT_N + tl.arange(0, OUT_N)[None, :]
        at = (partial * num_rows + rows).to(tl.int64) * out_width + outputs
        tl.store(out + at, result, (rows < num_rows) & (outputs < out_width))
    prefetch(upcoming, upcoming_bytes, CHAINED)


@triton.jit
def _place(index, num_rows, column_tiles, BLOCK_M: tl.constexpr):
    """Tiles go through bands of rows, so that those which run together share both operands.

    The last overlaps the one before it, since a bulk copy is slow for each row that it makes up.
    """
    BAND: tl.constexpr = 16
    row_tiles = tl.cdiv(num_rows, BLOCK_M)
    partial, index = index // (row_tiles * column_tiles), index % (row_tiles * column_tiles)
    first_row, index = index // (BAND * column_tiles) * BAND, index % (BAND * column_tiles)
    height = tl.minimum(row_tiles - first_row, BAND)
    row = tl.minimum((first_row + index % height) * BLOCK_M, tl.maximum(num_rows - BLOCK_M, 0))
    return partial, row, index // height


@triton.jit
def _load(
    matrix, row, k, num_rows, depth, ROWS: tl.constexpr, DEPTH: tl.constexpr, BULK: tl.constexpr
):
    if BULK:
        tile = matrix.load([row, k])
    else:
        rows, ks = row + tl.arange(0, ROWS)[:, None], k + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(
            matrix + rows.to(tl.int64) * depth + ks, (rows < num_rows) & (ks < depth), 0.0
        )
    return tile


@triton.jit
def sum_partials(pointers, mask, partial_size, NUM_PARTIALS: tl.constexpr):
    """Read what `multiply` wrote, in float32."""
    if NUM_PARTIALS > 4:  # a long prompt has that many only from experts
        partial_size = partial_size.to(tl.int64)
    total = tl.load(pointers, mask, other=0.0).to(tl.float32)
    for partial in tl.static_range(1, NUM_PARTIALS):
        total += tl.load(pointers + partial * partial_size, mask, other=0.0)
    return total
