"""Moving the recurrent states on by the part of each draft that was accepted."""

from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from ferrule.backend.layout import SPARE_BLOCK, chunk_layout
from ferrule.backend.shapes import Shape
from ferrule.worker.protocol import Step, WorkerInfo, replay_bucket

from ..cache.state_slots import StateSlots
from ..sequences import RunningBatch


class _Chunk(NamedTuple):
    row: int
    source_rows: list[int]
    stop: int


def replay_steps(
    info: WorkerInfo, batch: RunningBatch, states: StateSlots, bucket: Shape, kept: dict[int, int]
) -> Iterator[Step]:
    """For a step in `bucket`, of whose drafts so many tokens are `kept`, by row.

    A draft that is kept whole has left the right state in its trial slot. Any other is replayed, in
    two chunks if a snapshot is due on the way. So there are at most two steps.
    """
    whole = {row for row, count in kept.items() if count > len(batch.loans[row])}
    for row in kept.keys() - whole:
        states.discard_trial(row)
    chunks = [_chunks(batch, states, row, count, row in whole) for row, count in kept.items()]
    for together in zip_longest(*chunks):
        yield _step(info, states, bucket, list(filter(None, together)))
    for row in whole:
        states.adopt_trial(row)


def _chunks(
    batch: RunningBatch, states: StateSlots, row: int, count: int, is_whole: bool
) -> list[_Chunk]:
    start, sampler_rows = int(batch.num_computed[row]), [row, *batch.loans[row]]
    ends = {start, states.last_snapshot_within(row, start, start + count)}
    if not is_whole:
        ends.add(start + count)
    return [_Chunk(row, sampler_rows[a - start : b - start], b) for a, b in pairwise(sorted(ends))]


def _step(info: WorkerInfo, states: StateSlots, bucket: Shape, chunks: list[_Chunk]) -> Step:
    rows, sources, stops = zip(*chunks, strict=True)
    slots = states.advance(np.array(rows), np.array(stops, np.int32))
    before, beside = ([], []) if states.host is None else states.take_copies(slots)
    bucket, none = replay_bucket(bucket, info.limits, info.block_size), np.empty(0, np.int32)
    counts = np.array(list(map(len, sources)), np.int32)
    tables = np.full((info.num_groups, len(rows), bucket.max_seq_blocks), SPARE_BLOCK, np.int32)
    return Step(
        graph="replay",
        layout=chunk_layout(bucket, info.block_size, 0 * counts, counts, tables),
        token_ids=np.zeros(counts.sum(), np.int32),
        logit_indices=none,
        num_logprobs=none,
        sample_rows=none,
        targets=none,
        source_rows=np.concatenate(sources, dtype=np.int32),
        state_slots=slots,
        copies_before=before,
        copies_beside=beside,
    )
