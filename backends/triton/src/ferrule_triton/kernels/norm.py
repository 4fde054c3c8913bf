"""Adding a branch to the residual stream, and normalising it for the next."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Norm

from ..chip import Launcher, cdiv, power_of_two
from .activation import activated
from .chain import start_next, wait_for_inputs
from .fp8 import ScaledTensor, store_row
from .matmul import sum_partials

_CHANNELS_OF_A_PROGRAM = 1024  # with fewer, starting programs takes longer than their work


def add_and_normalise(
    launch: Launcher,
    stream: Tensor,
    partials: Tensor | None,
    norm: Norm | None,
    *,
    branch_norm: Norm | None = None,
    scale: float | None = None,
    gates: Tensor | None = None,
    others: Tensor | None = None,
    stream_gain: Tensor | None = None,
    add_last: bool = False,
    fp8: bool = False,
) -> ScaledTensor:
    """Adds `branch_norm(partials) * scale * gates` and `others` to `stream`, and normalises it.

    The sum is in place. `others` are partial sums too, and `gates` has one value a row.
    `stream_gain` is one factor for all of the sum. If nothing changes `stream`, it may be some
    columns of a wider tensor.
    With `add_last`, the norm is of the stream before that. With no norm, the result is `stream`.
    """
    num_rows, size = stream.shape
    out, block = (
        ScaledTensor.empty_like(stream, fp8=fp8) if norm else ScaledTensor(stream),
        power_of_two(size),
    )
    weight, bias, eps = norm_arguments(norm)
    num_partials = 0 if partials is None else len(partials)
    launch(
        _add_and_normalise,
        (num_rows,),
        stream,
        partials,
        weight,
        bias,
        *out,
        eps,
        *norm_arguments(branch_norm),
        scale,
        gates,
        others,
        stream_gain,
        SIZE=size,
        GAP=stream.stride(0) - size,
        NUM_PARTIALS=num_partials,
        NUM_OTHERS=0 if others is None else len(others),
        CENTRED=is_centred(norm),
        BRANCH_CENTRED=is_centred(branch_norm),
        ADD_LAST=add_last,
        BLOCK=block,
        num_warps=min(max(block // (256 if num_partials > 1 else 512), 1), 16),
    )
    return out


def normalise_groups(
    launch: Launcher,
    norm: Norm,
    x: Tensor,
    gates: Tensor | None = None,
    *,
    activation: str | None = None,
    gates_last: bool = False,
) -> Tensor:
    """`norm(x * activation(gates))`, or with `gates_last`, `norm(x) * activation(gates)`.

    Either input may be some columns of a wider tensor.
    """
    out, (num_rows, width), size = x.new_empty(x.shape), x.shape, norm.spec.size
    block = power_of_two(size)
    groups = min(max(_CHANNELS_OF_A_PROGRAM // block, 1), power_of_two(width // size))
    launch(
        _normalise_groups,
        (num_rows, cdiv(width // size, groups)),
        x,
        gates,
        out,
        *norm_arguments(norm),
        SIZE=size,
        WIDTH=width,
        STRIDE=x.stride(0),
        GATES_STRIDE=None if gates is None else gates.stride(0),
        ACTIVATION=activation,
        GATES_LAST=gates_last,
        SHARES_WEIGHTS=norm.spec.num_groups == 1,
        CENTRED=is_centred(norm),
        BLOCK_G=groups,
        BLOCK=block,
        num_warps=min(max(groups * block // 256, 1), 16),
    )
    return out


def add_partials(launch: Launcher, partials: Tensor, dtype: torch.dtype) -> Tensor:
    """Their sum, taken in order."""
    if len(partials) == 1:
        return partials[0]
    out = torch.empty_like(partials[0], dtype=dtype)
    num_rows, size = out.shape
    grid = num_rows, cdiv(size, 1024)
    launch(_add_partials, grid, partials, out, SIZE=size, NUM_PARTIALS=len(partials), BLOCK=1024)
    return out


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float | None]:
    return (None, None, None) if norm is None else (norm.weight, norm.bias, norm.spec.eps)


def is_centred(norm: Norm | None) -> bool:
    return norm is not None and norm.spec.kind == "layer"


@triton.jit
def _add_and_normalise(
    stream,
    partials,
    weight,
    bias,
    out,
    out_scales,
    eps,
    branch_weight,
    branch_bias,
    branch_eps,
    scale,
    gates,
    others,
    stream_gain,
    SIZE: tl.constexpr,
    GAP: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    NUM_OTHERS: tl.constexpr,
    CENTRED: tl.constexpr,
    BRANCH_CENTRED: tl.constexpr,
    ADD_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    columns = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    if weight is not None:
        gain = tl.load(weight + columns, mask).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + columns, mask).to(tl.float32)
    wait_for_inputs(CHAINED)

    if GAP:
        stream += tl.program_id(0).to(tl.int64) * GAP
    x = tl.load(stream + at, mask, other=0.0).to(tl.float32)
    total = x
    if NUM_OTHERS:
        total += sum_partials(others + at, mask, tl.num_programs(0) * SIZE, NUM_OTHERS)
    if NUM_PARTIALS:
        branch = sum_partials(partials + at, mask, tl.num_programs(0) * SIZE, NUM_PARTIALS)
        if branch_weight is not None:
            branch = _standardise(branch, mask, branch_eps, SIZE, BRANCH_CENTRED)
            branch *= tl.load(branch_weight + columns, mask, 0.0).to(tl.float32)
            if branch_bias is not None:
                branch += tl.load(branch_bias + columns, mask, 0.0).to(tl.float32)
        if scale is not None:
            branch *= scale
        if gates is not None:
            branch *= tl.load(gates + tl.program_id(0)).to(tl.float32)
        total += branch
    if stream_gain is not None:
        total *= tl.load(stream_gain)
    if NUM_PARTIALS or NUM_OTHERS or stream_gain is not None:
        tl.store(stream + at, total, mask)
        if not ADD_LAST:
            x = total
    if weight is not None:
        y = _standardise(x, mask, eps, SIZE, CENTRED) * gain
        if bias is not None:
            y += shift
        store_row(out + at, out_scales, y, mask)


@triton.jit
def _normalise_groups(
    x,
    gates,
    out,
    weight,
    bias,
    eps,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATES_LAST: tl.constexpr,
    SHARES_WEIGHTS: tl.constexpr,
    CENTRED: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    starts = (tl.program_id(1) * BLOCK_G + tl.arange(0, BLOCK_G)[:, None]) * SIZE
    columns, mask = starts + channels, (starts < WIDTH) & (channels < SIZE)
    own = tl.broadcast_to(channels, columns.shape) if SHARES_WEIGHTS else columns
    gain = tl.load(weight + own, mask, 0.0).to(tl.float32)
    wait_for_inputs(CHAINED)

    y = tl.load(x + row * STRIDE + columns, mask, 0.0).to(tl.float32)
    if gates is not None:
        gate = tl.load(gates + row * GATES_STRIDE + columns, mask, 0.0).to(tl.float32)
        gate = activated(gate, ACTIVATION)
        if not GATES_LAST:
            y *= gate
    y = _standardise(y, mask, eps, SIZE, CENTRED) * gain
    if bias is not None:
        y += tl.load(bias + own, mask, 0.0).to(tl.float32)
    if GATES_LAST:
        y *= gate
    tl.store(out + row * WIDTH + columns, y, mask)


@triton.jit
def _standardise(x, mask, eps, SIZE: tl.constexpr, CENTRED: tl.constexpr):
    if CENTRED:
        x = tl.where(mask, x - tl.sum(x, -1, keep_dims=True) / SIZE, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + eps)


@triton.jit
def _add_partials(
    partials,
    out,
    SIZE: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    wait_for_inputs(CHAINED)
    tl.store(
        out + at, sum_partials(partials + at, mask, tl.num_programs(0) * SIZE, NUM_PARTIALS), mask
    )
