"""Attention's wide tasks on Hopper, in Gluon, which lets softmax overlap the matrix unit.

A program stays on its core and takes every n-th *item*: one KV head of 128 rows of a task. One
group of warps copies queries, keys and values into shared memory, running ahead into the next item.
Two others take 64 rows each, and work out one tile's softmax while the last one's matmul runs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ferrule.backend import AttentionSpec

from ..chip import Launcher, cdiv, power_of_two
from .attention import _LOG2_E, _LOW, AttentionTile, Outputs
from .chain import start_next, wait_for_inputs
from .gluon_names import async_load

_ROWS = gl.constexpr(64)  # of one group of warps


@dataclass(frozen=True)
class _Heads:
    num: int
    num_kv: int
    sharers: int
    dim: int
    chunk: int
    """0 if attention is not chunked."""
    has_sinks: bool


def attend_wide(
    launch: Launcher,
    tile: AttentionTile,
    tasks: Tensor,
    max_lanes: int,
    query: Tensor,
    cache: Tensor,
    outputs: Outputs,
    spec: AttentionSpec,
    plan: Mapping[str, Tensor],
    group: int,
    sinks: Tensor | None = None,
) -> None:
    """As `attend`, for 16 bits, with no soft cap, and no window but chunks of whole tiles."""
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    sharers, chunk = spec.num_heads // num_kv_heads, spec.cache.window or 0
    row_tiles = cdiv(max_lanes * sharers, 2 * _ROWS.value)
    num_items = len(tasks) * row_tiles * num_kv_heads
    launch(
        _attend_wide,
        (min(num_items, launch.chip.num_cores),),
        query,
        cache,
        *outputs,
        tasks,
        plan["lanes"],
        plan["tables"],
        group,
        row_tiles,
        num_items,
        spec.scale * math.log2(math.e),
        sinks,
        NUM_GROUPS=len(plan["slots"]),
        HEADS=_Heads(spec.num_heads, num_kv_heads, sharers, head_dim, chunk, sinks is not None),
        BLOCK_SIZE=block_size,
        BLOCK_N=tile.keys,
        BLOCK_D=max(power_of_two(head_dim), 64),
        STAGES=tile.num_stages,
    )


@gluon.jit(do_not_specialize=["tasks", "lanes", "tables", "group", "row_tiles", "num_items"])
def _attend_wide(
    query,
    cache,
    out,
    parts,
    log_masses,
    tasks,
    lanes,
    tables,
    group,
    row_tiles,
    num_items,
    scale,
    sinks,
    NUM_GROUPS: gl.constexpr,
    HEADS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_D: gl.constexpr,
    STAGES: gl.constexpr,
    CHAINED: gl.constexpr,
):
    start_next(CHAINED)
    dtype: gl.constexpr = query.dtype.element_ty
    rings = (
        _ring(dtype, 2, _ROWS, BLOCK_D, 1),
        _ring(dtype, STAGES, BLOCK_N, BLOCK_D, 2),
        _ring(dtype, STAGES, BLOCK_N, BLOCK_D, 2),
    )
    work, outputs = (tasks, lanes, row_tiles, num_items), (out, parts, log_masses)
    if HEADS.has_sinks:
        outputs = (out, parts, log_masses, sinks)  # type: ignore[assignment]
    wait_for_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_compute, (gl.constexpr(0), work, rings, outputs, scale, HEADS)),
            (_compute, (gl.constexpr(1), work, rings, outputs, scale, HEADS)),
            (_copy, (work, rings, query, cache, tables + group, HEADS, NUM_GROUPS, BLOCK_SIZE)),
        ],
        [4, 4],
        [224, 56],  # registers
    )


@gluon.jit
def _ring(
    dtype, SIZE: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr
):
    """Tiles in shared memory, each with a barrier for "filled" and one for "free"."""
    tiles = gl.allocate_shared_memory(dtype, [SIZE, ROWS, WIDTH], gl.NVMMASharedLayout(128, 16))
    filled = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(filled.index(index), 128)  # each copying thread
        mbarrier.init(free.index(index), READERS)
    return tiles, filled, free


@gluon.jit
def _fill(ring, count, pointers, mask):
    tiles, filled, free = ring
    index, lap = count % tiles.shape[0], count // tiles.shape[0]
    mbarrier.wait(free.index(index), lap & 1 ^ 1)
    async_load(tiles.index(index), pointers, mask, ".cg")
    async_copy.mbarrier_arrive(filled.index(index), increment_count=False)


@gluon.jit
def _take(ring, count):
    tiles, filled, _ = ring
    index, lap = count % tiles.shape[0], count // tiles.shape[0]
    mbarrier.wait(filled.index(index), lap & 1)
    return tiles.index(index)


@gluon.jit
def _free(ring, count):
    mbarrier.arrive(ring[2].index(count % ring[0].shape[0]))


@gluon.jit
def _open(work, item, HEADS: gl.constexpr):
    """A prompt's lanes have rising positions, and those of a shared prefix all lie past it."""
    tasks, lanes, row_tiles, _ = work
    kv_head, index = item % HEADS.num_kv, item // HEADS.num_kv
    task, first_row = tasks + index // row_tiles * 6, index % row_tiles * 2 * _ROWS
    lanes += gl.load(task) * 3
    num_rows = gl.load(task + 1) * HEADS.sharers
    start, position = gl.load(task + 3), gl.load(lanes + 1)
    last_row = gl.minimum(first_row + 2 * _ROWS, num_rows) - 1
    stop = gl.minimum(gl.load(task + 4), position + last_row // HEADS.sharers + 1)
    if HEADS.chunk:  # then no prefix is shared
        start = (position + first_row // HEADS.sharers) // HEADS.chunk * HEADS.chunk
    return task, lanes, kv_head, first_row, num_rows, position, start, stop


@gluon.jit
def _copy(
    work,
    rings,
    query,
    cache,
    tables,
    HEADS: gl.constexpr,
    NUM_GROUPS: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
):
    """Keys go from the last tile to the first, so the tiles that need a mask lead."""
    queries, keys, values = rings
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    BLOCK_D: gl.constexpr = keys[0].shape[2]
    PAGE: gl.constexpr = BLOCK_SIZE * HEADS.dim
    RUN: gl.constexpr = 8  # keys for a thread, which all lie in one block
    lines: gl.constexpr = gl.BlockedLayout([RUN, 8], [256 // BLOCK_D, BLOCK_D // 8], [4, 1], [1, 0])
    runs: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1], [256 // BLOCK_D, 1, BLOCK_D // 8], [4, 1, 1], [2, 1, 0]
    )
    channels = gl.arange(0, BLOCK_D, gl.SliceLayout(0, lines))[None, :]
    offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(1, lines))
    firsts = gl.arange(0, BLOCK_N // RUN, gl.SliceLayout(1, gl.SliceLayout(2, runs)))[:, None] * RUN
    is_channel, within_run = channels < HEADS.dim, offsets[:, None] % RUN * HEADS.dim
    num_queries, count = 0, 0
    for item in range(gl.program_id(0), work[3], gl.num_programs(0)):
        task, lanes, kv_head, first_row, num_rows, _, start, stop = _open(work, item, HEADS)
        if first_row < num_rows:
            for half in range(2):
                rows = first_row + half * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, lines))
                at = _place(lanes, gl.minimum(rows, num_rows - 1), kv_head, 0, 0, HEADS) * HEADS.dim
                _fill(queries, num_queries + half, query + at[:, None] + channels, is_channel)
            num_queries += 2
            table = tables + gl.load(task + 2) * NUM_GROUPS
            num_tiles = gl.cdiv(stop - start, BLOCK_N)
            for index in range(num_tiles):
                first = start + (num_tiles - 1 - index) * BLOCK_N
                entries = first // BLOCK_SIZE + firsts // BLOCK_SIZE
                within = first + firsts if BLOCK_N < BLOCK_SIZE else firsts
                blocks = gl.load(table + entries * NUM_GROUPS, first + firsts < stop, 0)
                pages = (blocks.to(gl.int64) * HEADS.num_kv + kv_head) * 2
                slots = pages * BLOCK_SIZE + within % BLOCK_SIZE
                slots = slots.broadcast_to(BLOCK_N // RUN, RUN).reshape(BLOCK_N)
                slots = gl.convert_layout(slots, offsets.type.layout, assert_trivial=True)
                at = cache + slots[:, None] * HEADS.dim + channels + within_run
                mask = (offsets[:, None] < stop - first) & is_channel
                _fill(keys, count, at, mask)
                _fill(values, count, at + PAGE, mask)
                count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _place(lanes, rows, kv_head, FIELD: gl.constexpr, offset, HEADS: gl.constexpr):
    """The rows' heads among all tokens' (field 0), or among all parts' (field 2)."""
    index = gl.load(lanes + rows // HEADS.sharers * 3 + FIELD) + offset
    return index.to(gl.int64) * HEADS.num + kv_head * HEADS.sharers + rows % HEADS.sharers


@gluon.jit
def _compute(HALF: gl.constexpr, work, rings, outputs, scale, HEADS: gl.constexpr):
    queries, keys, values = rings
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    BLOCK_D: gl.constexpr = keys[0].shape[2]
    by_key: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    by_channel: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_D, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, by_channel, 2)
    nothing = gl.zeros((_ROWS, BLOCK_N), gl.float32, by_key)
    num_queries, count = HALF, 0
    for item in range(gl.program_id(0), work[3], gl.num_programs(0)):
        task, lanes, kv_head, first_row, num_rows, position, start, stop = _open(work, item, HEADS)
        if first_row < num_rows:
            seen_by_all = gl.minimum(stop, position + first_row // HEADS.sharers + 1) - start
            num_tiles, num_whole = gl.cdiv(stop - start, BLOCK_N), seen_by_all // BLOCK_N
            if HEADS.chunk:  # the later rows may lie in the next chunk
                num_whole = gl.where(stop - start > HEADS.chunk, 0, num_whole)
            first_row += HALF * _ROWS
            rows = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, by_key))
            last_keys = gl.minimum(position + rows // HEADS.sharers, stop - 1) - start
            peak = gl.full((_ROWS,), _LOW, gl.float32, gl.SliceLayout(1, by_key))
            total = gl.zeros((_ROWS, BLOCK_D), gl.float32, by_channel)

            q, first_keys = _take(queries, num_queries), _take(keys, count).permute((1, 0))
            scores = hopper.warpgroup_mma(q, first_keys, nothing, use_acc=False)
            _free(keys, count)
            scores = _masked(scores, last_keys, (num_tiles - 1) * BLOCK_N, HEADS)
            scores, decay, peak = _softmax(scores, peak, scale)
            mass, pairs = gl.sum(scores, 1), _packed(scores, q.dtype)
            done = 1
            for MASKED in gl.static_range(1, -1, -1):
                end = num_tiles - num_whole if MASKED else num_tiles
                for index in range(done, end):
                    weights = gl.convert_layout(_unpacked(pairs, q.dtype), operand)
                    k = _take(keys, count + 1).permute((1, 0))
                    next_scores = hopper.warpgroup_mma(q, k, nothing, use_acc=False, is_async=True)
                    total *= _by_row(decay, by_channel)
                    v = _take(values, count)
                    next_total = hopper.warpgroup_mma(weights, v, total, is_async=True)
                    scores = hopper.warpgroup_mma_wait(1, (next_scores,))
                    _free(keys, count + 1)
                    if MASKED:
                        scores = _masked(
                            scores, last_keys, (num_tiles - 1 - index) * BLOCK_N, HEADS
                        )
                    scores, decay, peak = _softmax(scores, peak, scale)
                    mass = mass * decay + gl.sum(scores, 1)
                    _take(values, count)  # a branch, which the assembler moves no wait above
                    total, scores, mass = hopper.warpgroup_mma_wait(0, (next_total, scores, mass))
                    _free(values, count)
                    pairs = _packed(scores, q.dtype)
                    count += 1
                done = gl.maximum(done, end)
            _free(queries, num_queries)
            total *= _by_row(decay, by_channel)
            weights = gl.convert_layout(_unpacked(pairs, q.dtype), operand)
            total = hopper.warpgroup_mma(weights, _take(values, count), total)
            _free(values, count)
            num_queries, count = num_queries + 2, count + 1

            if HEADS.has_sinks:  # of a context's parts, the first has them
                sinks = gl.load(outputs[3] + kv_head * HEADS.sharers + rows % HEADS.sharers)
                sinks = gl.where(gl.load(task + 5) <= 0, sinks * _LOG2_E, _LOW)
                new_peak = gl.maximum(peak, sinks)
                decay = gl.exp2(peak - new_peak)
                mass, peak = mass * decay + gl.exp2(sinks - new_peak), new_peak
                total *= _by_row(decay / mass, by_channel)
            else:
                total *= _by_row(1 / mass, by_channel)
            log_mass = peak + gl.log2(mass)
            _store(outputs, total, log_mass, task, lanes, kv_head, first_row, num_rows, HEADS)


@gluon.jit
def _masked(scores, last_keys, first, HEADS: gl.constexpr):
    """`last_keys` and the tile's `first` key count from the item's start."""
    if HEADS.chunk:  # a tile lies in one chunk
        last_keys = gl.where(last_keys // HEADS.chunk == first // HEADS.chunk, last_keys, -1)
    last_keys -= first
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(keys[None, :] <= last_keys[:, None], scores, float("-inf"))


@gluon.jit
def _softmax(scores, peak, scale):
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak), new_peak


@gluon.jit
def _packed(x, dtype: gl.constexpr):
    """Rounded, two to a word. LLVM would split 16-bit values to carry them round a loop."""
    PAIR: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    ASM: gl.constexpr = "cvt.rn." + PAIR + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ASM, "=r,=r,r,r", [x], gl.int32, is_pure=True, pack=2)


@gluon.jit
def _unpacked(pairs, dtype: gl.constexpr):
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [pairs], dtype.value, is_pure=True, pack=2
    )


@gluon.jit
def _by_row(column, layout: gl.constexpr):
    return gl.convert_layout(column, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]


@gluon.jit
def _store(
    outputs, total, log_mass, task, lanes, kv_head, first_row, num_rows, HEADS: gl.constexpr
):
    out, parts, log_masses = outputs[0], outputs[1], outputs[2]
    layout: gl.constexpr = total.type.layout
    part = gl.load(task + 5)
    rows = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, layout))
    channels = gl.arange(0, total.shape[1], gl.SliceLayout(0, layout))[None, :]
    is_row, rows = rows < num_rows, gl.minimum(rows, num_rows - 1)
    mask = is_row[:, None] & (channels < HEADS.dim)
    if part < 0:
        at = _place(lanes, rows, kv_head, 0, 0, HEADS)
        gl.store(out + at[:, None] * HEADS.dim + channels, total.to(out.dtype.element_ty), mask)
    else:
        at = _place(lanes, rows, kv_head, 2, part, HEADS)
        gl.store(parts + at[:, None] * HEADS.dim + channels, total, mask)
        gl.store(log_masses + at, gl.convert_layout(log_mass, rows.type.layout), is_row)
