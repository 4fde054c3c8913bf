"""Matmuls with weights in GGUF's block formats, and those weights dequantised."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import MLPSpec

from ..chip import Launcher, cdiv
from ..packing import PackedWeight
from .activation import activate_tile
from .chain import prefetch, start_next, wait_for_inputs
from .matmul import MatmulTile
from .unpack import SPAN, coding, load_span, unpack_group

_ROWS_TO_DEQUANTIZE = 32


def multiply_blocks(
    launch: Launcher,
    tile: MatmulTile,
    x: Tensor,
    weights: PackedWeight,
    out: Tensor,
    bias: Tensor | None = None,
    activation: MLPSpec | None = None,
    upcoming: tuple[Tensor, int] | None = None,
) -> None:
    """As `multiply`, into `out`, which may be some columns of a wider result."""
    if tile.rows == 1:
        from .one_row import multiply_row  # Gluon's interface differs in other releases

        multiply_row(launch, tile, x, weights, out, bias, activation)
        return
    num_partials, num_rows, width = out.shape
    next_weight, num_bytes = upcoming or (weights.low.view(torch.uint8), 0)
    kernel, options = _multiply_blocks, register_budget(launch)
    if tile.in_gluon:
        from .many_rows import multiply_rows

        kernel, options = multiply_rows, {"STAGES": tile.num_stages}
    launch(
        kernel,
        (cdiv(num_rows, tile.rows) * cdiv(weights.num_rows, tile.columns) * num_partials,),
        x,
        *weights.tensors,
        bias,
        out,
        next_weight,
        min(num_bytes, next_weight.nbytes),
        num_rows,
        num_partials,
        weights.num_rows,
        weights.low.shape[1],
        width,
        out.stride(1),
        weights.width,
        RAGGED=weights.is_ragged,
        ACTIVATION=activation and activation.activation,
        GATED=activation is not None and activation.gated,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        FORMAT=weights.format,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        **options,
    )


def register_budget(launch: Launcher) -> dict[str, int]:
    """Given none, the assembler for Ampere spills to fit programs that shared memory does not."""
    return {} if launch.chip.is_hopper else {"maxnreg": 255}


def dequantize(
    launch: Launcher,
    weights: PackedWeight,
    dtype: torch.dtype,
    ids: Tensor | None = None,
    first_id: int = 0,
) -> Tensor:
    """The dense matrix, or its rows for `ids`. An id that it does not hold gives zeros."""
    num_spans, height, _ = weights.low.shape
    num_rows = weights.num_rows if ids is None else len(ids)
    out = weights.low.new_empty((num_rows, weights.width), dtype=dtype)
    launch(
        _dequantize,
        (cdiv(num_rows, _ROWS_TO_DEQUANTIZE), num_spans),
        *weights.tensors,
        ids,
        out,
        num_rows,
        first_id,
        weights.num_rows,
        height,
        weights.width,
        BLOCK=_ROWS_TO_DEQUANTIZE,
        FORMAT=weights.format,
    )
    return out


@triton.jit(do_not_specialize=["upcoming_bytes", "num_rows", "num_partials"])
def _multiply_blocks(
    x,
    low,
    high,
    scales,
    bias,
    out,
    upcoming,
    upcoming_bytes,
    num_rows,
    num_partials,
    num_columns,
    height,
    out_width,
    out_stride,
    depth,
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FORMAT: tl.constexpr,
    CHAINED: tl.constexpr,
):
    OUT_N: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    row_tiles, column_tiles = tl.cdiv(num_rows, BLOCK_M), tl.cdiv(num_columns, BLOCK_N)
    row_tile, index = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    column_tile, partial = index % column_tiles, index // column_tiles
    rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    wait_for_inputs(CHAINED)
    start_next(CHAINED)

    # Partial sums take the spans in turn, so all start in the bytes that were prefetched.
    result = sum_spans(
        x + rows.to(tl.int64) * depth,
        rows < num_rows,
        (low, high, scales, height),
        columns,
        depth,
        partial,
        num_partials,
        RAGGED,
        FORMAT,
        CHAINED,
    )
    if bias is not None:
        is_added = columns < tl.where(partial == 0, num_columns, 0)
        result += tl.load(bias + columns, is_added, 0.0).to(tl.float32)[None, :]
    result = activate_tile(result, ACTIVATION, GATED)
    outputs = column_tile * OUT_N + tl.arange(0, OUT_N)[None, :]
    at = (partial * num_rows + rows).to(tl.int64) * out_stride + outputs
    tl.store(out + at, result, (rows < num_rows) & (outputs < out_width))
    prefetch(upcoming, upcoming_bytes, CHAINED)


@triton.jit
def sum_spans(
    x_rows,
    is_row,
    weights,
    columns,
    depth,
    first,
    stride,
    RAGGED: tl.constexpr,
    FORMAT: tl.constexpr,
    PTX: tl.constexpr,
):
    """[len(x_rows), len(columns)]. The weights go on the left, which is read from registers."""
    GROUP: tl.constexpr = coding(FORMAT, "group")
    EXACT: tl.constexpr = x_rows.dtype.element_ty == tl.float32
    total = tl.zeros((columns.shape[0], x_rows.shape[0]), tl.float32)
    for span in range(first, tl.cdiv(depth, SPAN), stride):
        stored = load_span(weights, span, columns, FORMAT)
        for INDEX in tl.static_range(SPAN // GROUP):
            ks = span * SPAN + INDEX * GROUP + tl.arange(0, GROUP)[None, :]
            a = tl.load(x_rows + ks, is_row & (ks < depth) if RAGGED else is_row, 0.0)
            w = unpack_group(stored, INDEX, FORMAT, EXACT, PTX)
            total = tl.dot(w.to(a.dtype), a.T, total, input_precision="ieee")
    return total.T


@triton.jit(do_not_specialize=["ids", "num_rows", "first_id", "num_held"])
def _dequantize(
    low,
    high,
    scales,
    ids,
    out,
    num_rows,
    first_id,
    num_held,
    height,
    width,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    CHAINED: tl.constexpr,
):
    GROUP: tl.constexpr = coding(FORMAT, "group")
    start_next(CHAINED)
    wait_for_inputs(CHAINED)
    rows, span = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    sources = rows
    if ids is not None:
        sources = tl.load(ids + rows, rows < num_rows, 0) - first_id
        sources = tl.where((sources >= 0) & (sources < num_held), sources, num_held)  # all zeros
    stored, rows = load_span((low, high, scales, height), span, sources, FORMAT), rows[:, None]
    for INDEX in tl.static_range(SPAN // GROUP):
        w = unpack_group(stored, INDEX, FORMAT, True, CHAINED)
        ks = span * SPAN + INDEX * GROUP + tl.arange(0, GROUP)[None, :]
        tl.store(out + rows.to(tl.int64) * width + ks, w, (rows < num_rows) & (ks < width))
