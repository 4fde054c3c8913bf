"""Rounding to e4m3: activations as the core's "fp8" format defines it, and the cache's scales."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..chip import Launcher, power_of_two
from .chain import start_next, wait_for_inputs

FP8 = torch.float8_e4m3fn
LARGEST = tl.constexpr(448.0)


class ScaledTensor(NamedTuple):
    """One side of a matmul."""

    values: Tensor
    scales: Tensor | None = None
    """[num_rows] float32, if the values are FP8."""

    @classmethod
    def empty_like(cls, x: Tensor, *, fp8: bool) -> "ScaledTensor":
        if not fp8:
            return cls(torch.empty_like(x))
        return cls(torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32))


def quantize(launch: Launcher, x: Tensor) -> ScaledTensor:
    out, size = ScaledTensor.empty_like(x, fp8=True), x.shape[1]
    block = power_of_two(size)
    num_warps = min(max(block // 512, 1), 16)
    launch(_quantize, (len(x),), x, *out, SIZE=size, BLOCK=block, num_warps=num_warps)
    return out


@triton.jit
def _quantize(x, out, scales, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    start_next(CHAINED)
    columns = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    wait_for_inputs(CHAINED)
    store_row(out + at, scales, tl.load(x + at, mask, other=0.0).to(tl.float32), mask)


@triton.jit
def store_row(pointers, scales, x, mask):
    """This program's row of a `ScaledTensor`."""
    if scales is not None:
        scale = tl.maximum(tl.max(tl.where(mask, tl.abs(x), 0.0)), 1e-20) / LARGEST
        tl.store(scales + tl.program_id(0), scale)
        x *= 1 / scale
    tl.store(pointers, x, mask)


@triton.jit
def cache_scales(pages, tokens, PAGE_VALUES: tl.constexpr):
    """Pointers to the float32 scales of a page's `tokens`. A scale is what `LARGEST` stands for."""
    return (pages + PAGE_VALUES).to(tl.pointer_type(tl.float32)) + tokens
