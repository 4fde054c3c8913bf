"""Each row's block table, and the prefix cache, across all cache groups."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import SPARE_BLOCK, Ints
from ferrule.worker.protocol import WorkerInfo

from .block_pool import BlockPool

Prefix = Ints
"""[num_groups, num_blocks] Whole blocks that a sequence can begin with."""


class BlockHashes:
    """A chain over one sequence's whole blocks: each hash covers the salt and all tokens so far."""

    def __init__(self, block_size: int, salt: str | None) -> None:
        self._block_size = block_size
        self._chain = [sha256(b"salt:" + ascii(salt).encode()).digest()]

    def between(self, token_ids: Ints, start: int, stop: int) -> list[bytes]:
        chain, size = self._chain, self._block_size
        for index in range(len(chain) - 1, stop):
            block = token_ids[index * size : (index + 1) * size]
            chain.append(sha256(chain[-1] + block.tobytes()).digest())
        return chain[start + 1 : stop + 1]

    def fork(self, num_blocks: int) -> "BlockHashes":
        """For a sequence with the same first `num_blocks` blocks."""
        fork = object.__new__(BlockHashes)
        fork._block_size, fork._chain = self._block_size, self._chain[: num_blocks + 1]
        return fork


class BlockManager:
    """Only whole, computed blocks are ever shared, so none is copied or written while shared."""

    def __init__(self, info: WorkerInfo) -> None:
        self.pools = [BlockPool(info.num_blocks) for _ in range(info.num_groups)]
        shape = (info.num_groups, info.max_num_seqs, info.limits.max_seq_blocks)
        self.tables = np.zeros(shape, np.int32)
        self.num_blocks = np.zeros(info.max_num_seqs, np.int32)

    @property
    def num_free(self) -> int:
        return min(pool.num_free for pool in self.pools)

    def find(self, hashes: Sequence[bytes]) -> Prefix:
        hits = [pool.find(hashes) for pool in self.pools]
        length = min(map(len, hits))
        return np.array([blocks[:length] for blocks in hits], np.int32)

    def can_assign(self, prefix: Prefix, num_blocks: int) -> bool:
        """Whether `num_blocks` fit. Idle blocks of the prefix count as free until they are held."""
        return num_blocks <= self.num_free or all(
            num_blocks - np.count_nonzero(pool.ref_counts[blocks]) <= pool.num_free
            for pool, blocks in zip(self.pools, prefix, strict=True)
        )

    def assign(self, row: int, prefix: Prefix, num_blocks: int) -> None:
        self.hold(prefix)
        length = prefix.shape[1]
        self.tables[:, row, :length] = prefix
        for pool, table in zip(self.pools, self.tables, strict=True):
            table[row, length:num_blocks] = pool.allocate(num_blocks - length)
        self.num_blocks[row] = num_blocks

    def grow(self, rows: NDArray[np.intp]) -> None:
        """Give each row one more block."""
        for pool, table in zip(self.pools, self.tables, strict=True):
            table[rows, self.num_blocks[rows]] = pool.allocate(len(rows))
        self.num_blocks[rows] += 1

    def publish(self, row: int, start: int, hashes: Sequence[bytes]) -> None:
        for pool, table in zip(self.pools, self.tables, strict=True):
            pool.publish(table[row, start : start + len(hashes)], hashes)

    def withdraw(self, row: int) -> None:
        for pool, table in zip(self.pools, self.tables, strict=True):
            pool.withdraw(table[row, : self.num_blocks[row]])

    def free(self, row: int) -> None:
        blocks = self.tables[:, row, : self.num_blocks[row]]
        self.release(blocks)
        blocks[:] = SPARE_BLOCK
        self.num_blocks[row] = 0

    def hold(self, prefix: Prefix) -> None:
        for pool, blocks in zip(self.pools, prefix, strict=True):
            pool.hold(blocks)

    def release(self, prefix: Prefix) -> None:
        for pool, blocks in zip(self.pools, prefix, strict=True):
            pool.release(blocks)

    def forget(self) -> None:
        for pool in self.pools:
            pool.forget()
