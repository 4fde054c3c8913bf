"""Blocks in host memory: which hashes they have, and the copies to and from the device.

Copies wait in one queue, and every rank makes them in that order. So a block or a page can be
given out again at once, and no rank need report back. Each step takes the copies that it depends
on, and as many more as can run beside it.

Snapshots of recurrent states have a tier of their own, in which a slot stands for a block.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import PageCopies


class _Copy(NamedTuple):
    is_load: bool
    block: int
    page: int


class HostTier:
    def __init__(self, num_pages: int, num_blocks: int, *, of_states: bool = False) -> None:
        self.num_pages, self._of_states = num_pages, of_states
        self._pages: OrderedDict[bytes, int] = OrderedDict()  # by hash, the next to evict first
        self._blank: list[int] = []
        self._num_touched = 0  # later pages have never been used
        self._queue: deque[_Copy] = deque()
        self._num_taken = 0
        # For each block, the number of copies up to its last, and up to its last load:
        self._copied_after, self._loaded_after = np.zeros((2, num_blocks + 1), np.int64)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._pages

    def __len__(self) -> int:
        return len(self._pages)

    @property
    def num_queued(self) -> int:
        return len(self._queue)

    def save(self, block: int, digest: bytes) -> None:
        """Keep a block, if need be in place of the page that was saved longest ago."""
        if digest in self._pages:
            self._pages.move_to_end(digest)
        elif (page := self._allocate()) is not None:
            self._pages[digest] = page
            self._add(_Copy(False, block, page))

    @contextmanager
    def loading(self, hashes: Sequence[bytes]) -> Iterator[list[int]]:
        """Load pages into the blocks that the caller lists, and meanwhile let no save take them."""
        pages, blocks = [self._pages.pop(digest) for digest in hashes], list[int]()
        yield blocks
        for digest, block, page in zip(hashes, blocks, pages, strict=True):
            self._add(_Copy(True, block, page))
            self._pages[digest] = page
            self._pages.move_to_end(digest, last=False)  # the device has it now

    def withdraw(self, hashes: Iterable[bytes]) -> None:
        self._blank += (self._pages.pop(digest) for digest in hashes if digest in self._pages)

    def forget(self) -> None:
        self.withdraw(list(self._pages))

    def num_awaited(self, read: Ints, written: Ints) -> int:
        """Count the copies that must be made before some blocks are read and others written."""
        last = max(
            self._loaded_after[read].max(initial=0), self._copied_after[written].max(initial=0)
        )
        return max(int(last) - self._num_taken, 0)

    def take(self, count: int) -> list[PageCopies]:
        """Take up to so many from the queue, as runs in one direction."""
        copies = [self._queue.popleft() for _ in range(min(count, len(self._queue)))]
        self._num_taken += len(copies)
        runs = []
        for is_load, run in groupby(copies, lambda copy: copy.is_load):
            last_to_each = {copy.block if is_load else copy.page: copy[1:] for copy in run}
            blocks, pages = np.array(list(last_to_each.values()), np.int32).T.copy()
            runs.append(PageCopies(is_load, blocks, pages, self._of_states))
        return runs

    def _allocate(self) -> int | None:
        if self._blank:
            return self._blank.pop()
        if self._num_touched < self.num_pages:
            self._num_touched += 1
            return self._num_touched - 1
        return self._pages.popitem(last=False)[1] if self._pages else None

    def _add(self, copy: _Copy) -> None:
        self._queue.append(copy)
        self._copied_after[copy.block] = self._num_taken + len(self._queue)
        if copy.is_load:
            self._loaded_after[copy.block] = self._copied_after[copy.block]
