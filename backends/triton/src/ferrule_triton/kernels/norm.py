"""Adding a branch to the residual stream, and normalising it for the next."""

import triton
import triton.language as tl
from torch import Tensor

from ferrule.backend import Norm

from ..chip import Launcher, power_of_two
from .chain import start_next, wait_for_inputs
from .fp8 import Rows, store_row
from .product import sum_terms


def add_and_normalise(
    launch: Launcher,
    stream: Tensor,
    terms: Tensor | None,
    norm: Norm,
    *,
    add_last: bool = False,
    fp8: bool = False,
) -> Rows:
    """Adds `terms` to `stream` in place. With `add_last`, the norm is of the stream before that."""
    num_rows, size = stream.shape
    out, block = Rows.empty_like(stream, fp8=fp8), power_of_two(size)
    num_terms = 0 if terms is None else len(terms)
    launch(
        _add_and_normalise,
        (num_rows,),
        stream,
        terms,
        norm.weight,
        norm.bias,
        *out,
        norm.spec.eps,
        SIZE=size,
        NUM_TERMS=num_terms,
        CENTRED=norm.spec.kind == "layer",
        ADD_LAST=add_last,
        BLOCK=block,
        num_warps=min(max(block // (256 if num_terms > 1 else 512), 1), 16),
    )
    return out


@triton.jit
def _add_and_normalise(
    stream,
    terms,
    weight,
    bias,
    out,
    out_scales,
    eps,
    SIZE: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    CENTRED: tl.constexpr,
    ADD_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    start_next(CHAINED)
    columns = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    gain = tl.load(weight + columns, mask).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + columns, mask).to(tl.float32)
    wait_for_inputs(CHAINED)

    x = tl.load(stream + at, mask, other=0.0).to(tl.float32)
    if NUM_TERMS:
        total = x + sum_terms(terms + at, mask, tl.num_programs(0) * SIZE, NUM_TERMS)
        tl.store(stream + at, total, mask)
        if not ADD_LAST:
            x = total
    if CENTRED:
        x = tl.where(mask, x - tl.sum(x) / SIZE, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain
    if bias is not None:
        y += shift
    store_row(out + at, out_scales, y, mask)
