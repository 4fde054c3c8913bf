"""The ops on single channels that no other kernel has taken in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..chip import Launcher, cdiv
from .activation import activated, tanh
from .chain import start_next, wait_for_inputs

FUNCTIONS = ("scale", "shift", "soft_cap", "at_most", "at_least")
_BLOCK = 2048


def pointwise(
    launch: Launcher,
    function: str,
    x: Tensor,
    factors: Tensor | None = None,
    *,
    constant: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """One of `FUNCTIONS` or an activation, times `factors`, which may be one column wide.

    Either input may be some columns of a wider tensor.
    """
    out, (num_rows, width) = x.new_empty(x.shape, dtype=dtype), x.shape
    launch(
        _pointwise,
        (num_rows, cdiv(width, _BLOCK)),
        x,
        factors,
        out,
        float(constant),
        FUNCTION=function,
        WIDTH=width,
        STRIDE=x.stride(0),
        FACTORS_STRIDE=None if factors is None else factors.stride(0),
        BY_ROW=factors is not None and factors.shape[1] < width,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _pointwise(
    x,
    factors,
    out,
    constant,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    FACTORS_STRIDE: tl.constexpr,
    BY_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    start_next(CHAINED)
    wait_for_inputs(CHAINED)
    y = tl.load(x + row * STRIDE + columns, mask, 0.0).to(tl.float32)
    if FUNCTION == "scale":
        y *= constant
    elif FUNCTION == "shift":
        y += constant
    elif FUNCTION == "soft_cap":
        y = constant * tanh(y / constant)
    elif FUNCTION == "at_most":
        y = tl.where(y > constant, constant, y)
    elif FUNCTION == "at_least":
        y = tl.where(y < constant, constant, y)
    else:
        y = activated(y, FUNCTION)
    if factors is not None:
        if BY_ROW:
            y *= tl.load(factors + row * FACTORS_STRIDE).to(tl.float32)
        else:
            y *= tl.load(factors + row * FACTORS_STRIDE + columns, mask, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, mask)
