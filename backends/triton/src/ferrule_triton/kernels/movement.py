"""Copies of rows. PyTorch's take few rows one after another, and break a chain of launches."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..chip import Launcher, cdiv
from .chain import start_next, wait_for_inputs

MAX_PARTS = 3
_BLOCK = 2048


def gather(
    launch: Launcher,
    parts: Sequence[Tensor],
    rows: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Those `rows` of the parts, side by side. A part may be some columns of a wider tensor."""
    shape = len(parts[0] if rows is None else rows), sum(part.shape[1] for part in parts)
    out = parts[0].new_empty(shape, dtype=dtype)
    _copy(launch, len(out), parts, rows, out, None)
    return out


def scatter(launch: Launcher, x: Tensor, out: Tensor, rows: Tensor) -> None:
    """`out[rows] = x`."""
    _copy(launch, len(x), [x], None, out, rows)


def _copy(
    launch: Launcher,
    num_rows: int,
    parts: Sequence[Tensor],
    sources: Tensor | None,
    out: Tensor,
    targets: Tensor | None,
) -> None:
    assert all(part.stride(1) == 1 or part.shape[1] == 1 for part in parts)
    described = [each for part in parts for each in (part, part.shape[1], part.stride(0))]
    launch(
        _copy_rows,
        (num_rows, cdiv(max(part.shape[1] for part in parts), _BLOCK)),
        *described,
        *(None, 0, 0) * (MAX_PARTS - len(parts)),
        *(sources, out, out.stride(0), targets),
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=["sources", "targets"])
def _copy_rows(
    a,
    a_width,
    a_stride,
    b,
    b_width,
    b_stride,
    c,
    c_width,
    c_stride,
    sources,
    out,
    out_stride,
    targets,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes the same columns of each part."""
    start_next(CHAINED)
    wait_for_inputs(CHAINED)
    source, target = tl.program_id(0), tl.program_id(0)
    if sources is not None:
        source = tl.load(sources + source)
    if targets is not None:
        target = tl.load(targets + target)
    source, row = source.to(tl.int64), out + target.to(tl.int64) * out_stride
    _copy_columns(a + source * a_stride, row, a_width, BLOCK)
    if b is not None:
        _copy_columns(b + source * b_stride, row + a_width, b_width, BLOCK)
    if c is not None:
        _copy_columns(c + source * c_stride, row + a_width + b_width, c_width, BLOCK)


@triton.jit
def _copy_columns(source, target, width, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + columns, tl.load(source + columns, columns < width), columns < width)
