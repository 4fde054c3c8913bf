"""All that forbids or favours a token, as one bias on the logits.

That is `logit_bias`, `allowed_token_ids`, `bad_words`, `min_tokens` and a grammar's mask.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ferrule.worker.protocol import Bias

from .matchers import Mask, Matchers
from .sequences import NEVER, Job, Rows


def review_biases(rows: Rows, due: list[int], matchers: Matchers) -> list[Bias]:
    """The biases for these rows' next draws, where they differ from the last ones'."""
    constrained = [row for row in due if rows.sequences[row].job.request.grammar]
    masks = matchers.masks([_take_news(rows, row) for row in constrained])
    by_row = dict(zip(constrained, masks, strict=True))
    return [bias for row in due if (bias := _review(rows, row, by_row.get(row)))]


def _take_news(rows: Rows, row: int) -> tuple[int, int, list[int]]:
    sequence = rows.sequences[row]
    token_ids = rows.tokens(row)[sequence.job.prompt_len + sequence.num_matched :].tolist()
    sequence.num_matched += len(token_ids)
    return sequence.job.arrival, sequence.index, token_ids


def _review(rows: Rows, row: int, mask: Mask | str | None) -> Bias | None:
    sequence = rows.sequences[row]
    job, request = sequence.job, sequence.job.request
    if isinstance(mask, str):  # with nothing to draw, the sample ends in an error
        sequence.grammar_error = f"its grammar failed: {mask}"
        return Bias(row, np.zeros(1, np.int32), np.full(1, -math.inf, np.float32), -math.inf)
    output_ids = rows.tokens(row)[job.prompt_len :]
    is_too_short = len(output_ids) + rows.num_pending[row] < request.min_tokens
    banned = job.bad_words.completing(output_ids)
    if is_too_short:
        banned |= request.stop_token_ids
    if not job.depends_on_last_token:
        review_at = job.prompt_len + request.min_tokens if is_too_short else NEVER
        rows.review_at[row] = min(review_at, NEVER)
    sequence.bias = sequence.bias or RowBias(job, rows.vocab_size)
    return sequence.bias.next(row, banned, mask)


class RowBias:
    """The part of a running sequence's bias that never changes, and what the last one was from."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        request = job.request
        self._is_allowed = np.full(vocab_size, request.allowed_token_ids is None)
        self._is_allowed[_indices(request.allowed_token_ids or ())] = True
        self._is_allowed[_indices(job.bad_words.endings)] = False
        token_ids = _indices(request.logit_bias)
        values = np.fromiter(request.logit_bias.values(), np.float32)
        is_finite = values > -math.inf
        self._is_allowed[token_ids[~is_finite]] = False
        self._token_ids, self._values = token_ids[is_finite], values[is_finite]
        self._stop_ids = _indices(request.stop_token_ids)
        self._last: tuple[set[int], bytes] | None = None

    def next(self, row: int, banned: set[int], mask: Mask | None) -> Bias | None:
        """None if the row's bias can stay."""
        inputs = banned, b"" if mask is None else mask.tobytes()
        if inputs == self._last:
            return None
        self._last = inputs
        is_allowed = self._is_allowed.copy()
        is_allowed[_indices(banned)] = False
        if mask is not None:
            self._constrain(is_allowed, mask)
        return _sparse(row, is_allowed, self._token_ids, self._values)

    def _constrain(self, is_allowed: NDArray[np.bool_], mask: Mask) -> None:
        """Stop tokens wait until the text is complete, and no ban holds them if it cannot go on."""
        bits = np.unpackbits(mask, count=len(is_allowed) + 1, bitorder="little").view(bool)
        fits, is_complete = bits[:-1], bits[-1]
        may_stop = is_allowed[self._stop_ids] & is_complete
        is_allowed &= fits
        is_allowed[self._stop_ids] = False
        can_go_on = is_allowed.any()
        is_allowed[self._stop_ids] = may_stop if can_go_on else is_complete | fits[self._stop_ids]


def _sparse(
    row: int, is_allowed: NDArray[np.bool_], bias_ids: NDArray[np.intp], values: NDArray[np.float32]
) -> Bias:
    """It lists the allowed tokens or the forbidden ones, whichever are fewer."""
    lists_bans = 2 * np.count_nonzero(is_allowed) > len(is_allowed)
    is_listed = is_allowed ^ lists_bans
    is_listed[bias_ids] = True
    is_listed[0] |= not lists_bans  # an empty list is no bias at all
    token_ids = np.flatnonzero(is_listed)
    sums = np.where(is_allowed[token_ids], np.float32(0), np.float32(-math.inf))
    sums[token_ids.searchsorted(bias_ids)] += values
    return Bias(row, token_ids.astype(np.int32), sums, 0.0 if lists_bans else -math.inf)


def _indices(token_ids: Collection[int]) -> NDArray[np.intp]:
    return np.fromiter(token_ids, np.intp, len(token_ids))
