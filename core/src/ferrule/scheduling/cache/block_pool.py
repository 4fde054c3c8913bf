"""The block ids: who holds them, and what they are known to contain."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from ferrule.backend.layout import SPARE_BLOCK, Ints


class BlockPool:
    """Hands out ids from 1. A block that nobody holds keeps its hash until it is needed.

    The spare block may be among those that it is given, and is passed over.
    """

    def __init__(self, num_blocks: int) -> None:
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
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, blocks: Ints, hashes: Iterable[bytes]) -> None:
        for block, digest in zip(blocks.tolist(), hashes, strict=True):
            if block != SPARE_BLOCK and self._by_hash.setdefault(digest, block) == block:
                self._hashes[block] = digest

    def withdraw(self, blocks: Ints) -> None:
        """Nobody will find these again. The caller holds them."""
        for block in blocks.tolist():
            if block in self._hashes:
                del self._by_hash[self._hashes.pop(block)]

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The spare block stands for each that is not cached."""
        return [self._by_hash.get(digest, SPARE_BLOCK) for digest in hashes]

    def forget(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._by_hash.clear()
        self._hashes.clear()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block
