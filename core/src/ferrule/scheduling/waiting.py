"""Sequences that wait their turn."""

import heapq

from .sequences import Sequence


class WaitingQueue:
    """Lowest sort key first. The heap has only keys, so one that leaves is freed at once."""

    def __init__(self) -> None:
        self._sequences: dict[tuple[int, int, int], Sequence] = {}
        self._heap: list[tuple[int, int, int]] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def push(self, sequence: Sequence) -> None:
        self._sequences[sort_key := sequence.sort_key] = sequence
        heapq.heappush(self._heap, sort_key)

    def first(self) -> Sequence:
        while self._heap[0] not in self._sequences:
            heapq.heappop(self._heap)
        return self._sequences[self._heap[0]]

    def second(self) -> Sequence | None:
        first = self.pop()
        second = self.first() if self else None
        self.push(first)
        return second

    def pop(self) -> Sequence:
        sequence = self.first()
        del self._sequences[heapq.heappop(self._heap)]
        return sequence

    def discard(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence.sort_key, None)
        if len(self._heap) > 2 * len(self._sequences):
            self._heap = sorted(self._sequences)
