"""Adding a branch to the residual stream, and normalising it for the next."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Norm

from ..chip import Launcher, cdiv, power_of_two
from .chain import start_next, wait_for_inputs
from .fp8 import Rows, store_row
from .product import sum_terms


def add_and_normalise(
    launch: Launcher,
    stream: Tensor,
    terms: Tensor | None,
    norm: Norm | None,
    *,
    terms_norm: Norm | None = None,
    scale: float | None = None,
    gates: Tensor | None = None,
    others: Tensor | None = None,
    add_last: bool = False,
    fp8: bool = False,
) -> Rows:
    """Adds `terms_norm(terms) * scale * gates` and `others` to `stream` in place, and normalises.

    `terms` and `others` are partial sums, and `gates` has one value a row. Each may be None.
    With `add_last`, the norm is of the stream before that. With no norm, the result is `stream`.
    """
    num_rows, size = stream.shape
    out, block = Rows.empty_like(stream, fp8=fp8) if norm else Rows(stream), power_of_two(size)
    weight, bias, eps = norm_arguments(norm)
    num_terms = 0 if terms is None else len(terms)
    launch(
        _add_and_normalise,
        (num_rows,),
        stream,
        terms,
        weight,
        bias,
        *out,
        eps,
        *norm_arguments(terms_norm),
        scale,
        gates,
        others,
        SIZE=size,
        NUM_TERMS=num_terms,
        NUM_OTHERS=0 if others is None else len(others),
        CENTRED=is_centred(norm),
        TERMS_CENTRED=is_centred(terms_norm),
        ADD_LAST=add_last,
        BLOCK=block,
        num_warps=min(max(block // (256 if num_terms > 1 else 512), 1), 16),
    )
    return out


def add_terms(launch: Launcher, terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Their sum, taken in order."""
    if len(terms) == 1:
        return terms[0]
    out = torch.empty_like(terms[0], dtype=dtype)
    num_rows, size = out.shape
    grid = num_rows, cdiv(size, 1024)
    launch(_add_terms, grid, terms, out, SIZE=size, NUM_TERMS=len(terms), BLOCK=1024)
    return out


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float | None]:
    return (None, None, None) if norm is None else (norm.weight, norm.bias, norm.spec.eps)


def is_centred(norm: Norm | None) -> bool:
    return norm is not None and norm.spec.kind == "layer"


@triton.jit
def _add_and_normalise(
    stream,
    terms,
    weight,
    bias,
    out,
    out_scales,
    eps,
    terms_weight,
    terms_bias,
    terms_eps,
    scale,
    gates,
    others,
    SIZE: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    NUM_OTHERS: tl.constexpr,
    CENTRED: tl.constexpr,
    TERMS_CENTRED: tl.constexpr,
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

    x = tl.load(stream + at, mask, other=0.0).to(tl.float32)
    total = x
    if NUM_OTHERS:
        total += sum_terms(others + at, mask, tl.num_programs(0) * SIZE, NUM_OTHERS)
    if NUM_TERMS:
        branch = sum_terms(terms + at, mask, tl.num_programs(0) * SIZE, NUM_TERMS)
        if terms_weight is not None:
            branch = _standardise(branch, mask, terms_eps, SIZE, TERMS_CENTRED)
            branch *= tl.load(terms_weight + columns, mask, 0.0).to(tl.float32)
            if terms_bias is not None:
                branch += tl.load(terms_bias + columns, mask, 0.0).to(tl.float32)
        if scale is not None:
            branch *= scale
        if gates is not None:
            branch *= tl.load(gates + tl.program_id(0)).to(tl.float32)
        total += branch
    if NUM_TERMS or NUM_OTHERS:
        tl.store(stream + at, total, mask)
        if not ADD_LAST:
            x = total
    if weight is not None:
        y = _standardise(x, mask, eps, SIZE, CENTRED) * gain
        if bias is not None:
            y += shift
        store_row(out + at, out_scales, y, mask)


@triton.jit
def _standardise(x, mask, eps, SIZE: tl.constexpr, CENTRED: tl.constexpr):
    if CENTRED:
        x = tl.where(mask, x - tl.sum(x) / SIZE, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + eps)


@triton.jit
def _add_terms(
    terms,
    out,
    SIZE: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    wait_for_inputs(CHAINED)
    tl.store(out + at, sum_terms(terms + at, mask, tl.num_programs(0) * SIZE, NUM_TERMS), mask)
