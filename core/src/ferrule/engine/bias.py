"""All that forbids or favours a token, as one bias on the logits.

That is `logit_bias`, `allowed_token_ids`, `bad_words`, `min_tokens` and a grammar's mask.
"""

import math
from collections.abc import Collection

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import Bias

from .matchers import Mask, Matchers
from .sequences import NEVER, Job, Rows


def review_biases(rows: Rows, due: list[int], matchers: Matchers) -> list[Bias]:
    """The biases for the draws that these rows were last given, where they have changed."""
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
        nothing = np.zeros(-(-rows.vocab_size // 8), np.uint8)
        return Bias(row, nothing, np.empty(0, np.int32), np.empty(0, np.float32))
    output_ids = rows.tokens(row)[job.prompt_len :]
    is_too_short = len(output_ids) + rows.num_pending[row] <= request.min_tokens
    banned = job.bad_words.completing(output_ids)
    if is_too_short:
        banned |= request.stop_token_ids
    if not job.depends_on_last_token:
        review_at = job.prompt_len + request.min_tokens if is_too_short else NEVER
        rows.review_at[row] = min(review_at, NEVER)
    sequence.bias = sequence.bias or RowBias(job, rows.vocab_size)
    return sequence.bias.next(row, banned, mask)


class RowBias:
    """The part of a running sequence's bias that never changes, and its last mask."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        request = job.request
        is_allowed = np.full(vocab_size, request.allowed_token_ids is None)
        is_allowed[_indices(request.allowed_token_ids or ())] = True
        is_allowed[_indices(job.bad_words.endings)] = False
        token_ids = _indices(request.logit_bias)
        values = np.fromiter(request.logit_bias.values(), np.float32)
        is_finite = values > -math.inf
        is_allowed[token_ids[~is_finite]] = False
        self._token_ids, self._values = token_ids[is_finite], values[is_finite]
        self._vocab_size, self._allowed = vocab_size, np.packbits(is_allowed, bitorder="little")
        self._stops = self._mask_of(request.stop_token_ids)
        self._last = b""

    def next(self, row: int, banned: set[int], mask: Mask | None) -> Bias | None:
        """None if the row's bias can stay."""
        allowed = self._allowed & ~self._mask_of(banned) if banned else self._allowed
        if mask is not None:
            allowed = self._constrained(allowed, mask)
        last, self._last = self._last, allowed.tobytes()
        return None if self._last == last else Bias(row, allowed, self._token_ids, self._values)

    def _constrained(self, allowed: Mask, mask: Mask) -> Mask:
        """Stop tokens wait until the text is complete, and no ban holds them if it cannot go on."""
        fits, stops = mask[: len(allowed)], self._stops
        is_complete = mask[self._vocab_size // 8] >> self._vocab_size % 8 & 1
        going_on = allowed & fits & ~stops
        if not going_on.any():
            return stops if is_complete else stops & fits
        return going_on | allowed & stops if is_complete else going_on

    def _mask_of(self, token_ids: Collection[int]) -> Mask:
        is_listed = np.zeros(self._vocab_size, bool)
        is_listed[_indices(token_ids)] = True
        return np.packbits(is_listed, bitorder="little")


def _indices(token_ids: Collection[int]) -> Ints:
    return np.fromiter(token_ids, np.int32, len(token_ids))
