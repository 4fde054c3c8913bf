"""Many rows times weights in a block format, in Gluon, for Hopper's matrix unit.

The rows and the weights' words come through a ring of shared memory. A warp unpacks a group in its
registers, in 16 bits, while the matrix unit multiplies the group before. Triton would wait for each
multiplication before it unpacked the next, and unpack in float32, with twice the instructions.
"""

# In a kernel, a tuple that grows can have no annotation.
# mypy: disable-error-code="assignment, var-annotated"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from .activation import activate_tile, finish_expert
from .chain import prefetch_pages, start_next, wait_for_inputs
from .gluon_names import async_load
from .gluon_unpack import float_unit, nibbles, num_nibbles, small_floats, unit
from .routing import find_tile
from .unpack import SPAN, coding, group_scales, groups_per_word


@gluon.jit(do_not_specialize=["upcoming_bytes", "num_rows", "num_partials"])
def multiply_rows(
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
    RAGGED: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    FORMAT: gl.constexpr,
    CHAINED: gl.constexpr,
):
    """The kernel of `multiply_blocks`."""
    row_tiles, column_tiles = gl.cdiv(num_rows, BLOCK_M), gl.cdiv(num_columns, BLOCK_N)
    row_tile, index = gl.program_id(0) % row_tiles, gl.program_id(0) // row_tiles
    column_tile, partial = index % column_tiles, index // column_tiles
    rows = row_tile * BLOCK_M + _rows(BLOCK_M)
    result = _sum_spans(
        x + rows.to(gl.int64) * depth,
        rows < num_rows,
        (low, high, scales, height),
        column_tile * BLOCK_N,
        depth,
        partial,
        num_partials,
        RAGGED,
        BLOCK_N,
        STAGES,
        FORMAT,
        CHAINED,
    )
    if bias is not None:
        columns = column_tile * BLOCK_N + _columns(BLOCK_N)
        is_added = columns < gl.where(partial == 0, num_columns, 0)
        result += gl.load(bias + columns, is_added, 0.0).to(gl.float32)
    out_rows = out + (partial * num_rows + rows).to(gl.int64) * out_stride
    result = activate_tile(result, ACTIVATION, GATED)
    _store(out_rows, rows < num_rows, result, column_tile, out_width)
    _prefetch(upcoming, upcoming_bytes)


@gluon.jit(do_not_specialize=["upcoming_bytes", "num_tokens"])
def multiply_groups(
    x,
    low,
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
    NUM_EXPERTS: gl.constexpr,
    NUM_COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    RAGGED: gl.constexpr,
    FORMAT: gl.constexpr,
    ACTIVATION: gl.constexpr,
    GATED: gl.constexpr,
    SPEC: gl.constexpr,
    BLOCK_E: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
):
    """The kernel of `multiply_grouped`."""
    IS_FIRST: gl.constexpr = ACTIVATION is not None
    COLUMN_TILES: gl.constexpr = (NUM_COLUMNS + BLOCK_N - 1) // BLOCK_N
    WIDTH: gl.constexpr = NUM_COLUMNS // 2 if GATED else NUM_COLUMNS
    IN_A_WARP: gl.constexpr = gl.BlockedLayout([(BLOCK_E + 31) // 32], [32], [gl.num_warps()], [0])
    wait_for_inputs(CHAINED)
    start_next(CHAINED)

    expert, count, row_tile, column_tile = find_tile(
        counts, gl.arange(0, BLOCK_E, IN_A_WARP), NUM_EXPERTS, BLOCK_M, COLUMN_TILES
    )
    if expert < NUM_EXPERTS:
        places = row_tile * BLOCK_M + _rows(BLOCK_M)
        is_row = places < count
        rows = gl.load(pairs + expert * num_tokens + places, is_row, 0)
        first_column = expert * NUM_COLUMNS + column_tile * BLOCK_N
        result = _sum_spans(
            x + (rows % num_tokens if IS_FIRST else rows).to(gl.int64) * DEPTH,
            is_row,
            (low, high, scales, height),
            first_column,
            DEPTH,
            0,
            1,
            RAGGED,
            BLOCK_N,
            STAGES,
            FORMAT,
            False,
        )
        share, shifts = gl.load(shares + rows, is_row, 0.0), None
        if bias is not None:
            columns = first_column + _columns(BLOCK_N)
            shifts = gl.load(bias + columns, columns < (expert + 1) * NUM_COLUMNS, 0.0)
        result = finish_expert(result, share, shifts, ACTIVATION, GATED, SPEC)
        _store(out + rows.to(gl.int64) * WIDTH, is_row, result, column_tile, WIDTH)
    if not IS_FIRST:
        _prefetch(upcoming, upcoming_bytes)


@gluon.jit
def _sum_spans(
    x_rows,
    is_row,
    weights,
    first_column,
    depth,
    first,
    stride,
    RAGGED: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    FORMAT: gl.constexpr,
    WAITS: gl.constexpr,
):
    """[len(x_rows), BLOCK_N]. The first weights are copied while the kernel `WAITS` for `x`."""
    DTYPE: gl.constexpr = x_rows.dtype.element_ty
    BLOCK_M: gl.constexpr = x_rows.shape[0]
    GROUP: gl.constexpr = coding(FORMAT, "group")
    NUM_WORDS: gl.constexpr = 8 * coding(FORMAT, "low_bits")
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    WORDS: gl.constexpr = gl.SwizzledSharedLayout(8, 1 + (NUM_WORDS < 32), 4, [1, 0])
    ROWS: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    word_ring = gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK_N, NUM_WORDS], WORDS)
    row_ring = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_M, SPAN], ROWS)
    num_spans = gl.cdiv(depth, SPAN)

    for STAGE in gl.static_range(STAGES - 1):
        span = first + STAGE * stride
        _copy_words(word_ring.index(STAGE), weights, first_column, span, num_spans)
    coming = _load_rest(weights, first_column, first, num_spans, BLOCK_N, LEFT, FORMAT)
    wait_for_inputs(WAITS)
    start_next(WAITS)
    for STAGE in gl.static_range(STAGES - 1):
        _copy_rows(row_ring.index(STAGE), x_rows, is_row, first + STAGE * stride, depth, RAGGED)
        async_copy.commit_group()

    total, stage = gl.zeros((BLOCK_N, BLOCK_M), gl.float32, SUMS), 0
    for span in range(first, num_spans, stride):
        async_copy.wait_group(STAGES - 2)
        hopper.fence_async_shared()
        tl.debug_barrier()  # this stage has come, and the one before it is free
        low_words = ()
        for FIRST in gl.static_range(0, NUM_WORDS, GROUP):
            low_words += (word_ring.index(stage).slice(FIRST, GROUP, dim=1).load(LEFT),)
        high_words, scale_words = coming
        coming = _load_rest(weights, first_column, span + stride, num_spans, BLOCK_N, LEFT, FORMAT)
        free, later = (stage + STAGES - 1) % STAGES, span + (STAGES - 1) * stride
        _copy_words(word_ring.index(free), weights, first_column, later, num_spans)
        _copy_rows(row_ring.index(free), x_rows, is_row, later, depth, RAGGED)
        async_copy.commit_group()

        w = None
        for INDEX in gl.static_range(SPAN // GROUP):
            before = w  # whose registers are in use until its multiplication has ended
            w = _unpack(low_words, high_words, scale_words, INDEX, DTYPE, FORMAT)
            a = row_ring.index(stage).slice(INDEX * GROUP, GROUP, dim=1).permute((1, 0))
            total = hopper.warpgroup_mma(w, a, total, is_async=True)
            if INDEX:
                total, _ = hopper.warpgroup_mma_wait(1, (total, before))
        total, _ = hopper.warpgroup_mma_wait(0, (total, w))
        stage = (stage + 1) % STAGES
    async_copy.wait_group(0)
    tl.debug_barrier()
    return gl.convert_layout(total.permute(1, 0), _by_rows(gl.num_warps()))


@gluon.jit
def _copy_words(target, weights, first_column, span, num_spans):
    low, _, _, height = weights
    NUM_WORDS: gl.constexpr = target.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    rows = gl.arange(0, target.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    words = gl.arange(0, NUM_WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    start = low + (span * height + first_column).to(gl.int64) * NUM_WORDS
    sources = start + (rows * NUM_WORDS + words)
    async_load(target, sources, span < num_spans, ".cg")


@gluon.jit
def _copy_rows(target, x_rows, is_row, span, depth, RAGGED: gl.constexpr):
    ks = span * SPAN + _columns(SPAN)
    mask = is_row & (ks < depth if RAGGED else span * SPAN < depth)
    async_load(target, x_rows + ks, mask, ".cg")


@gluon.jit
def _load_rest(
    weights,
    first_column,
    span,
    num_spans,
    BLOCK_N: gl.constexpr,
    LEFT: gl.constexpr,
    FORMAT: gl.constexpr,
):
    """A span's high bits and scales, which are few and go straight to the registers."""
    _, high, scales, height = weights
    GROUP: gl.constexpr = coding(FORMAT, "group")
    NUM_PAIRS: gl.constexpr = coding(FORMAT, "num_pairs")
    span = gl.minimum(span, num_spans - 1)
    rows = first_column + gl.arange(0, BLOCK_N, gl.SliceLayout(1, LEFT))[:, None]
    high_words, scale_words = (), ()
    if coding(FORMAT, "high_bits"):
        columns = gl.arange(0, GROUP, gl.SliceLayout(0, LEFT))[None, :]
        at = (span * height + rows).to(gl.int64) * GROUP + columns
        high_words += (gl.load(high + at),)
    for PAIR in gl.static_range(NUM_PAIRS):
        at = (span * NUM_PAIRS + PAIR) * height + rows
        both = gl.load(scales.to(gl.pointer_type(gl.int64)) + at)
        scale_words += (both.to(gl.int32), (both >> 32).to(gl.int32))
    return high_words, scale_words


@gluon.jit
def _unpack(
    low_words,
    high_words,
    scale_words,
    INDEX: gl.constexpr,
    DTYPE: gl.constexpr,
    FORMAT: gl.constexpr,
):
    """A group's weights. Its scales are rounded to 16 bits, and its values are exact."""
    LOW_BITS: gl.constexpr = coding(FORMAT, "low_bits")
    words = low_words[INDEX * LOW_BITS // 32]
    gains, mins = group_scales(scale_words, INDEX, FORMAT, False)
    if coding(FORMAT, "exponent_bits"):
        result = small_floats(words, INDEX * LOW_BITS % 32, DTYPE, FORMAT)
        result *= (gains * float_unit(DTYPE, FORMAT)).to(DTYPE)
    else:
        # A format with mins has no zero. Counting from the middle, less of a gain's error shows.
        HAS_MINS: gl.constexpr = not coding(FORMAT, "zero") and coding(FORMAT, "scaling") != "words"
        MIDDLE: gl.constexpr = 2 ** (LOW_BITS + coding(FORMAT, "high_bits") - 1)
        if coding(FORMAT, "scaling") == "words":
            zeros = (scale_words[INDEX // groups_per_word(FORMAT)] & 255).to(gl.float32)
        else:
            zeros = gl.full_like(gains, MIDDLE if HAS_MINS else coding(FORMAT, "zero"))
        values = nibbles(words, high_words, INDEX, 0, DTYPE, FORMAT)
        if num_nibbles(FORMAT) == 2:
            upper = nibbles(words, high_words, INDEX, 1, DTYPE, FORMAT)
            values += upper - gl.full_like(gains, 17 * unit(DTYPE)).to(DTYPE)
        else:
            zeros += unit(DTYPE)
        result = (values - zeros.to(DTYPE)) * gains.to(DTYPE)
        if HAS_MINS:
            result += (MIDDLE * gains - mins).to(DTYPE)
    return result


@gluon.jit
def _store(out_rows, is_row, result, column_tile, width):
    outputs = column_tile * result.shape[1] + _columns(result.shape[1])
    result = gl.convert_layout(result.to(out_rows.dtype.element_ty), outputs.type.layout)
    gl.store(out_rows + outputs, result, is_row & (outputs < width))


@gluon.jit
def _prefetch(upcoming, num_bytes):
    WARPS: gl.constexpr = gl.num_warps()
    rounds = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    prefetch_pages(upcoming, num_bytes, rounds)


@gluon.jit
def _rows(SIZE: gl.constexpr):
    return gl.arange(0, SIZE, gl.SliceLayout(1, _by_rows(gl.num_warps())))[:, None]


@gluon.jit
def _columns(SIZE: gl.constexpr):
    return gl.arange(0, SIZE, gl.SliceLayout(0, _by_rows(gl.num_warps())))[None, :]


@gluon.constexpr_function
def _by_rows(num_warps):
    """Eight threads take 128 bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [num_warps, 1], [1, 0])
