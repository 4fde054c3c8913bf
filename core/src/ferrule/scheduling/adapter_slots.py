"""Which LoRA adapter is in each of the device's slots, and who waits for one.

A sequence whose adapter has no slot leaves the queue, and those behind it may pass. But it claims
the least busy slot, which from then on takes only requests that had already come. So a backlog
runs in large batches, and a stream of newcomers starves nobody.

A slot may be rewritten once no row uses it: a worker runs steps, and their writes, in order.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from ferrule.weights.adapter import Adapter, Piece
from ferrule.worker.protocol import AdapterWrite

from .sequences import NO_SLOT, RequestState, Sequence


@dataclass(eq=False, slots=True)
class _Slot:
    index: int
    digest: bytes = b""
    unwritten: deque[Piece] = field(default_factory=deque)
    is_cleared: bool = False
    num_rows: int = 0
    used_at: int = 0
    claimed_for: bytes = b""
    last_in: tuple[int, int] = (0, 0)
    """While it is claimed, the last priority and arrival that it takes."""


class AdapterSlots:
    def __init__(self, num_slots: int, requests: dict[str, RequestState]) -> None:
        self._slots = [_Slot(index) for index in range(num_slots)]
        self._by_digest: dict[bytes, _Slot] = {}
        self._requests = requests
        self._clock = itertools.count(1)
        self._parked: set[Sequence] = set()
        self._writes: list[AdapterWrite] = []
        self._has_changed = self._is_idle = False

    def begin_step(self, *, is_idle: bool) -> set[Sequence]:
        """The sequences that go back to the queue, as a slot has come free or is ready."""
        self._is_idle = is_idle
        for slot in self._slots:
            if slot.unwritten:
                self._write(slot)
        if not self._has_changed:
            return set()
        for slot in self._slots:
            slot.claimed_for = b""
        parked, self._parked, self._has_changed = self._parked, set(), False
        return parked

    def parks(self, sequence: Sequence) -> bool:
        """Whether it must wait for its adapter. If so, `begin_step` will give it back."""
        request = sequence.request
        if not (adapter := request.adapter):
            return False
        slot = self._by_digest.get(adapter.digest) or self._evict_for(adapter)
        if slot is None:
            self._claim(adapter, request.priority)
        elif not slot.unwritten and (not slot.claimed_for or sequence.sort_key[:2] <= slot.last_in):
            return False
        self._parked.add(sequence)
        return True

    def discard(self, sequence: Sequence) -> None:
        self._parked.discard(sequence)

    def enter(self, sequence: Sequence) -> int:
        """The slot of one that was not parked, held until `leave`."""
        if not (adapter := sequence.request.adapter):
            return NO_SLOT
        slot = self._by_digest[adapter.digest]
        slot.num_rows += 1
        return slot.index

    def leave(self, index: int) -> None:
        if index != NO_SLOT:
            slot = self._slots[index]
            slot.num_rows, slot.used_at = slot.num_rows - 1, next(self._clock)
            self._has_changed |= not slot.num_rows

    def take_writes(self) -> list[AdapterWrite]:
        writes, self._writes = self._writes, []
        return writes

    def _evict_for(self, adapter: Adapter) -> _Slot | None:
        idle = (slot for slot in self._slots if not slot.num_rows and not slot.unwritten)
        if slot := min(idle, key=attrgetter("used_at"), default=None):
            self._by_digest.pop(slot.digest, None)
            self._by_digest[adapter.digest] = slot
            slot.digest, slot.unwritten = adapter.digest, deque(adapter.pieces)
            slot.is_cleared, slot.used_at = False, next(self._clock)
            self._write(slot)
        return slot

    def _claim(self, adapter: Adapter, priority: int) -> None:
        unclaimed = [slot for slot in self._slots if not slot.claimed_for]
        if unclaimed and all(slot.claimed_for != adapter.digest for slot in self._slots):
            slot = min(unclaimed, key=attrgetter("num_rows", "used_at"))
            newest = next(reversed(self._requests.values()))
            slot.claimed_for, slot.last_in = adapter.digest, (priority, newest.arrival)

    def _write(self, slot: _Slot) -> None:
        """While sequences run, a step carries one piece, so that they hardly notice."""
        while slot.unwritten and (self._is_idle or not self._writes):
            piece = slot.unwritten.popleft()
            self._writes.append(AdapterWrite(slot.index, not slot.is_cleared, piece))
            slot.is_cleared = True
        self._has_changed |= not slot.unwritten
