"""The MLP's activation. A gate lies next to the value that it scales."""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import MLPSpec

from ..chip import Launcher, cdiv
from .chain import start_next, wait_for_inputs

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid")
_BLOCK = 2048


def activate(launch: Launcher, x: Tensor, spec: MLPSpec) -> Tensor:
    num_rows, width = x.shape
    out = x.new_empty(num_rows, width // 2) if spec.gated else x
    launch(
        _activate_rows,
        (num_rows * cdiv(width, _BLOCK),),
        x,
        out,
        WIDTH=width,
        ACTIVATION=spec.activation,
        GATED=spec.gated,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _activate_rows(
    x,
    out,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    SHRINK: tl.constexpr = 2 if GATED else 1
    NUM_BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, block = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64), tl.program_id(0) % NUM_BLOCKS
    start_next(CHAINED)
    wait_for_inputs(CHAINED)
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0.0)
    tile = activate_tile(tile.to(tl.float32), ACTIVATION, GATED)
    columns = block * (BLOCK // SHRINK) + tl.arange(0, BLOCK // SHRINK)[None, :]
    tl.store(out + row * (WIDTH // SHRINK) + columns, tile, columns < WIDTH // SHRINK)


@triton.jit
def activate_tile(x, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    if GATED:
        x, up = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    x = activated(x, ACTIVATION)
    return x * up if GATED else x


@triton.jit
def finish_expert(
    x, share, bias, ACTIVATION: tl.constexpr, GATED: tl.constexpr, SPEC: tl.constexpr
):
    """What follows the first matmul of an `ExpertMLPSpec`, or with no `ACTIVATION` its second."""
    if ACTIVATION is not None and SPEC.scales_input:
        x *= share
    if bias is not None:
        x += bias.to(tl.float32)
    if GATED:
        x = _gate_tile(x, ACTIVATION, SPEC.limit, SPEC.alpha, SPEC.up_offset)
    elif ACTIVATION is not None:
        x = activated(x, ACTIVATION)
    elif SPEC.scales_input:
        x = tl.where(share == 0, 0.0, x)
    else:
        x *= share
    return x


@triton.jit
def _gate_tile(
    x, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr
):
    """As `ExpertMLPSpec` defines it. NaN passes the limit."""
    gate, up = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if ALPHA == 1:
        gate = activated(gate, ACTIVATION)
    else:
        gate = activated(ALPHA * gate, ACTIVATION) * (1 / ALPHA)
    return gate * up if UP_OFFSET == 0 else gate * (up + UP_OFFSET)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit
def tanh(x):
    """The series serves near zero, where the quotient would cancel."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp(2 * x)))
