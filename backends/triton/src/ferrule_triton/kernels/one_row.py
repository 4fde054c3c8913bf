"""One row times weights in a block format, in Gluon, straight from memory to the matrix unit.

Scaling each weight costs more than reading it. But one row leaves the matrix unit idle, so a span
of the row is folded into a column for each group. A group's bare values meet all the columns, its
sum with its own is kept, and only that sum is scaled. A program's warps take the spans in turn.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ferrule.backend import MLPSpec

from ..chip import Launcher, cdiv
from ..packing import PackedWeight
from .activation import activate_tile, finish_expert
from .chain import prefetch_pages, start_next, wait_for_inputs
from .matmul import MatmulTile
from .unpack import SPAN, coding, groups_per_word, has_table, look_up_code, small_float


def multiply_row(
    launch: Launcher,
    tile: MatmulTile,
    x: Tensor,
    weights: PackedWeight,
    out: Tensor,
    bias: Tensor | None = None,
    activation: MLPSpec | None = None,
    upcoming: tuple[Tensor, int] | None = None,
) -> None:
    """As `multiply_blocks`, for one row of 16 bits and one partial sum."""
    next_weight, num_bytes = upcoming or (weights.low.view(torch.uint8), 0)
    launch(
        _multiply_row,
        (cdiv(weights.num_rows, tile.columns),),
        x,
        *weights.tensors,
        bias,
        out,
        next_weight,
        min(num_bytes, next_weight.nbytes),
        weights.num_rows,
        weights.low.shape[1],
        weights.width,
        ACTIVATION=activation and activation.activation,
        GATED=activation is not None and activation.gated,
        BLOCK_N=tile.columns,
        FORMAT=weights.format,
        num_warps=tile.num_warps,
    )


@gluon.jit(do_not_specialize=["upcoming_bytes", "num_columns"])
def _multiply_row(
    x,
    low,
    high,
    scales,
    bias,
    out,
    upcoming,
    upcoming_bytes,
    num_columns,
    height,
    depth,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    BLOCK_N: gl.constexpr,
    FORMAT: gl.constexpr,
    CHAINED: gl.constexpr,
):
    first_column = gl.program_id(0) * BLOCK_N
    wait_for_inputs(CHAINED)
    start_next(CHAINED)
    result = _sum_row(x, low, high, scales, first_column, height, depth, BLOCK_N, FORMAT)
    ROW: gl.constexpr = result.type.layout
    if bias is not None:
        columns = first_column + gl.arange(0, BLOCK_N, gl.SliceLayout(0, ROW))[None, :]
        result += gl.load(bias + columns, columns < num_columns, 0.0).to(gl.float32)
    result = gl.convert_layout(activate_tile(result, ACTIVATION, GATED), ROW)
    _store(out, result, gl.program_id(0), num_columns // 2 if GATED else num_columns)
    _prefetch(upcoming, upcoming_bytes)


@gluon.jit(do_not_specialize=["upcoming_bytes"])
def multiply_picked(
    x,
    low,
    high,
    scales,
    bias,
    picks,
    shares,
    out,
    upcoming,
    upcoming_bytes,
    height,
    NUM_COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    FORMAT: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    LIMIT: gl.constexpr,
    ALPHA: gl.constexpr,
    UP_OFFSET: gl.constexpr,
    SCALES_INPUT: gl.constexpr,
    BLOCK_N: gl.constexpr,
    CHAINED: gl.constexpr,
):
    """The kernel of `multiply_grouped` for one token. If that is padding, it takes expert 0."""
    COLUMN_TILES: gl.constexpr = (NUM_COLUMNS + BLOCK_N - 1) // BLOCK_N
    WIDTH: gl.constexpr = NUM_COLUMNS // 2 if GATED else NUM_COLUMNS
    rank, column_tile = gl.program_id(0) // COLUMN_TILES, gl.program_id(0) % COLUMN_TILES
    wait_for_inputs(CHAINED)
    start_next(CHAINED)
    expert, share = gl.maximum(gl.load(picks + rank), 0), gl.load(shares + rank)
    first_column = expert * NUM_COLUMNS + column_tile * BLOCK_N
    if ACTIVATION is None:
        x += rank * DEPTH
    result = _sum_row(x, low, high, scales, first_column, height, DEPTH, BLOCK_N, FORMAT)
    ROW: gl.constexpr = result.type.layout
    shifts = None
    if bias is not None:
        columns = first_column + gl.arange(0, BLOCK_N, gl.SliceLayout(0, ROW))[None, :]
        shifts = gl.load(bias + columns, columns < (expert + 1) * NUM_COLUMNS, 0.0)
    result = finish_expert(
        result, share, shifts, ACTIVATION, GATED, LIMIT, ALPHA, UP_OFFSET, SCALES_INPUT
    )
    _store(out + rank * WIDTH, gl.convert_layout(result, ROW), column_tile, WIDTH)
    if ACTIVATION is None:
        _prefetch(upcoming, upcoming_bytes)


@gluon.jit
def _sum_row(
    x, low, high, scales, first_column, height, depth, BLOCK_N: gl.constexpr, FORMAT: gl.constexpr
):
    """[1, BLOCK_N]"""
    WARPS: gl.constexpr = gl.num_warps()
    GROUP: gl.constexpr = coding(FORMAT, "group")
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, 4)
    last_span = (depth - 1) // SPAN
    groups = _along(2, SPAN // GROUP, SUMS)
    nothing = gl.zeros((WARPS, BLOCK_N, SPAN // GROUP), gl.float32, SUMS)
    ones = gl.full((WARPS, BLOCK_N, GROUP), 1, x.dtype.element_ty, LEFT)

    total = nothing
    for first in range(0, last_span + 1, WARPS):
        starts = (first + _along(0, WARPS, RIGHT)) * SPAN + _along(2, SPAN // GROUP, RIGHT) * GROUP
        a = gl.load(x + starts + _along(1, GROUP, RIGHT), starts < depth, 0.0)
        spans = gl.minimum(first + _along(0, WARPS, SUMS), last_span)
        rows = first_column + _along(1, BLOCK_N, SUMS)
        gains, shifts = _load_scales(scales, spans, rows, height, groups, a.dtype, FORMAT)
        spans = gl.minimum(first + _along(0, WARPS, LEFT), last_span)
        rows = (spans * height + first_column + _along(1, BLOCK_N, LEFT)).to(gl.int64)
        sums = _sum_groups(a, low, high, rows, groups, nothing, FORMAT)
        if coding(FORMAT, "exponent_bits"):
            total += sums * gains
        else:
            total += sums * gains - mma_v2(ones, a, nothing) * shifts

    ROW: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [1, WARPS], [1, 0])
    return gl.convert_layout(gl.sum(gl.sum(total, 2), 0), gl.SliceLayout(0, ROW))[None, :]


@gluon.jit
def _store(row, result, column_tile, width):
    outputs = gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    outputs += column_tile * result.shape[1]
    gl.store(row + outputs, result, outputs < width)


@gluon.jit
def _prefetch(upcoming, num_bytes):
    WARPS: gl.constexpr = gl.num_warps()
    rounds = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    prefetch_pages(upcoming, num_bytes, rounds)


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
def _sum_groups(a, low, high, rows, groups, nothing, FORMAT: gl.constexpr):
    """[num_warps, num_rows, num_groups]: each group's values times its own column of `a`."""
    GROUP: gl.constexpr = coding(FORMAT, "group")
    LOW_BITS: gl.constexpr = coding(FORMAT, "low_bits")
    HIGH_BITS: gl.constexpr = coding(FORMAT, "high_bits")
    LAYOUT: gl.constexpr = rows.type.layout
    columns, sums = _along(2, GROUP, LAYOUT), nothing
    high_words = None
    if HIGH_BITS:
        high_words = gl.load(high + rows * GROUP + columns).to(gl.int32)
    for INDEX in gl.static_range(SPAN // GROUP):
        if INDEX * LOW_BITS % 32 == 0:
            words = gl.load(low + rows * (8 * LOW_BITS) + INDEX * LOW_BITS // 32 * GROUP + columns)
        if coding(FORMAT, "exponent_bits"):
            products = mma_v2(_floats(words, INDEX * LOW_BITS % 32, a.dtype, FORMAT), a, nothing)
        elif has_table(FORMAT):
            entries = _look_up(words, INDEX // 4 % 2, FORMAT)
            products = _sum_integers(a, entries, INDEX % 4 * 8, 8, None, 0, 0, nothing)
        else:
            products = _sum_integers(
                a, words, INDEX * LOW_BITS % 32, LOW_BITS, high_words, INDEX, HIGH_BITS, nothing
            )
        sums = gl.where(groups == INDEX, products, sums)
    return sums


@gluon.jit
def _sum_integers(
    a,
    words,
    START: gl.constexpr,
    SIZE: gl.constexpr,
    high_words,
    INDEX: gl.constexpr,
    HIGH_BITS: gl.constexpr,
    products,
):
    """Each nibble is masked into a power of two, whose mantissa counts in ones or in sixteens."""
    for NIBBLE in gl.static_range((SIZE + 3) // 4):
        units = gl.full(words.shape, _unit(a.dtype) * 16**NIBBLE, a.dtype, words.type.layout)
        values = _insert(units, words, START + 4 * NIBBLE, 4 if SIZE > 4 else SIZE, 0)
        if HIGH_BITS:
            values = _insert(values, high_words, INDEX * HIGH_BITS, HIGH_BITS, SIZE)
        if not _offset(a.dtype):
            values -= units
        products = mma_v2(values, a, products)
    return products


@gluon.jit
def _floats(words, START: gl.constexpr, DTYPE: gl.constexpr, FORMAT: gl.constexpr):
    """As `small_float`, in 16 bits."""
    SIZE: gl.constexpr = coding(FORMAT, "low_bits")
    PLACE: gl.constexpr = _placing(DTYPE, SIZE, coding(FORMAT, "exponent_bits"))
    GAIN: gl.constexpr = _rebiasing(DTYPE, coding(FORMAT, "exponent_bits"))
    values = gl.full(words.shape, 0, DTYPE, words.type.layout)
    values = _insert(values, words, START, SIZE - 1, PLACE)
    values = _insert(values, words, START + SIZE - 1, 1, 15)
    return values * gl.full(words.shape, GAIN, DTYPE, words.type.layout)


@gluon.jit
def _look_up(words, HALF: gl.constexpr, FORMAT: gl.constexpr):
    CODE: gl.constexpr = look_up_code(FORMAT, HALF)
    return gl.inline_asm_elementwise(CODE, "=r,r", [words], gl.int32, True, pack=1)


@gluon.jit
def _load_scales(scales, spans, rows, height, groups, DTYPE: gl.constexpr, FORMAT: gl.constexpr):
    """A weight is `value * gain - shift`, for the values of `_sum_groups`."""
    ZERO: gl.constexpr = coding(FORMAT, "zero")
    SCALING: gl.constexpr = coding(FORMAT, "scaling")
    HAS_BYTES: gl.constexpr = coding(FORMAT, "low_bits") == 8 or has_table(FORMAT)
    BASE: gl.constexpr = _offset(DTYPE) * (17 if HAS_BYTES else 1) + ZERO
    scales += (spans * coding(FORMAT, "num_pairs") * height + rows) * 2
    halves, mins = scales.to(gl.pointer_type(gl.float16)), 0.0
    own_byte = scales.to(gl.pointer_type(gl.uint8)) + groups // 8 * 8 * height + groups % 8
    if SCALING == "halves":
        gains = gl.load(halves + groups // 4 * 4 * height + groups % 4).to(gl.float32)
    elif SCALING == "factors":
        factors = halves + 8 * height
        factors = factors.to(gl.pointer_type(gl.float32)) if has_table(FORMAT) else factors
        gains = (gl.load(own_byte).to(gl.float32) - (128 if ZERO else 0)) * gl.load(factors)
        if not ZERO:
            mins = gl.load(own_byte + 8 * height).to(gl.float32) * gl.load(factors + 1)
    elif SCALING == "nibbles":
        factors, steps = halves + 8 * height, gl.load(own_byte).to(gl.int32)
        gains = (steps & 15).to(gl.float32) * gl.load(factors)
        mins = (steps >> 4).to(gl.float32) * gl.load(factors + 1)
    elif SCALING == "words":
        index = groups // groups_per_word(FORMAT)
        words = gl.load(scales + index // 2 * 2 * height + index % 2)
        if coding(FORMAT, "exponent_bits"):
            gains = words.to(gl.float32, bitcast=True)
        else:
            gains = (words & -256).to(gl.float32, bitcast=True)
            mins = (words & 255).to(gl.float32) * gains
    elif SCALING == "exponents":
        gains = (gl.load(own_byte).to(gl.int32) << 23).to(gl.float32, bitcast=True)
    else:
        pairs = scales + groups // 4 * 2 * height
        steps = small_float(gl.load(pairs + 1) >> groups % 4 * 8, 0, 8, 4)
        gains = steps * gl.load(pairs).to(gl.float32, bitcast=True)
    return gains, gains * BASE + mins


@gluon.constexpr_function
def _placing(dtype, size, exponent_bits):
    """The bit of `dtype` at which a smaller float's mantissa starts."""
    return dtype.fp_mantissa_width - (size - 1 - exponent_bits)


@gluon.constexpr_function
def _rebiasing(dtype, exponent_bits):
    return 2.0 ** (dtype.exponent_bias + 1 - 2 ** (exponent_bits - 1))


@gluon.constexpr_function
def _unit(dtype):
    return 2.0**dtype.fp_mantissa_width


@gluon.constexpr_function
def _offset(dtype):
    """The part of the unit that is left in each value, to be taken from the sum.

    The matrix unit truncates its sums. With float16's unit in them, that costs a whole bit.
    """
    return 0.0 if dtype.is_fp16() else 2.0**dtype.fp_mantissa_width


@gluon.jit
def _insert(values, words, START: gl.constexpr, SIZE: gl.constexpr, PLACE: gl.constexpr):
    """The field at the bit `START` of `words` goes to the bit `PLACE`, two values at a time."""
    CODE: gl.constexpr = _insertion(START, SIZE, PLACE)
    return gl.inline_asm_elementwise(CODE, "=r,r,r,r", [words, values], values.dtype, True, pack=2)


@gluon.constexpr_function
def _insertion(start, size, place):
    halves, shift = 0x5410 if start < 16 else 0x7632, start % 16 - place
    mask = ((1 << size) - 1 << place) * 0x10001
    return (
        f"{{ .reg .b32 both; prmt.b32 both, $1, $2, {halves};"
        f" {'shr' if shift > 0 else 'shl'}.b32 both, both, {abs(shift)};"
        f" lop3.b32 $0, both, {mask}, $3, (0xF0 & 0xCC) | 0xAA; }}"
    )
