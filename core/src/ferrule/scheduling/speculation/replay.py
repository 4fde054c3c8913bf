"""What runs after a draft: its acceptance on the device, and the replay of recurrent layers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from ferrule.backend.layout import SPARE_BLOCK, Ints, chunk_layout
from ferrule.backend.shapes import Shape
from ferrule.worker.protocol import Lags, PageCopies, Step, WorkerInfo, replay_bucket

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
    if info.drops_trials:
        whole.clear()
    for row in kept.keys() - whole:
        states.discard_trial(row)
    chunks = [_chunks(batch, states, row, count, row in whole) for row, count in kept.items()]
    for together in zip_longest(*chunks):
        rows, sources, stops = zip(*filter(None, together), strict=True)
        slots = states.advance(np.array(rows), np.array(stops, np.int32))
        yield _step(info, states, bucket, list(sources), slots)
    for row in whole:
        states.adopt_trial(row)


def accept_steps(
    info: WorkerInfo, batch: RunningBatch, states: StateSlots | None, bucket: Shape
) -> Iterator[Step]:
    """For the drafts of a step in `bucket` that is still in flight: the device does the counting.

    A snapshot that is due within a draft is taken first, in case the draft is accepted that far.
    """
    rows, slots = np.array(list(batch.loans)), None
    sources = [[row, *loan] for row, loan in batch.loans.items()]
    if states:
        heads, pairs = [], []
        for row, own in zip(batch.loans, sources, strict=True):
            start = int(batch.num_computed[row])
            stop = states.last_snapshot_within(row, start, start + len(own))
            if stop > start and (pair := states.try_snapshot(row, stop)):
                heads.append(own[: stop - start])
                pairs.append(pair)
            states.discard_trial(row)
        if heads:
            yield _step(info, states, bucket, heads, np.array(pairs, np.int32))
        slots = states.advance(rows, np.zeros(len(rows), np.int32))
    step = _step(info, states, bucket, sources, slots)
    lags = Lags(rows.astype(np.int32), step.layout.query_lens - 1)
    yield replace(step, graph="accept", lags=lags)


def _chunks(
    batch: RunningBatch, states: StateSlots, row: int, count: int, is_whole: bool
) -> list[_Chunk]:
    start, sampler_rows = int(batch.num_computed[row]), [row, *batch.loans[row]]
    ends = {start, states.last_snapshot_within(row, start, start + count)}
    if not is_whole:
        ends.add(start + count)
    return [_Chunk(row, sampler_rows[a - start : b - start], b) for a, b in pairwise(sorted(ends))]


def _step(
    info: WorkerInfo,
    states: StateSlots | None,
    bucket: Shape,
    sources: list[list[int]],
    slots: Ints | None,
) -> Step:
    """Each sequence brings the tokens that were kept in these rows of the sampler."""
    before: list[PageCopies] = []
    beside: list[PageCopies] = []
    if states and states.host is not None and slots is not None:
        before, beside = states.take_copies(slots)
    bucket = replay_bucket(bucket, info.limits, info.block_size, info.max_replay_len)
    counts, none = np.array(list(map(len, sources)), np.int32), np.empty(0, np.int32)
    tables = np.full((info.num_groups, len(counts), bucket.max_seq_blocks), SPARE_BLOCK, np.int32)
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
