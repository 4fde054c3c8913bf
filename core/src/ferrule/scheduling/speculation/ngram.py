"""Guessing that a text goes on as it did when it last ended in the same few tokens."""

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import WorkerInfo

from ..sequences import RunningBatch
from .proposer import NO_GUESS

_MAX_TABLE_BITS = 24
_BULK_TOKENS = 256  # a row with more to index goes alone, which bounds the temporaries


class NgramLookup:
    """One hash table says where each row's n-grams last ended: no lookup reads a whole context.

    The tokens at each place that it names are compared, so the table is never cleared, and a
    collision or an earlier tenant's entry costs at most a match.
    """

    is_cheap = True

    def __init__(
        self, info: WorkerInfo, shortest: int, longest: int, num_compared: int = 16
    ) -> None:
        """Rival matches are compared for `num_compared` tokens back, if n-grams are shorter."""
        self._shortest, self._longest = shortest, longest
        num_tokens = min(info.num_blocks * info.block_size, info.max_num_seqs * info.max_model_len)
        num_bits = min((4 * num_tokens * (longest - shortest + 1)).bit_length(), _MAX_TABLE_BITS)
        self._table, self._shift = np.zeros(1 << num_bits, np.int32), np.uint64(64 - num_bits)
        rng = np.random.default_rng(0)
        self._factors = rng.integers(2**64, size=longest, dtype=np.uint64)
        self._salts = rng.integers(2**64, size=(info.max_num_seqs, 1), dtype=np.uint64)
        self._steps_back = np.arange(1, max(longest, num_compared) + 1)
        self._generations = np.full(info.max_num_seqs, -1)
        self._num_indexed = np.zeros(info.max_num_seqs, np.intp)  # n-grams that end before this
        self._distances = np.ones(info.max_num_seqs, np.intp)  # back to each row's last match

    def propose(self, batch: RunningBatch, rows: NDArray[np.intp], lengths: Ints) -> Ints:
        return self._copies(batch, rows, lengths.max())[0]

    def remember(self, batch: RunningBatch, row: int) -> None:
        pass

    def forget(self) -> None:
        self._generations[:] = -1

    def close(self) -> None:
        pass

    def _copies(
        self, batch: RunningBatch, rows: NDArray[np.intp], count: int
    ) -> tuple[Ints, NDArray[np.intp]]:
        """So many guesses for each row, and the size of the match that they follow."""
        self._index(batch, rows)
        ends = batch.num_tokens[rows]
        distances, sizes = self._best_matches(batch, rows, ends)
        is_found = sizes >= self._shortest
        self._distances[rows[is_found]] = distances[is_found]
        # A copy that reaches the end of the text goes on to copy itself.
        offsets = np.arange(count) % distances[:, None]
        guesses = batch.token_ids[rows[:, None], (ends - distances)[:, None] + offsets]
        return np.where(is_found[:, None], guesses, NO_GUESS), sizes

    def _best_matches(
        self, batch: RunningBatch, rows: NDArray[np.intp], ends: Ints
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """How far back each is, and its size. Among equals, the copy that is under way wins."""
        listed = self._table[self._slots(batch, rows, ends)]
        places = np.column_stack((ends - self._distances[rows], listed))
        places *= (places > 0) & (places < ends[:, None])
        earlier = places[:, :, None] - self._steps_back
        own = batch.token_ids[rows[:, None], np.maximum(ends[:, None] - self._steps_back, 0)]
        theirs = batch.token_ids[rows[:, None, None], np.maximum(earlier, 0)]
        sizes = np.logical_and.accumulate((theirs == own[:, None]) & (earlier >= 0), 2).sum(2)
        best = np.arange(len(rows)), sizes.argmax(1)
        return ends - places[best], sizes[best]

    def _index(self, batch: RunningBatch, rows: NDArray[np.intp]) -> None:
        """Enter the n-grams that some token follows."""
        generations, stops = batch.generations[rows], batch.num_tokens[rows]
        starts = self._num_indexed[rows] * (self._generations[rows] == generations)
        counts = stops - starts
        for at in np.flatnonzero(counts > _BULK_TOKENS).tolist():
            self._enter(batch, rows[at].repeat(counts[at]), np.arange(starts[at], stops[at]))
            counts[at] = 0
        ends = np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)
        self._enter(batch, rows.repeat(counts), ends)
        self._generations[rows], self._num_indexed[rows] = generations, stops

    def _enter(self, batch: RunningBatch, rows: NDArray[np.intp], ends: NDArray[np.intp]) -> None:
        self._table[self._slots(batch, rows, ends)] = ends[:, None]

    def _slots(
        self, batch: RunningBatch, rows: NDArray[np.intp], ends: NDArray[np.integer]
    ) -> NDArray[np.uint64]:
        """[len(rows), sizes] The table's entries for the n-grams that end there, shortest first."""
        positions = np.maximum(ends[:, None] - self._steps_back[: self._longest], 0)
        terms = (batch.token_ids[rows[:, None], positions] + 1).astype(np.uint64) * self._factors
        return (terms.cumsum(1)[:, self._shortest - 1 :] + self._salts[rows]) >> self._shift
