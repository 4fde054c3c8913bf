"""Which tokens of `Batch.state_table` a program of a recurrent op takes."""

import triton
import triton.language as tl

FEW_TOKENS = 32
"""A step of so few is likelier drafts than a prompt, and loses little if it is a prompt."""
_SEARCHED_AT_ONCE = tl.constexpr(256)


@triton.jit
def sequence_at(table, seq):
    """Its start, its stop, and the slots that it reads and writes."""
    row = table + 4 * seq
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def find_run(table, num_seqs, RUN: tl.constexpr, SHORTEST: tl.constexpr):
    """The sequences of `SHORTEST` tokens or more are cut into runs, and a program takes one.

    Returns its sequence, or `num_seqs` if none is left for it, and the run's offset in that.
    """
    seq, first_run, num_runs = 0, 0, 0
    for first in range(0, num_seqs, _SEARCHED_AT_ONCE):
        seqs = first + tl.arange(0, _SEARCHED_AT_ONCE)
        rows, is_seq = table + 4 * seqs, seqs < num_seqs
        lengths = tl.load(rows + 1, is_seq, 0) - tl.load(rows, is_seq, 0)
        counts = tl.where(lengths >= SHORTEST, tl.cdiv(lengths, RUN), 0)
        is_before = is_seq & (num_runs + tl.cumsum(counts) <= tl.program_id(0))
        seq += tl.sum(is_before.to(tl.int32))
        first_run += tl.sum(tl.where(is_before, counts, 0))
        num_runs += tl.sum(counts)
    return seq, (tl.program_id(0) - first_run) * RUN
