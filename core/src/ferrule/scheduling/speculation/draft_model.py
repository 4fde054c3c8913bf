"""Guessing with a smaller model."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints

from ..engine import Engine
from ..request import Request
from ..sequences import RunningBatch
from .proposer import NO_GUESS


class DraftModel:
    """A draft is a short request to an engine of its own, whose prefix cache holds the context.

    It samples with the sequence's seed and settings. The two models then meet the same noise, and
    agree far more often than independent samples would.
    """

    is_cheap = False

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def propose(self, batch: RunningBatch, rows: NDArray[np.intp], lengths: Ints) -> Ints:
        for at, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
            rules = batch.sequences[row].request_state.rules
            with suppress(ValueError):  # the text has outgrown this model's context or cache
                self._engine.add(_request(str(at), batch, row, length), rules)
        guesses = np.full((len(rows), lengths.max()), NO_GUESS, np.int32)
        num_guessed = [0] * len(rows)
        while self._engine.has_unfinished:
            for update in self._engine.step():
                at, count = int(update.request_id), len(update.token_ids)
                guesses[at, num_guessed[at] :][:count] = update.token_ids
                num_guessed[at] += count
        return guesses

    def remember(self, batch: RunningBatch, row: int) -> None:
        pass

    def forget(self) -> None:
        self._engine.clear()

    def close(self) -> None:
        self._engine.close()


def _request(request_id: str, batch: RunningBatch, row: int, length: int) -> Request:
    sequence = batch.sequences[row]
    asked = sequence.request
    return Request(
        request_id=request_id,
        prompt_ids=batch.tokens(row).copy(),
        settings=asked.settings,
        seed=sequence.seed,
        max_tokens=length,
        logit_bias=asked.logit_bias,
        allowed_token_ids=asked.allowed_token_ids,
        bad_words=asked.bad_words,
        cache_salt=asked.cache_salt,
    )
