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
    constant: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """One of `FUNCTIONS` or an activation, times `factors`, which may be one column wide."""
    out, (num_rows, width) = torch.empty_like(x, dtype=dtype), x.shape
    launch(
        _pointwise,
        (num_rows, cdiv(width, _BLOCK)),
        x,
        factors,
        out,
        FUNCTION=function,
        CONSTANT=constant,
        WIDTH=width,
        BY_ROW=factors is not None and factors.shape[1] < width,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _pointwise(
    x,
    factors,
    out,
    FUNCTION: tl.constexpr,
    CONSTANT: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = row * WIDTH + columns, columns < WIDTH
    start_next(CHAINED)
    wait_for_inputs(CHAINED)
    y = tl.load(x + at, mask, 0.0).to(tl.float32)
    if FUNCTION == "scale":
        y *= CONSTANT
    elif FUNCTION == "shift":
        y += CONSTANT
    elif FUNCTION == "soft_cap":
        y = CONSTANT * tanh(y / CONSTANT)
    elif FUNCTION == "at_most":
        y = tl.where(y > CONSTANT, CONSTANT, y)
    elif FUNCTION == "at_least":
        y = tl.where(y < CONSTANT, CONSTANT, y)
    else:
        y = activated(y, FUNCTION)
    if factors is not None:
        if BY_ROW:
            y *= tl.load(factors + row).to(tl.float32)
        else:
            y *= tl.load(factors + at, mask, 0.0).to(tl.float32)
    tl.store(out + at, y, mask)
