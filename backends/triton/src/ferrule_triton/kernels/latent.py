"""What latent attention needs around `attend`: a matmul for each head, and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Norm

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs
from .matmul import MatmulTile
from .norm import norm_arguments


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
    launch(
        _multiply_heads,
        (cdiv(num_rows, tile.rows) * cdiv(width, tile.columns), num_heads),
        x,
        weight,
        out,
        num_rows,
        STRIDE=x.stride(0),
        NUM_HEADS=num_heads,
        HEAD_STRIDE=head_stride,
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


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_heads(
    x,
    weight,
    out,
    num_rows,
    STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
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
    at = (rows[:, None] * NUM_HEADS + head) * HEAD_STRIDE + columns[None, :]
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
