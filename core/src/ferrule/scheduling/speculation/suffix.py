"""Guessing from the longest suffix that has been seen before, as far ahead as it reaches back."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import WorkerInfo

from ..sequences import RunningBatch
from .ngram import NgramLookup
from .proposer import NO_GUESS

_LONGEST_KEY = 4  # tokens. Longer matches are found by comparing what these lead to
_KEPT_TOKENS = 2**20
_TABLE_BITS = 23
_NOBODY = 0

Scopes = NDArray[np.uint64]


class SuffixLookup(NgramLookup):
    """It searches a sequence's own tokens, and earlier replies that had its `cache_salt`.

    Acceptance shows in timing, so a client could read any reply that its drafts came from. Only
    with `is_shared` do requests with no salt see each other's.
    """

    def __init__(
        self, info: WorkerInfo, *, depth: int, factor: float, keeps_replies: bool, is_shared: bool
    ) -> None:
        """A match counts up to `depth` tokens, and earns a draft of `factor` times as many."""
        super().__init__(info, 1, min(_LONGEST_KEY, depth), num_compared=depth)
        self._factor, self._keeps_replies, self._is_shared = factor, keeps_replies, is_shared
        self._replies: Replies | None = None

    def propose(self, batch: RunningBatch, rows: NDArray[np.intp], lengths: Ints) -> Ints:
        guesses, sizes = self._copies(batch, rows, lengths.max())
        if self._replies:
            scopes = np.array([self._scope(batch, row) for row in rows.tolist()], np.uint64)
            back = batch.num_tokens[rows, None] - self._steps_back
            suffixes = np.where(back >= 0, batch.token_ids[rows[:, None], back.clip(0)], NO_GUESS)
            theirs, their_sizes = self._replies.follow(scopes, suffixes, lengths.max())
            guesses = np.where((their_sizes > sizes)[:, None], theirs, guesses)
            sizes = np.maximum(sizes, their_sizes)
        is_earned = np.arange(1, lengths.max() + 1) <= self._factor * sizes[:, None]
        return np.where(is_earned, guesses, NO_GUESS)

    def remember(self, batch: RunningBatch, row: int) -> None:
        if self._keeps_replies and (scope := self._scope(batch, row)) != _NOBODY:
            self._replies = self._replies or Replies()
            reply = batch.tokens(row)[batch.sequences[row].request_state.prompt_len :]
            self._replies.add(scope, reply)

    def forget(self) -> None:
        super().forget()
        self._replies = None

    def _scope(self, batch: RunningBatch, row: int) -> int:
        if not (salt := batch.sequences[row].request.cache_salt):
            return int(self._is_shared)
        return int.from_bytes(blake2b(ascii(salt).encode(), digest_size=8).digest()) | 2


class Replies:
    """The latest ones, end to end in a ring, each token with the scope that may see it.

    As in `NgramLookup`, the table only suggests places, so an entry may be stale or another's.
    """

    def __init__(self) -> None:
        self._token_ids = np.zeros(_KEPT_TOKENS, np.int32)
        self._scopes = np.full(_KEPT_TOKENS, _NOBODY, np.uint64)
        self._table = np.zeros(1 << _TABLE_BITS, np.int32)
        self._factors = np.random.default_rng(0).integers(2**64, size=_LONGEST_KEY, dtype=np.uint64)
        self._end = 0

    def add(self, scope: int, token_ids: Ints) -> None:
        token_ids = token_ids[-(_KEPT_TOKENS // 2) :]
        places = (self._end + np.arange(len(token_ids) + 1)) % _KEPT_TOKENS
        self._token_ids[places[:-1]], self._scopes[places] = token_ids, scope
        self._scopes[places[-1]], self._end = _NOBODY, int(places[-1]) + 1  # a gap before the next
        ends, scopes = places[1:-1], np.array([scope], np.uint64)
        suffixes = self._read(scopes, ends[:, None] - np.arange(1, _LONGEST_KEY + 1))
        self._table[self._slots(scopes, suffixes)] = ends[:, None]

    def follow(self, scopes: Scopes, suffixes: Ints, count: int) -> tuple[Ints, NDArray[np.intp]]:
        """What followed the best match of each suffix, whose last token is first, and its size."""
        places = self._table[self._slots(scopes[:, None], suffixes[:, :_LONGEST_KEY])]
        back = places[:, :, None] - np.arange(1, suffixes.shape[1] + 1)
        earlier = self._read(scopes[:, None, None], back)
        sizes = np.logical_and.accumulate((earlier == suffixes[:, None]) & (earlier >= 0), 2).sum(2)
        best = np.arange(len(places)), sizes.argmax(1)
        return self._read(scopes[:, None], places[best][:, None] + np.arange(count)), sizes[best]

    def _read(self, scopes: Scopes, places: NDArray[np.integer]) -> Ints:
        """Along the last axis, `NO_GUESS` from the first place that is not the scope's own."""
        places = places % _KEPT_TOKENS
        is_own = (self._scopes[places] == scopes) & (scopes != _NOBODY)
        return np.where(np.logical_and.accumulate(is_own, -1), self._token_ids[places], NO_GUESS)

    def _slots(self, scopes: Scopes, suffixes: Ints) -> NDArray[np.uint64]:
        """For each suffix's first token, its first two, and so on."""
        terms = (suffixes + 2).astype(np.uint64) * self._factors[: suffixes.shape[1]]
        return (terms.cumsum(1) + scopes) >> np.uint64(64 - _TABLE_BITS)
