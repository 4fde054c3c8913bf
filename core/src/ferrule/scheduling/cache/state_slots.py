"""The recurrent layers' states: a slot for each running sequence, and snapshots of prefixes.

A state cannot be cut back to a shorter prefix, so a prefix hits only where a snapshot was taken.
A snapshot is the output of a chunk that ends on a block boundary, written to a slot of its own.
Nothing changes it afterwards: the next chunk reads it, and writes the sequence's slot.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import NO_STATE, Ints
from ferrule.worker.protocol import MIN_SLOTS, PageCopies, WorkerInfo

from .block_manager import BlockHashes
from .block_pool import ON_HOST, BlockPool
from .host_tier import HostTier

Snapshots = dict[int, bytes]
"""The hash of each prefix to take one of, by its number of tokens, shortest first."""

_MIN_SAVED_TOKENS = 32  # a snapshot costs a slot and a step, so it must save at least so many
_MAX_SAVED_AHEAD = 8  # few steps evict more snapshots than this
_NEVER = np.iinfo(np.int32).max


class StateSlots:
    """Snapshots of a prompt are published as they are scheduled, and are readable a step later.

    With `follows_output`, a row also keeps one of its last generated block, and publishes that
    when it leaves. Its own slot is never published, since steps in flight may have moved it on.
    """

    def __init__(self, info: WorkerInfo, *, follows_output: bool) -> None:
        num_slots, num_pages = info.max_state_slots, info.num_host_snapshots
        self.host = HostTier(num_pages, num_slots, of_states=True) if num_pages else None
        self.pool = BlockPool(num_slots, self.host)
        self._num_saved_ahead = min(_MAX_SAVED_AHEAD, num_pages // 4)
        self._block_size, self._follows_output = info.block_size, follows_output
        self.num_slots = num_slots
        """Fewer than the pool's, while some have given their memory to blocks."""
        self._own, self._next_reads, self._due_from, self._output_from = np.zeros(
            (4, info.max_num_seqs), np.int32
        )
        self._plans: dict[int, Snapshots] = {}  # by row
        self._planned: set[bytes] = set()
        self._latest: dict[int, tuple[int, int]] = {}  # by row: a number of tokens, and a slot
        self._tentative: dict[int, tuple[int, int]] = {}  # likewise, within a draft in flight
        self._trials: dict[int, int] = {}  # by row: the slot for the state after its whole draft

    @property
    def has_room(self) -> bool:
        """Whether one more sequence fits, with a snapshot to read or to write."""
        return self.pool.num_free >= MIN_SLOTS

    @property
    def _num_protected(self) -> int:
        """From snapshots of output."""
        return max(self.num_slots // 4, MIN_SLOTS)

    def match(self, hashes: Sequence[bytes]) -> int:
        """The most blocks of a prefix that have a snapshot, on the device or on the host."""
        return len(np.trim_zeros(self.pool.find(hashes), "b"))

    def restore(self, hit: Sequence[bytes]) -> bool:
        """Give the snapshot of a prefix a slot, if only the host has it. Nobody holds it yet."""
        if is_on_host := self.pool.find(hit[-1:]) == [ON_HOST]:
            self._release(*self.pool.restore(hit[-1:]))
        return is_on_host

    def touch(self, hit: Sequence[bytes]) -> None:
        self.pool.touch(_ints(*self.pool.find(hit[-1:])))

    def is_loading(self, hit: Sequence[bytes]) -> bool:
        slots = _ints(*self.pool.find(hit[-1:]))
        return self.host is not None and self.host.num_awaited(slots, slots[:0]) > 0

    def will_have(self, hashes: Sequence[bytes]) -> bool:
        """Whether a running prompt is about to leave a snapshot of one of these prefixes."""
        return not self._planned.isdisjoint(hashes)

    def plan(self, hashes: Sequence[bytes], num_hit: int, wanted: Sequence[int]) -> Snapshots:
        """Those of the `wanted` prefixes, in blocks, that are new and save enough."""
        snapshots, previous = {}, num_hit
        for count in sorted(wanted):
            if (count - previous) * self._block_size >= _MIN_SAVED_TOKENS:
                previous, digest = count, hashes[count - 1]
                if digest not in self._planned and not self.match([digest]):
                    snapshots[count * self._block_size] = digest
        return snapshots

    def assign(self, row: int, hit: Sequence[bytes], snapshots: Snapshots, num_tokens: int) -> None:
        """Give a slot to a sequence of `num_tokens`, which begins after the prefix `hit`."""
        self._next_reads[row] = NO_STATE
        if hit:
            (self._next_reads[row],) = self.pool.find(hit[-1:])
            self.pool.hold(self._next_reads[row : row + 1])
        (self._own[row],) = self.pool.allocate(1)
        last = max(snapshots, default=len(hit) * self._block_size)
        worthwhile = max(num_tokens, last + _MIN_SAVED_TOKENS)
        self._output_from[row] = worthwhile if self._follows_output else _NEVER
        self._plans[row] = snapshots
        self._planned.update(snapshots.values())
        self._due_from[row] = next(iter(snapshots), self._output_from[row])

    def chunk_end(self, row: int, num_tokens: int) -> int:
        """Where the row's next chunk must end at the latest."""
        return next(iter(self._plans[row]), num_tokens)

    def begin_trials(self, rows: NDArray[np.intp]) -> Ints:
        """As `advance`, for rows with drafts. Each writes a free slot, and its state stays."""
        writes = self.pool.allocate(len(rows))
        self._trials.update(zip(rows.tolist(), writes, strict=True))
        return np.stack((self._next_reads[rows], writes), axis=1, dtype=np.int32)

    def adopt_trial(self, row: int) -> None:
        self._release(*{self._own[row], self._next_reads[row]} - {NO_STATE})
        self._own[row] = self._next_reads[row] = self._trials.pop(row)

    def discard_trial(self, row: int) -> None:
        if slot := self._trials.pop(row, None):
            self._release(slot)

    def try_snapshot(self, row: int, num_tokens: int) -> tuple[int, int] | None:
        """The slots to read and to write for one within the row's draft. It takes the trial's."""
        if self.pool.num_free < self._num_protected:
            return None
        self._tentative[row] = num_tokens, (slot := self._trials.pop(row))
        return self._next_reads[row], slot

    def settle_snapshot(self, row: int, num_computed: int) -> None:
        """Keep what `try_snapshot` took, if the draft was accepted that far."""
        if not (snapshot := self._tentative.pop(row, None)):
            return
        if snapshot[0] <= num_computed:
            self._drop_latest(row)
            self._latest[row] = snapshot
        else:
            self._release(snapshot[1])

    def last_snapshot_within(self, row: int, start: int, stop: int) -> int:
        """Where the last is due as a row's output grows from `start` to `stop`, or else `start`."""
        boundary = stop // self._block_size * self._block_size
        return max(boundary, start) if boundary >= self._due_from[row] else start

    def advance(self, rows: NDArray[np.intp], seq_lens: Ints) -> Ints:
        """[num_seqs, 2] The slot that each row reads in a step, and the one that it writes.

        A row whose length is not known yet has 0 in `seq_lens`, and takes no snapshot.
        """
        reads, writes = self._next_reads[rows], self._own[rows]
        snapshots_read = reads[(reads != writes) & (reads != NO_STATE)]
        is_due = (seq_lens >= self._due_from[rows]) & (seq_lens % self._block_size == 0)
        for seq in np.flatnonzero(is_due).tolist():
            writes[seq] = self._snapshot_slot(int(rows[seq]), int(seq_lens[seq])) or writes[seq]
        self._next_reads[rows] = writes
        self._release(*snapshots_read)  # only now, so that this step overwrites none of them
        return np.stack((reads, writes), axis=1)

    def take_copies(self, slots: Ints) -> tuple[list[PageCopies], list[PageCopies]]:
        """Return the copies that a step with these slots must wait for, and all the others."""
        assert self.host is not None
        self.pool.save_ahead(self._num_saved_ahead)
        if not self.host.num_queued:
            return [], []
        reads, writes = slots.T
        before = self.host.take(self.host.num_awaited(reads[reads != NO_STATE], writes))
        return before, self.host.take(self.host.num_queued)

    def publish(self, row: int, hashes: BlockHashes, computed_ids: Ints) -> None:
        """Keep the snapshot of a row's output, unless that ran ahead of its last token."""
        num_tokens, slot = self._latest.get(row, (_NEVER, 0))
        if (count := num_tokens // self._block_size) <= hashes.num_blocks(computed_ids):
            self.pool.publish(_ints(slot), hashes.between(computed_ids, count - 1, count))

    def withdraw(self, hashes: Sequence[bytes]) -> None:
        """Nobody will find the snapshots of these prefixes again."""
        if self.host is not None:
            self.host.withdraw(hashes)
        slots = _ints(*self.pool.find(hashes))
        self.pool.hold(slots)
        self.pool.withdraw(slots)
        self.pool.release(slots)

    def free(self, row: int) -> None:
        self._planned.difference_update(self._plans.pop(row).values())
        self._release(*{self._own[row], self._next_reads[row]} - {NO_STATE})
        self.settle_snapshot(row, 0)
        self._drop_latest(row)
        self.discard_trial(row)

    def _snapshot_slot(self, row: int, num_tokens: int) -> int | None:
        """A slot for the row's state, if one is free. The row holds it until it has read it."""
        if not (plan := self._plans[row]):
            self._drop_latest(row)
            if self.pool.num_free <= self._num_protected:
                return None
            (slot,) = self.pool.allocate(1)
            self.pool.hold(_ints(slot))
            self._latest[row] = num_tokens, slot
            return slot
        self._planned.remove(digest := plan.pop(num_tokens))
        self._due_from[row] = next(iter(plan), self._output_from[row])
        if not self.pool.num_free:
            return None
        (slot,) = self.pool.allocate(1)
        self.pool.publish(_ints(slot), [digest])
        return slot

    def _drop_latest(self, row: int) -> None:
        if latest := self._latest.pop(row, None):
            self._release(latest[1])

    def _release(self, *slots: int) -> None:
        for slot in slots:  # one at a time, as several rows may have read the same
            self.pool.release(_ints(slot))


def _ints(*values: int) -> Ints:
    return np.array(values, np.int32)
