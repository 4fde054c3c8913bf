"""The block ids: who holds them, and what they are known to contain."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import filterfalse, islice

import numpy as np

from ferrule.backend.layout import SPARE_BLOCK, Ints

from .host_tier import HostTier

ON_HOST = -1
"""In place of a block that only the host tier has."""


class BlockPool:
    """Hands out ids from 1. A block that nobody holds keeps its hash until it is needed.

    The spare block may be among those that it is given, and is passed over.
    """

    def __init__(self, num_blocks: int, host: HostTier | None = None) -> None:
        self._host = host
        self._has_idle_changed = False  # since blocks were last saved ahead
        # A host that is large enough keeps a copy of every block, so that evicting one is free.
        self._saves_all = host is not None and host.num_pages >= 2 * num_blocks
        self._published: list[int] = []  # since the last step was built
        self._computed: list[int] = []  # by that step
        self.ref_counts = np.zeros(num_blocks + 1, np.int32)
        # A stack, so that a small job keeps to the same few blocks and the rest stay untouched.
        self._blank = list(range(num_blocks, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # hashed, the next to evict first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.ref_counts.put(blocks, 1)
        return blocks

    def hold(self, blocks: Ints) -> None:
        blocks = blocks[blocks != SPARE_BLOCK]
        counts = self.ref_counts.take(blocks)
        self.ref_counts.put(blocks, counts + 1)
        for block in blocks[counts == 0].tolist():
            del self._idle[block]

    def release(self, blocks: Ints) -> None:
        """The last go first: a prefix is of no use without its beginning."""
        blocks = blocks[blocks != SPARE_BLOCK]
        counts = self.ref_counts.take(blocks) - 1
        self.ref_counts.put(blocks, counts)
        for block in reversed(blocks[counts == 0].tolist()):
            if block in self._hashes:
                self._idle[block], self._has_idle_changed = None, True
            else:
                self._blank.append(block)

    def claim(self, blocks: range) -> dict[int, int]:
        """Hold these very blocks, given as many free ones. Return the new ids of those in use.

        What is evicted is what `allocate` would evict, wherever it lies.
        """
        self._blank = list(filterfalse(blocks.__contains__, self._blank))
        counts = self.ref_counts[blocks.start : blocks.stop]
        used = {b for b, n in zip(blocks, counts.tolist(), strict=True) if n or b in self._hashes}
        fresh = set(self.allocate(len(used)))
        moves = dict(zip(sorted(used - fresh), sorted(fresh - used), strict=True))
        for old, new in moves.items():
            self.ref_counts[new] = self.ref_counts[old]
            if digest := self._hashes.pop(old, None):
                self._hashes[new], self._by_hash[digest] = digest, new
            if old in self._idle:
                self._idle[new] = self._idle.pop(old)
        for unsaved in self._published, self._computed:
            unsaved[:] = (moves.get(block, block) for block in unsaved)
        counts[:] = 1
        return moves

    def touch(self, blocks: Ints) -> None:
        """Those that nobody holds will be evicted last."""
        self.hold(blocks := blocks[blocks != ON_HOST])
        self.release(blocks)

    def publish(self, blocks: Ints, hashes: Iterable[bytes]) -> None:
        for block, digest in zip(blocks.tolist(), hashes, strict=True):
            if block != SPARE_BLOCK and self._by_hash.setdefault(digest, block) == block:
                self._hashes[block] = digest
                if self._saves_all:
                    self._published.append(block)

    def withdraw(self, blocks: Ints) -> None:
        """Nobody will find these again. The caller holds them."""
        hashes = [self._hashes.pop(block) for block in blocks.tolist() if block in self._hashes]
        for digest in hashes:
            del self._by_hash[digest]
        if self._host is not None:
            self._host.withdraw(hashes)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The spare block stands for each that is not cached."""
        host = self._host or ()
        return [
            self._by_hash.get(digest) or (ON_HOST if digest in host else SPARE_BLOCK)
            for digest in hashes
        ]

    def restore(self, hashes: Sequence[bytes]) -> list[int]:
        """Bring blocks back from the host tier. The caller holds them."""
        assert self._host is not None
        with self._host.loading(hashes) as blocks:
            blocks += self.allocate(len(hashes))
        self._by_hash.update(zip(hashes, blocks, strict=True))
        self._hashes.update(zip(blocks, hashes, strict=True))
        return blocks

    def save_ahead(self, count: int) -> None:
        """Call it for each step. It saves blocks before their eviction, so that none waits then."""
        assert self._host is not None
        due, self._computed, self._published = self._computed, self._published, []
        if self._has_idle_changed and len(self._blank) < count:
            self._has_idle_changed = False
            due += islice(self._idle, count)
        rewritten = set(self._computed)
        for block in due:
            if block in self._hashes and block not in rewritten:
                self._host.save(block, self._hashes[block])

    def forget(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._by_hash.clear()
        self._hashes.clear()
        if self._host is not None:
            self._host.forget()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[digest := self._hashes.pop(block)]
        if self._host is not None:
            self._host.save(block, digest)
            self._has_idle_changed = True
        return block
