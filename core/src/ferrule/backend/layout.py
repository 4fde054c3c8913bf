"""Where a step's tokens lie, on the host: the input of `Attention.plan`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from .shapes import Shape

Ints = NDArray[np.int32]

SPARE_BLOCK = 0
"""The cache block that no sequence owns. Padding writes to it."""

SPARE_SLOT = 0
"""The slot of recurrent state that no sequence owns."""

NO_STATE = -1
"""In place of a slot to read, for a sequence that begins: its state is zeros."""

Plan = dict[str, Ints]
"""Arrays that ride in the step's one upload, and come back as tensors in `Batch.plan`.

Their shapes depend on the bucket alone, with one exception for kernels that take a pointer:
the last array, if it is flat, may be shorter than it was for that bucket at warm-up.
"""


class SharedPrefix(NamedTuple):
    seqs: NDArray[np.intp]
    num_blocks: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One step, unpadded. Each sequence brings at least one token.

    Attributes:
        query_starts: [num_seqs + 1] Sequence `s` has the tokens from `query_starts[s]` to the next
            start.
        seq_lens: [num_seqs] Tokens in each context, this step's included.
        positions: [num_tokens]
        slots: [num_groups, num_tokens] Where a token's key and value go: `block * block_size +
            offset`.
        block_tables: [num_groups, num_seqs, width] Any width from the longest context's to the
            bucket's. Entries past a context name some valid block. Those that a window has left
            repeat a later one.
    """

    bucket: Shape
    block_size: int
    query_starts: Ints
    seq_lens: Ints
    positions: Ints
    slots: Ints
    block_tables: Ints

    @property
    def query_lens(self) -> Ints:
        return self.query_starts[1:] - self.query_starts[:-1]

    def shared_prefixes(self, group: int = 0) -> list[SharedPrefix]:
        """Sets of sequences that begin with the same blocks, all before their own queries."""
        table = self.block_tables[group]
        num_past_blocks = (self.seq_lens - self.query_lens) // self.block_size
        is_whole = (self.block_tables[:, :, :1] != self.block_tables[:, :, 1:2]).all(axis=(0, 2))
        candidates = np.flatnonzero(num_past_blocks * is_whole)
        first_blocks = table[candidates, 0]
        blocks, num_readers = np.unique(first_blocks, return_counts=True)
        prefixes = []
        for block in blocks[num_readers > 1]:
            seqs = candidates[first_blocks == block]
            past = table[seqs, : num_past_blocks[seqs].min()]
            is_common = (past == past[0]).all(axis=0)
            prefixes.append(SharedPrefix(seqs, int(np.logical_and.accumulate(is_common).sum())))
        return prefixes


def chunk_layout(bucket: Shape, block_size: int, starts: Ints, stops: Ints, tables: Ints) -> Layout:
    """The step in which each sequence brings its tokens from `starts` up to `stops`."""
    query_lens = stops - starts
    query_starts = np.concatenate(([0], query_lens.cumsum()), dtype=np.int32)
    seqs = np.arange(len(starts)).repeat(query_lens)
    positions = np.arange(len(seqs), dtype=np.int32) + (starts - query_starts[:-1])[seqs]
    return Layout(
        bucket=bucket,
        block_size=block_size,
        query_starts=query_starts,
        seq_lens=stops,
        positions=positions,
        slots=tables[:, seqs, positions // block_size] * block_size + positions % block_size,
        block_tables=tables,
    )


def idle_layout(bucket: Shape, block_size: int, num_groups: int) -> Layout:
    """As many sequences and tokens as fit, with no past, all in the spare block."""
    num_seqs = min(bucket.num_seqs, bucket.num_tokens, bucket.num_blocks)
    max_blocks = min(bucket.max_seq_blocks, bucket.num_blocks // num_seqs)
    longest = min(bucket.max_query_len, max_blocks * block_size)
    extra = bucket.num_tokens - num_seqs - (longest - 1) * np.arange(num_seqs, dtype=np.int32)
    query_lens = 1 + extra.clip(0, longest - 1)
    # All entries are the same one, as the tables of the longest contexts would take gigabytes.
    spare = np.array(SPARE_BLOCK, np.int32)
    tables = as_strided(spare, (num_groups, num_seqs, bucket.max_seq_blocks), (0, 0, 0))
    return chunk_layout(bucket, block_size, 0 * query_lens, query_lens, tables)


def state_table(layout: Layout, state_slots: Ints) -> Ints:
    """`Batch.state_table`, given the slot that each sequence reads and the one that it writes."""
    table = np.column_stack((layout.query_starts[:-1], layout.query_starts[1:], state_slots))
    return padded(table, layout.bucket.num_seqs, 4)


def own_state_slots(layout: Layout, slots: Ints | int) -> Ints:
    """[num_seqs, 2] For sequences that each keep their state in one of `slots`."""
    writes = np.broadcast_to(slots, layout.seq_lens.shape)
    reads = np.where(layout.seq_lens > layout.query_lens, writes, NO_STATE)
    return np.stack((reads, writes), axis=1, dtype=np.int32)


def padded(array: NDArray[np.integer], *shape: int, fill: int = 0) -> Ints:
    """`array` as int32, in the leading corner of an array of `shape`."""
    if array.shape == shape:
        return array.astype(np.int32, copy=False)
    result = np.full(shape, fill, np.int32) if fill else np.zeros(shape, np.int32)  # it is lazy
    result[tuple(map(slice, array.shape))] = array
    return result
