"""One row times weights in a block format, in Gluon, straight from memory to the matrix unit.

Scaling each weight costs more than reading it. But one row leaves the matrix unit idle, so a span
of the row is folded into a column for each group. A group's bare values meet all the columns, its
sum with its own is kept, and only that sum is scaled. A program's warps take the spans in turn.
"""

# In a kernel, a tuple that grows can have no annotation.
# mypy: disable-error-code="assignment, var-annotated"

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ferrule.backend import MLPSpec

from ..chip import Launcher, cdiv
from ..packing import PackedWeight
from .activation import activate_tile, finish_expert
from .chain import start_next, wait_for_inputs
from .gemv import load_pick
from .gluon_unpack import float_unit, nibbles, num_nibbles, small_floats, unit
from .matmul import MatmulTile
from .unpack import SPAN, coding, groups_per_word, half, has_table, small_float


def multiply_row(
    launch: Launcher,
    tile: MatmulTile,
    x: Tensor,
    weights: PackedWeight,
    out: Tensor,
    bias: Tensor | None = None,
    activation: MLPSpec | None = None,
) -> None:
    """As `multiply_blocks`, for one row of 16 bits and one partial sum."""
    launch(
        _multiply_row,
        (cdiv(weights.num_rows, tile.columns),),
        x,
        *weights.tensors,
        bias,
        out,
        weights.num_rows,
        weights.low.shape[1],
        weights.width,
        ACTIVATION=activation and activation.activation,
        GATED=activation is not None and activation.gated,
        BLOCK_N=tile.columns,
        STAGES=tile.num_stages,
        FORMAT=weights.format,
        num_warps=tile.num_warps,
        maxnreg=tile.max_registers,
    )


@gluon.jit(do_not_specialize=["num_columns"])
def _multiply_row(
    x,
    low,
    high,
    scales,
    bias,
    out,
    num_columns,
    height,
    depth,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    FORMAT: gl.constexpr,
    CHAINED: gl.constexpr,
):
    first_column, weights = gl.program_id(0) * BLOCK_N, (low, high, scales, height)
    result = _sum_row(x, weights, first_column, depth, BLOCK_N, STAGES, FORMAT, CHAINED)
    ROW: gl.constexpr = result.type.layout
    if bias is not None:
        columns = first_column + gl.arange(0, BLOCK_N, gl.SliceLayout(0, ROW))[None, :]
        result += gl.load(bias + columns, columns < num_columns, 0.0).to(gl.float32)
    result = gl.convert_layout(activate_tile(result, ACTIVATION, GATED), ROW)
    _store(out, result, gl.program_id(0), num_columns // 2 if GATED else num_columns)


@gluon.jit
def multiply_picked(
    x,
    low,
    high,
    scales,
    bias,
    picks,
    shares,
    out,
    height,
    NUM_COLUMNS: gl.constexpr,
    DEPTH,  # were it a constant, the loop would be unrolled and spill
    FORMAT: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    SPEC: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
):
    """The kernel of `multiply_grouped` for one token."""
    COLUMN_TILES: gl.constexpr = (NUM_COLUMNS + BLOCK_N - 1) // BLOCK_N
    WIDTH: gl.constexpr = NUM_COLUMNS // 2 if GATED else NUM_COLUMNS
    rank, column_tile = gl.program_id(0) // COLUMN_TILES, gl.program_id(0) % COLUMN_TILES
    IS_FIRST: gl.constexpr = ACTIVATION is not None
    wait_for_inputs(CHAINED and IS_FIRST)
    start_next(CHAINED and IS_FIRST)
    expert, share = load_pick(picks, shares, rank)
    first_column = expert * NUM_COLUMNS + column_tile * BLOCK_N
    if not IS_FIRST:
        x += rank * DEPTH
    weights = low, high, scales, height
    result = _sum_row(
        x, weights, first_column, DEPTH, BLOCK_N, STAGES, FORMAT, CHAINED and not IS_FIRST
    )
    ROW: gl.constexpr = result.type.layout
    shifts = None
    if bias is not None:
        columns = first_column + gl.arange(0, BLOCK_N, gl.SliceLayout(0, ROW))[None, :]
        shifts = gl.load(bias + columns, columns < (expert + 1) * NUM_COLUMNS, 0.0)
    result = finish_expert(result, share, shifts, ACTIVATION, GATED, SPEC)
    _store(out + rank * WIDTH, gl.convert_layout(result, ROW), column_tile, WIDTH)


@gluon.jit
def _sum_row(
    x,
    weights,
    first_column,
    depth,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    FORMAT: gl.constexpr,
    WAITS: gl.constexpr,
):
    """[1, BLOCK_N]. A warp has registers for `STAGES` spans, and fills them while it `WAITS`."""
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    total = gl.zeros((WARPS, BLOCK_N, SPAN // coding(FORMAT, "group")), gl.float32, SUMS)
    stored, rows = (), ()
    for STAGE in gl.static_range(STAGES):
        stored += (_load_spans(weights, first_column, STAGE * WARPS, depth, BLOCK_N, SUMS, FORMAT),)
    wait_for_inputs(WAITS)
    start_next(WAITS)
    for STAGE in gl.static_range(STAGES):
        rows += (_load_row(x, STAGE * WARPS, depth, SUMS, FORMAT),)
    for first in range(0, gl.cdiv(depth, SPAN), STAGES * WARPS):
        coming, coming_rows = (), ()
        for STAGE in gl.static_range(STAGES):
            if (first + STAGE * WARPS) * SPAN < depth:
                total += _sum_spans(rows[STAGE], stored[STAGE], SUMS, FORMAT)
            later = first + (STAGES + STAGE) * WARPS
            coming += (_load_spans(weights, first_column, later, depth, BLOCK_N, SUMS, FORMAT),)
            coming_rows += (_load_row(x, later, depth, SUMS, FORMAT),)
            _pin()
        stored, rows = coming, coming_rows

    ROW: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [1, WARPS], [1, 0])
    return gl.convert_layout(gl.sum(gl.sum(total, 2), 0), gl.SliceLayout(0, ROW))[None, :]


@gluon.jit
def _load_row(x, first, depth, SUMS: gl.constexpr, FORMAT: gl.constexpr):
    """[num_warps, group, num_groups]"""
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 4)
    GROUP: gl.constexpr = coding(FORMAT, "group")
    starts = (first + _along(0, gl.num_warps(), RIGHT)) * SPAN
    starts += _along(2, SPAN // GROUP, RIGHT) * GROUP
    return gl.load(x + starts + _along(1, GROUP, RIGHT), starts < depth, 0.0)


@gluon.jit
def _load_spans(
    weights,
    first_column,
    first,
    depth,
    BLOCK_N: gl.constexpr,
    SUMS: gl.constexpr,
    FORMAT: gl.constexpr,
):
    """For each warp, a span's words and scales as they are stored, or zeros past the last."""
    low, high, scales, height = weights
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4)
    GROUP: gl.constexpr = coding(FORMAT, "group")
    NUM_WORDS: gl.constexpr = 8 * coding(FORMAT, "low_bits")

    spans = first + _along(0, gl.num_warps(), LEFT)
    rows = (spans * height + first_column + _along(1, BLOCK_N, LEFT)).to(gl.int64)
    columns, mask = _along(2, GROUP, LEFT), spans * SPAN < depth
    low_words, high_words = (), ()
    for FIRST in gl.static_range(0, NUM_WORDS, GROUP):
        low_words += (gl.load(low + rows * NUM_WORDS + FIRST + columns, mask, 0),)
    if coding(FORMAT, "high_bits"):
        high_words += (gl.load(high + rows * GROUP + columns, mask, 0),)

    spans, rows = first + _along(0, gl.num_warps(), SUMS), first_column + _along(1, BLOCK_N, SUMS)
    scales += (spans * coding(FORMAT, "num_pairs") * height + rows) * 2
    groups, mask = _along(2, SPAN // GROUP, SUMS), spans * SPAN < depth
    places, fields = _find_scales(scales, height, groups, FORMAT), ()
    for INDEX in gl.static_range(len(places)):
        fields += (gl.load(places[INDEX], mask, 0),)
    return low_words, high_words, fields


@gluon.jit
def _store(row, result, column_tile, width):
    outputs = gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    outputs += column_tile * result.shape[1]
    gl.store(row + outputs, result, outputs < width)


@gluon.jit
def _pin():
    """Without this the assembler puts off the loads before it, to save registers."""
    gl.inline_asm_elementwise("bar.warp.sync -1; // $0", "=r", [], gl.int32, False, pack=1)


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    """Indices along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit
def _sum_spans(a, stored, SUMS: gl.constexpr, FORMAT: gl.constexpr):
    """[num_warps, num_rows, num_groups]: each group's weights times its own column of `a`."""
    low_words, high_words, fields = stored
    NUM_GROUPS: gl.constexpr = a.shape[2]
    LOW_BITS: gl.constexpr = coding(FORMAT, "low_bits")
    nothing = gl.zeros((a.shape[0], low_words[0].shape[1], NUM_GROUPS), gl.float32, SUMS)
    sums, groups = nothing, _along(2, NUM_GROUPS, SUMS)
    for INDEX in gl.static_range(NUM_GROUPS):
        words = low_words[INDEX * LOW_BITS // 32]
        if coding(FORMAT, "exponent_bits"):
            values = small_floats(words, INDEX * LOW_BITS % 32, a.dtype, FORMAT)
            products = mma_v2(values, a, nothing)
        else:
            products = _sum_integers(a, words, high_words, INDEX, nothing, FORMAT)
        sums = gl.where(groups == INDEX, products, sums)
    gains, shifts = _scales(fields, groups, a.dtype, FORMAT)
    sums *= gains * float_unit(a.dtype, FORMAT)
    if not coding(FORMAT, "exponent_bits"):
        ones = gl.full(words.shape, 1, a.dtype, words.type.layout)
        sums -= mma_v2(ones, a, nothing) * shifts
    return sums


@gluon.jit
def _sum_integers(a, words, high_words, INDEX: gl.constexpr, products, FORMAT: gl.constexpr):
    for NIBBLE in gl.static_range(num_nibbles(FORMAT)):
        values = nibbles(words, high_words, INDEX, NIBBLE, a.dtype, FORMAT)
        if not _offset(a.dtype):
            values -= gl.full(words.shape, unit(a.dtype) * 16**NIBBLE, a.dtype, words.type.layout)
        products = mma_v2(values, a, products)
    return products


@gluon.jit
def _find_scales(scales, height, groups, FORMAT: gl.constexpr):
    """Where the fields are from which `_scales` works out each group's."""
    SCALING: gl.constexpr = coding(FORMAT, "scaling")
    halves = scales.to(gl.pointer_type(gl.float16))
    own_byte = scales.to(gl.pointer_type(gl.uint8)) + groups // 8 * 8 * height + groups % 8
    if SCALING == "halves":
        return (halves + groups // 4 * 4 * height + groups % 4,)
    elif SCALING == "factors" and not coding(FORMAT, "zero"):
        return own_byte, scales + 4 * height, own_byte + 8 * height
    elif SCALING == "factors" or SCALING == "nibbles":
        return own_byte, scales + 4 * height
    elif SCALING == "words":
        index = groups // groups_per_word(FORMAT)
        return (scales + index // 2 * 2 * height + index % 2,)
    elif SCALING == "exponents":
        return (own_byte,)
    else:
        pairs = scales + groups // 4 * 2 * height
        return pairs + 1, pairs


@gluon.jit
def _scales(fields, groups, DTYPE: gl.constexpr, FORMAT: gl.constexpr):
    """A weight is `value * gain - shift`, for the values of `_sum_spans`."""
    ZERO: gl.constexpr = coding(FORMAT, "zero")
    SCALING: gl.constexpr = coding(FORMAT, "scaling")
    BASE: gl.constexpr = _offset(DTYPE) * (17 if num_nibbles(FORMAT) == 2 else 1) + ZERO
    own, mins = fields[0], 0.0
    if SCALING == "halves":
        gains = own.to(gl.float32)
    elif SCALING == "factors":
        factors = fields[1].to(gl.float32, bitcast=True) if has_table(FORMAT) else half(fields[1])
        gains = (own.to(gl.float32) - (128 if ZERO else 0)) * factors
        if not ZERO:
            mins = fields[2].to(gl.float32) * half(fields[1] >> 16)
    elif SCALING == "nibbles":
        gains = (own.to(gl.int32) & 15).to(gl.float32) * half(fields[1])
        mins = (own.to(gl.int32) >> 4).to(gl.float32) * half(fields[1] >> 16)
    elif SCALING == "words":
        if coding(FORMAT, "exponent_bits"):
            gains = own.to(gl.float32, bitcast=True)
        else:
            gains = (own & -256).to(gl.float32, bitcast=True)
            mins = (own & 255).to(gl.float32) * gains
    elif SCALING == "exponents":
        gains = (own.to(gl.int32) << 23).to(gl.float32, bitcast=True)
    else:
        steps = small_float(own >> groups % 4 * 8, 0, 8, 4)
        gains = steps * fields[1].to(gl.float32, bitcast=True)
    return gains, gains * BASE + mins


@gluon.constexpr_function
def _offset(dtype):
    """The part of the unit that is left in each value, to be taken from the sum.

    The matrix unit truncates its sums. With float16's unit in them, that costs a whole bit.
    """
    return 0.0 if dtype.is_fp16() else 2.0**dtype.fp_mantissa_width
