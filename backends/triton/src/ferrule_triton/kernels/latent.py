"""What latent attention needs around `attend`: a matmul for each head, the cache write, and
the expansion of latents into keys and values."""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import LatentAttend, Norm

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs
from .gemv import multiply_vector
from .matmul import MatmulTile
from .norm import norm_arguments

_EXPANSION = MatmulTile(128, 128, 64, num_stages=3, num_warps=8)


def multiply_heads(
    launch: Launcher,
    tile: MatmulTile,
    x: Tensor,  # [num_rows, num_heads * depth], perhaps some columns of a wider tensor
    weight: Tensor,  # [num_heads * width, depth]
    out: Tensor,  # [num_rows, num_heads, at least width]
) -> None:
    """Each head of `x` times its own matrix, into the start of that head of `out`."""
    num_rows, num_heads, head_stride = out.shape
    width, depth = len(weight) // num_heads, weight.shape[1]
    if tile.rows == 1:
        launch(
            multiply_vector,
            (cdiv(width, tile.columns), num_heads),
            *(x, weight, None, out, width, depth),
            ACTIVATION=None,
            GATED=False,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            HEAD_STRIDE=head_stride,
            num_warps=tile.num_warps,
        )
        return
    launch(
        _multiply_heads,
        (cdiv(num_rows, tile.rows) * cdiv(width, tile.columns), num_heads),
        x,
        weight,
        out,
        num_rows,
        head_stride,
        STRIDE=x.stride(0),
        NUM_HEADS=num_heads,
        WIDTH=width,
        DEPTH=depth,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


def store_latent(
    launch: Launcher,
    latent: Tensor,
    rotary_key: Tensor,
    slots: Tensor,
    cache: Tensor,  # [num_blocks, 1, 1, block_size, latent_dim + rotary_dim]
    *,
    norm: Norm | None = None,
    cos_sin: Tensor | None = None,
    rotary_rows: Tensor | None = None,
    rotary_query: Tensor | None = None,
    query: Tensor | None = None,
) -> None:
    """Stores the latent, after an RMS `norm`, and the rotated key.

    `rotary_query` is rotated into the end of each head of `query`, [num_tokens, num_heads, size].
    The inputs may be some columns of wider tensors.
    """
    (num_tokens, latent_dim), rotary_dim = latent.shape, rotary_key.shape[1]
    num_heads = 0 if query is None else query.shape[1]
    gain, _, eps = norm_arguments(norm)
    launch(
        _store_latent,
        (num_tokens,),
        latent,
        rotary_key,
        rotary_query,
        gain,
        eps,
        cos_sin,
        rotary_rows,
        slots,
        cache,
        query,
        LATENT_STRIDE=latent.stride(0),
        KEY_STRIDE=rotary_key.stride(0),
        QUERY_STRIDE=0 if rotary_query is None else rotary_query.stride(0),
        NUM_HEADS=num_heads,
        LATENT_DIM=latent_dim,
        ROTARY_DIM=rotary_dim,
        HALF=0 if cos_sin is None else cos_sin.shape[1] // 2,
        BLOCK_SIZE=cache.shape[3],
        BLOCK_STRIDE=cache.stride(0),
        BLOCK_H=power_of_two(num_heads),
        BLOCK_L=power_of_two(latent_dim),
        BLOCK_R=power_of_two(rotary_dim),
    )


def expand_latents(launch: Launcher, op: LatentAttend, cache: Tensor, blocks: Tensor) -> Tensor:
    """A cache of each head's keys and values, with a block for each of `blocks`.

    Those end at the first spare one. A value is followed by anything, up to a key's size.
    """
    spec, tile, block_size = op.spec, _EXPANSION, cache.shape[3]
    size = spec.key_dim + spec.rotary_dim
    out = cache.new_empty(len(blocks), spec.num_heads, 2, block_size, size)
    for is_key, weight, width in ((True, op.key_up, size), (False, op.value_up, spec.value_dim)):
        launch(
            _expand_latents,
            (cdiv(width, tile.columns), spec.num_heads, cdiv(len(blocks) * block_size, tile.rows)),
            *(cache, blocks, len(blocks), weight.data, out),
            IS_KEY=is_key,
            NUM_GROUPS=blocks.stride(0),
            LATENT_DIM=spec.latent_dim,
            ROTARY_DIM=spec.rotary_dim,
            WIDTH=spec.key_dim if is_key else spec.value_dim,
            SIZE=size,
            BLOCK_SIZE=block_size,
            BLOCK_STRIDE=cache.stride(0),
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
    return out


@triton.jit(do_not_specialize=["blocks", "num_blocks"])
def _expand_latents(
    cache,
    blocks,
    num_blocks,
    weight,
    out,
    IS_KEY: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    head, first_key = tl.program_id(1), tl.program_id(2) * BLOCK_M
    wait_for_inputs(CHAINED)
    if tl.load(blocks + first_key // BLOCK_SIZE * NUM_GROUPS) == 0:
        return
    keys = first_key + tl.arange(0, BLOCK_M)[:, None]
    entries, offsets = keys // BLOCK_SIZE, keys % BLOCK_SIZE
    sources = tl.load(blocks + entries * NUM_GROUPS, entries < num_blocks, 0).to(tl.int64)
    latents = cache + sources * BLOCK_STRIDE + offsets * (LATENT_DIM + ROTARY_DIM)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weight += head * LATENT_DIM * WIDTH
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, LATENT_DIM, BLOCK_K):
        steps = first + tl.arange(0, BLOCK_K)
        a = tl.load(latents + steps[None, :], steps[None, :] < LATENT_DIM, 0.0)
        at = steps[:, None] * WIDTH + columns if IS_KEY else columns * LATENT_DIM + steps[:, None]
        w = tl.load(weight + at, (steps[:, None] < LATENT_DIM) & (columns < WIDTH), 0.0)
        total = tl.dot(a, w, total)
    pages = (entries.to(tl.int64) * tl.num_programs(1) + head) * 2 + (0 if IS_KEY else 1)
    targets, is_held = out + (pages * BLOCK_SIZE + offsets) * SIZE + columns, entries < num_blocks
    tl.store(targets, total, is_held & (columns < WIDTH))
    if IS_KEY:
        is_rotary = is_held & (columns >= WIDTH) & (columns < SIZE)
        tl.store(targets, tl.load(latents + (LATENT_DIM - WIDTH) + columns, is_rotary), is_rotary)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_heads(
    x,
    weight,
    out,
    num_rows,
    head_stride,
    STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    start_next(CHAINED)
    head = tl.program_id(1)
    rows = (tl.program_id(0) // COLUMN_TILES * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    columns = tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    is_row, is_column = (rows < num_rows)[:, None], columns < WIDTH
    inputs = x + rows[:, None] * STRIDE + head * DEPTH
    weights = weight + (head * WIDTH + columns)[:, None] * DEPTH
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    wait_for_inputs(CHAINED)
    for first in range(0, DEPTH, BLOCK_K):
        steps = first + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(inputs + steps, is_row & (steps < DEPTH), other=0.0)
        w = tl.load(weights + steps, is_column[:, None] & (steps < DEPTH), other=0.0)
        total = tl.dot(a, w.T, total, input_precision="ieee")
    at = (rows[:, None] * NUM_HEADS + head) * head_stride + columns[None, :]
    tl.store(out + at, total, is_row & is_column[None, :])


@triton.jit(do_not_specialize=["rotary_rows", "slots"])
def _store_latent(
    latent,
    rotary_key,
    rotary_query,
    gain,
    eps,
    cos_sin,
    rotary_rows,
    slots,
    cache,
    query,
    LATENT_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    CHAINED: tl.constexpr,
):
    KEY_DIM: tl.constexpr = LATENT_DIM + ROTARY_DIM
    start_next(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    stored = cache + slot // BLOCK_SIZE * BLOCK_STRIDE + slot % BLOCK_SIZE * KEY_DIM
    columns, channels = tl.arange(0, BLOCK_L), tl.arange(0, BLOCK_R)[None, :]
    is_column, is_channel = columns < LATENT_DIM, channels < ROTARY_DIM
    angles = cos_sin
    if HALF:
        angles = cos_sin + tl.load(rotary_rows + token).to(tl.int64) * (2 * HALF)
    wait_for_inputs(CHAINED)

    x = tl.load(latent + token * LATENT_STRIDE + columns, is_column, 0.0).to(tl.float32)
    if gain is not None:
        x *= tl.rsqrt(tl.sum(x * x) / LATENT_DIM + eps)
        x *= tl.load(gain + columns, is_column, 0.0).to(tl.float32)
    tl.store(stored + columns, x, is_column)
    key = _rotated(rotary_key + token * KEY_STRIDE, channels, is_channel, angles, HALF)
    tl.store(stored + LATENT_DIM + channels, key, is_channel)
    if NUM_HEADS:
        heads = tl.arange(0, BLOCK_H)[:, None]
        mask, sources = (heads < NUM_HEADS) & is_channel, token * QUERY_STRIDE + heads * ROTARY_DIM
        rotated = _rotated(rotary_query + sources, channels, mask, angles, HALF)
        tl.store(
            query + (token * NUM_HEADS + heads) * KEY_DIM + LATENT_DIM + channels, rotated, mask
        )


@triton.jit
def _rotated(heads, channels, mask, angles, HALF: tl.constexpr):
    x = tl.load(heads + channels, mask, 0.0).to(tl.float32)
    if HALF:
        is_first, rotates = channels < HALF, channels < 2 * HALF
        cos = tl.load(angles + channels % HALF, rotates, 1.0)
        sin = tl.load(angles + HALF + channels % HALF, rotates, 0.0)
        partners = heads + channels + tl.where(is_first, HALF, -HALF)
        partner = tl.load(partners, mask & rotates, 0.0).to(tl.float32)
        x = x * cos + tl.where(is_first, -partner, partner) * sin
    return x
