"""The kernels behind `DraftOps`.

Those that run between programs never start the next kernel early, as it may read the upload.
"""

import triton
import triton.language as tl

from .chain import start_next, wait_for_inputs


@triton.jit
def spread_logits(
    logits,
    columns,
    out,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start_next(CHAINED)
    at = tl.load(columns + ids, ids < VOCAB, WIDTH)
    wait_for_inputs(CHAINED)
    values = tl.load(logits + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * VOCAB + ids, tl.where(at < WIDTH, values, -float("inf")), ids < VOCAB)


@triton.jit(do_not_specialize=["drafts", "stride"])
def accept(
    drafts,
    stride,
    guesses,
    token_ids,
    hidden,
    lags,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program takes one sequence, and no two share a row."""
    wait_for_inputs(CHAINED)
    draft = drafts + tl.program_id(0) * stride
    num_guesses, own = tl.load(draft), tl.load(draft + 1)
    last, num_accepted = own, 0 * num_guesses
    for index in range(num_guesses):
        row = tl.load(draft + 2 + index)
        is_right = (num_accepted == index) & (tl.load(token_ids + last) == tl.load(guesses + row))
        last = tl.where(is_right, row, last)
        num_accepted += is_right.to(tl.int32)
    token_id = tl.load(token_ids + last)
    tl.debug_barrier()  # other threads read the token that is overwritten
    tl.store(token_ids + own, token_id)
    tl.store(lags + own, num_guesses - num_accepted)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        state = tl.load(hidden + last.to(tl.int64) * WIDTH + columns, columns < WIDTH)
        tl.store(hidden + own.to(tl.int64) * WIDTH + columns, state, columns < WIDTH)


@triton.jit(do_not_specialize=["upload", "start", "num_cells", "num_lags"])
def pick(upload, start, num_cells, num_lags, lags, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    at, table = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), upload + start
    mask = at < num_cells
    wait_for_inputs(CHAINED)
    cells, rows = tl.load(table + at, mask, 0), tl.load(table + num_cells + at, mask, 0)
    cases = at * num_lags + tl.load(lags + rows, mask, 0)
    tl.store(upload + cells, tl.load(table + 2 * num_cells + cases, mask, 0), mask)
