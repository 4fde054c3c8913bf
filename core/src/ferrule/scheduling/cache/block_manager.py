"""Each row's block table, and the prefix cache, across all cache groups."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import SPARE_BLOCK, Ints, Layout
from ferrule.worker.protocol import Image, PageCopies, WorkerInfo

from .block_pool import ON_HOST, BlockPool
from .host_tier import HostTier
from .routed_experts import RoutedExpertsCache

Prefix = Ints
"""[num_groups, num_blocks] Whole blocks that a sequence can begin with.

A group with a window may have the spare block in place of those that the next token cannot see.
Until it is restored, a prefix may have `ON_HOST`.
"""

# The host's link moves about this many tokens' keys and values while a device reads its weights,
# and several more while it computes each token of the step.
_COPIED_TOKENS_PER_STEP, _COPIED_TOKENS_PER_TOKEN = 2048, 4


class BlockHashes:
    """A chain over one sequence's whole blocks. Each hash covers all that its keys depend on."""

    def __init__(
        self, block_size: int, root: object, images: Iterable[Image] = (), lookahead: int = 0
    ) -> None:
        """A position's keys also depend on the `lookahead` tokens after it."""
        self._block_size, self._lookahead = block_size, lookahead
        self._chain = [sha256(ascii(root).encode()).digest()]
        self._images: dict[int, bytes] = {}  # by the block that they start in
        for image in images:
            index, offset = divmod(int(image.positions[0]), block_size)
            self._images[index] = self._images.get(index, b"") + image.digest + b"%d;" % offset

    def num_blocks(self, token_ids: Ints) -> int:
        """Those whose hashes these tokens settle."""
        return max(len(token_ids) - self._lookahead, 0) // self._block_size

    def between(self, token_ids: Ints, start: int, stop: int) -> list[bytes]:
        chain, size = self._chain, self._block_size
        for index in range(len(chain) - 1, stop):
            block = token_ids[index * size : (index + 1) * size + self._lookahead].tobytes()
            chain.append(sha256(chain[-1] + block + self._images.get(index, b"")).digest())
        return chain[start + 1 : stop + 1]

    def fork(self, num_blocks: int) -> "BlockHashes":
        """For a sequence with the same first `num_blocks` blocks."""
        fork = copy(self)
        fork._chain = self._chain[: num_blocks + 1]
        return fork


class BlockManager:
    """Only whole, computed blocks are ever shared, so none is copied or written while shared.

    Counts of blocks are for each group: a row's tables are all of one length.
    """

    def __init__(self, info: WorkerInfo) -> None:
        size, self._block_size = info.num_pool_blocks, info.block_size
        self.host = HostTier(info.num_host_pages, size) if info.num_host_pages else None
        self.pool = BlockPool(size, self.host)
        self.routed_experts = info.route_layout and RoutedExpertsCache(info, info.route_layout)
        step_blocks = -(-info.limits.max_num_tokens // info.block_size) * info.num_groups
        self._num_saved_ahead = min(step_blocks, info.num_host_pages // 4)
        shape = (info.num_groups, info.max_num_seqs, info.limits.max_seq_blocks)
        self.tables = np.zeros(shape, np.int32)
        self.num_blocks = np.zeros(info.max_num_seqs, np.int32)
        self.has_windows = any(info.windows)
        # How many blocks before its own a token sees, at most.
        reaches = [-(-(w - 1) // info.block_size) if w else shape[2] for w in info.windows]
        self._reaches = np.array(reaches, np.int32)[:, None]
        self._num_dropped = np.zeros(shape[:2], np.int32)

    @property
    def num_free(self) -> int:
        return self.pool.num_free // len(self.tables)

    def find(self, hashes: Sequence[bytes]) -> Prefix:
        hits = [self.pool.find(_keys(group, hashes)) for group in range(len(self.tables))]
        prefix = self.usable(np.array(hits, np.int32))
        if self.host and self.has_windows:
            is_unseen = np.arange(prefix.shape[1]) < prefix.shape[1] - self._reaches
            prefix[is_unseen & (prefix == ON_HOST)] = SPARE_BLOCK
        return prefix

    def restore(self, prefix: Prefix, hashes: Sequence[bytes]) -> int:
        """Give a prefix blocks for what is on the host, and return how many positions lacked any.

        Nobody holds them yet, so a sequence that leaves while they load has nothing to free.
        """
        positions, groups = np.nonzero(prefix.T == ON_HOST)
        if len(positions):
            places = zip(groups.tolist(), positions.tolist(), strict=True)
            self.hold(prefix[prefix != ON_HOST])
            prefix[groups, positions] = self.pool.restore([_key(g, hashes[i]) for g, i in places])
            self.release(prefix)
        return len(np.unique(positions))

    def is_loading(self, prefix: Prefix) -> bool:
        return self.host is not None and self.host.num_awaited(prefix, prefix[:0]) > 0

    def take_copies(self, layout: Layout) -> tuple[list[PageCopies], list[PageCopies]]:
        """Return the copies that a step must wait for, and those that run beside it."""
        assert self.host is not None
        self.pool.save_ahead(self._num_saved_ahead)
        if not self.host.num_queued:
            return [], []
        starts = np.arange(layout.block_tables.shape[2]) * self._block_size
        read = layout.block_tables[:, starts < layout.seq_lens[:, None]]
        before = self.host.take(self.host.num_awaited(read, layout.slots // self._block_size))
        num_tokens = _COPIED_TOKENS_PER_STEP + _COPIED_TOKENS_PER_TOKEN * len(layout.positions)
        return before, self.host.take(len(self.tables) * max(num_tokens // self._block_size, 1))

    def usable(self, blocks: Ints) -> Prefix:
        """The longest start of `blocks` that lacks nothing which the token after it sees."""
        if blocks.all():
            return blocks
        ends = np.arange(1, blocks.shape[1] + 1, dtype=np.int32)
        gap_ends = np.maximum.accumulate(np.where(blocks == SPARE_BLOCK, ends, 0), axis=1)
        is_enough = (gap_ends <= np.maximum(ends - self._reaches, 0)).all(axis=0)
        return blocks[:, : ends[is_enough].max(initial=0)]

    def can_assign(self, prefix: Prefix, num_blocks: int) -> bool:
        return num_blocks <= self.num_free or self.num_lacking(prefix, num_blocks) <= 0

    def num_lacking(self, prefix: Prefix, num_blocks: int) -> int:
        """In the pool, for a row of `num_blocks`. Idle blocks of the prefix count as free."""
        num_idle = np.count_nonzero(self.pool.ref_counts[prefix[prefix > SPARE_BLOCK]] == 0)
        num_new = len(prefix) * (num_blocks - prefix.shape[1]) + np.count_nonzero(prefix == ON_HOST)
        return int(num_new + num_idle - self.pool.num_free)

    def assign(self, row: int, prefix: Prefix, num_blocks: int) -> None:
        self.hold(prefix)
        length = prefix.shape[1]
        self.tables[:, row, :length] = prefix
        for table in self.tables:
            table[row, length:num_blocks] = self.pool.allocate(num_blocks - length)
        self.num_blocks[row], self._num_dropped[:, row] = num_blocks, 0

    def grow(self, rows: NDArray[np.intp]) -> None:
        """Give each row one more block."""
        for table in self.tables:
            table[rows, self.num_blocks[rows]] = self.pool.allocate(len(rows))
        self.num_blocks[rows] += 1

    def shrink(self, row: int, num_blocks: int) -> None:
        """Take back the row's blocks after the first `num_blocks`."""
        if num_blocks < self.num_blocks[row]:
            blocks = self.tables[:, row, num_blocks : self.num_blocks[row]]
            self.release(blocks)
            blocks[:] = SPARE_BLOCK
            self.num_blocks[row] = num_blocks

    def drop_unseen(self, num_computed_blocks: Ints) -> None:
        """Free what the windows have left behind, given each row's whole computed blocks."""
        stops = np.minimum(num_computed_blocks, self.num_blocks) - self._reaches
        for group, row in np.argwhere(stops > self._num_dropped).tolist():
            blocks = self.tables[group, row, self._num_dropped[group, row] : stops[group, row]]
            self.pool.release(blocks)
            blocks[:] = SPARE_BLOCK
            self._num_dropped[group, row] = stops[group, row]

    def claim(self, blocks: range, pins: Iterable[Prefix]) -> tuple[Ints, Ints]:
        """As the pool's. Tables and `pins` get the new ids. It returns sources and targets."""
        moves = self.pool.claim(blocks)
        sources, targets = np.array([[*moves], [*moves.values()]], np.int32)
        if self.pool.ref_counts[targets].any():
            new_ids = np.arange(len(self.pool.ref_counts), dtype=np.int32)
            new_ids[sources] = targets
            rows = (self.tables[:, r, :n] for r, n in enumerate(self.num_blocks.tolist()) if n)
            for held in *rows, *pins:
                held[:] = new_ids[held]
        return sources, targets

    def publish(self, row: int, start: int, hashes: Sequence[bytes]) -> None:
        for group, table in enumerate(self.tables):
            self.pool.publish(table[row, start : start + len(hashes)], _keys(group, hashes))

    def withdraw(self, row: int) -> None:
        self.pool.withdraw(self.tables[:, row, : self.num_blocks[row]].ravel())

    def free(self, row: int) -> None:
        self.shrink(row, 0)

    def hold(self, prefix: Prefix) -> None:
        self.pool.hold(prefix)

    def release(self, prefix: Prefix) -> None:
        self.pool.release(prefix.T)  # by position, so that all groups lose a prefix's end first

    def forget(self) -> None:
        self.pool.forget()


def _keys(group: int, hashes: Iterable[bytes]) -> Iterator[bytes]:
    suffix = _key(group, b"")
    return (digest + suffix for digest in hashes)


def _key(group: int, digest: bytes) -> bytes:
    return digest + b"%d" % group if group else digest
