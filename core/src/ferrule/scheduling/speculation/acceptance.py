"""How likely each running sequence is to accept a draft's next token."""

import numpy as np
from numpy.typing import NDArray

from ..sequences import RunningBatch

_HOPE = 0.7
"""What is assumed of a new sequence. It weighs as much as one trial."""
_FADING = 0.97
"""Trials fade by this with each token, so a sequence that gets no drafts is tried again in time."""


class Acceptance:
    def __init__(self, batch: RunningBatch) -> None:
        size, self._batch = len(batch.generations), batch
        self._generations = np.full(size, -1)
        self._hits, self._trials = np.zeros(size), np.zeros(size)
        self._tried_at = np.zeros(size, np.int32)

    def chances(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        batch = self._batch
        for row in rows[self._generations[rows] != batch.generations[rows]].tolist():
            self._generations[row] = batch.generations[row]
            self._hits[row] = self._trials[row] = self._tried_at[row] = 0
        weights = _FADING ** (batch.num_tokens[rows] - self._tried_at[rows])
        return (self._hits[rows] * weights + _HOPE) / (self._trials[rows] * weights + 1)

    def add(self, row: int, num_hits: int, num_trials: int) -> None:
        """Before the row has got the draft's tokens."""
        now = self._batch.num_tokens[row] + num_hits + 1
        weight = _FADING ** int(now - self._tried_at[row])
        self._hits[row] = self._hits[row] * weight + num_hits
        self._trials[row] = self._trials[row] * weight + num_trials
        self._tried_at[row] = now
