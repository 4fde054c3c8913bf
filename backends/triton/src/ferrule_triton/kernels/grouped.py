"""One matmul for all experts, each with its own tokens. An expert that has none is not read.

The grid has room for any routing. Each program finds its tile from the counts, or that it has none.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import ExpertMLPSpec

from ..chip import Launcher, cdiv, power_of_two
from ..packing import PackedWeight
from .activation import finish_expert
from .blocks import register_budget, sum_spans
from .chain import prefetch, start_next, wait_for_inputs
from .fp8 import ScaledTensor
from .gemv import multiply_experts
from .matmul import MatmulTile
from .routing import Routes, find_tile


def multiply_grouped(
    launch: Launcher,
    tile: MatmulTile,
    x: Tensor,
    weights: ScaledTensor | PackedWeight,
    bias: Tensor | None,
    routes: Routes,
    spec: ExpertMLPSpec,
    upcoming: tuple[Tensor, int] | None = None,
) -> Tensor:
    """[num_active, num_tokens, width]: a row for each pair, and anything for padding.

    If `x` is [num_tokens, hidden_size] it is the first matmul, with the activation. If `x` is that
    one's result it is the second, whose rows then only need to be summed.
    """
    activation = spec.activation if x.ndim == 2 else None
    is_gated = activation is not None and spec.gated
    (num_experts, num_tokens), num_pairs = routes.pairs.shape, routes.shares.numel()
    tensors: tuple[Tensor | None, ...]
    if isinstance(weights, PackedWeight):
        tensors, num_columns = weights.tensors, weights.num_rows // num_experts
        format, height, is_ragged = weights.format, weights.low.shape[1], weights.is_ragged
    else:
        tensors, num_columns = (
            (weights.values, None, weights.scales),
            len(weights.values) // num_experts,
        )
        format, height, is_ragged = None, 0, x.shape[-1] % tile.depth != 0
    out = x.new_empty(*routes.shares.shape, num_columns // 2 if is_gated else num_columns)
    constants: dict[str, Any] = {
        "NUM_COLUMNS": num_columns,
        "DEPTH": x.shape[-1],
        "ACTIVATION": activation,
        "GATED": is_gated,
        "SPEC": spec,
        "BLOCK_N": tile.columns,
        "num_warps": tile.num_warps,
    }
    if tile.rows == 1:
        grid = (num_pairs * cdiv(num_columns, tile.columns),)
        common = bias, routes.picks, routes.shares, out
        if tile.in_gluon:
            from .one_row import multiply_picked  # Gluon's interface differs in other releases

            constants |= {
                "FORMAT": format,
                "STAGES": tile.num_stages,
                "maxnreg": tile.max_registers,
            }
            launch(multiply_picked, grid, x, *tensors, *common, height, **constants)
        else:
            launch(multiply_experts, grid, x, tensors[0], *common, **constants, BLOCK_K=tile.depth)
        return out
    kernel, options = _multiply_grouped, register_budget(launch) if format else {}
    if tile.in_gluon:
        from .many_rows import multiply_groups

        kernel, options = multiply_groups, {"STAGES": tile.num_stages}
    else:
        options["BLOCK_K"] = tile.depth
    num_used = min(num_experts, num_pairs)
    row_tiles = num_used + (num_pairs - num_used) // tile.rows * (num_tokens > tile.rows)
    next_weight, num_bytes = upcoming or (x, 0)
    launch(
        kernel,
        (row_tiles * cdiv(num_columns, tile.columns),),
        x,
        *tensors,
        bias,
        routes.counts,
        routes.pairs,
        routes.shares,
        out,
        next_weight,
        min(num_bytes, next_weight.nbytes),
        num_tokens,
        height,
        **constants,
        FORMAT=format,
        NUM_EXPERTS=num_experts,
        RAGGED=is_ragged,
        BLOCK_E=power_of_two(num_experts),
        BLOCK_M=tile.rows,
        num_stages=tile.num_stages,
        **options,
    )
    return out


@triton.jit(do_not_specialize=["upcoming_bytes", "num_tokens"])
def _multiply_grouped(
    x,
    values,
    high,
    scales,
    bias,
    counts,
    pairs,
    shares,
    out,
    upcoming,
    upcoming_bytes,
    num_tokens,
    height,
    NUM_EXPERTS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPEC: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    IS_FIRST: tl.constexpr = ACTIVATION is not None
    SHRINK: tl.constexpr = 2 if GATED else 1
    COLUMN_TILES: tl.constexpr = (NUM_COLUMNS + BLOCK_N - 1) // BLOCK_N
    wait_for_inputs(CHAINED)
    start_next(CHAINED)

    expert, count, row_tile, column_tile = find_tile(
        counts, tl.arange(0, BLOCK_E), NUM_EXPERTS, BLOCK_M, COLUMN_TILES
    )
    if expert < NUM_EXPERTS:
        places = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        is_row = places < count
        rows = tl.load(pairs + expert * num_tokens + places, is_row, 0)
        x_rows = x + (rows % num_tokens if IS_FIRST else rows).to(tl.int64) * DEPTH
        columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        if FORMAT is None:
            columns = expert * NUM_COLUMNS + columns % NUM_COLUMNS
            result = _sum_steps(x_rows, is_row, values, columns, DEPTH, RAGGED, BLOCK_K)
            if scales is not None:
                result *= tl.load(scales + columns)[None, :]
        else:
            packed, columns = (values, high, scales, height), expert * NUM_COLUMNS + columns
            result = sum_spans(
                x_rows, is_row, packed, columns, DEPTH, 0, 1, RAGGED, FORMAT, CHAINED
            )

        share, shifts = tl.load(shares + rows, is_row, 0.0), None
        if bias is not None:
            shifts = tl.load(bias + columns, columns < (expert + 1) * NUM_COLUMNS, 0.0)[None, :]
        result = finish_expert(result, share, shifts, ACTIVATION, GATED, SPEC)
        outputs = column_tile * (BLOCK_N // SHRINK) + tl.arange(0, BLOCK_N // SHRINK)[None, :]
        at = rows.to(tl.int64) * (NUM_COLUMNS // SHRINK) + outputs
        tl.store(out + at, result, is_row & (outputs < NUM_COLUMNS // SHRINK))
    if not IS_FIRST:
        prefetch(upcoming, upcoming_bytes, CHAINED)


@triton.jit
def _sum_steps(
    x_rows,
    is_row,
    weight,
    columns,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """[len(x_rows), len(columns)]. FP8 weights are dequantised, and the input is not rounded."""
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    BLOCK_N: tl.constexpr = columns.shape[0]
    SWAPPED: tl.constexpr = BLOCK_M < 64 or weight.dtype != x_rows.dtype
    weight_rows = weight + columns[:, None].to(tl.int64) * DEPTH
    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAPPED else (BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, DEPTH, BLOCK_K):
        ks = first + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(x_rows + ks, is_row & (ks < DEPTH) if RAGGED else is_row, 0.0)
        w = tl.load(weight_rows + ks, ks < DEPTH, 0.0) if RAGGED else tl.load(weight_rows + ks)
        if w.dtype != a.dtype:  # the direct way to bfloat16 has a slow instruction
            w = w.to(tl.float32).to(a.dtype)
        if SWAPPED:
            total = tl.dot(w, a.T, total, input_precision="ieee")
        else:
            total = tl.dot(a, w.T, total, input_precision="ieee")
    return total.T if SWAPPED else total
