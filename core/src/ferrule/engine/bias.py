"""All that forbids or favours a token, as one bias on the logits.

That is `logit_bias`, `allowed_token_ids`, `bad_words`, `min_tokens` and a grammar's mask.
"""

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import Bias

from .automaton import START
from .matchers import Mask, Matchers
from .sequences import NEVER, Rows
from .token_rules import TokenRules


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
    if not job.depends_on_last_token:
        review_at = job.prompt_len + request.min_tokens if is_too_short else NEVER
        rows.review_at[row] = min(review_at, NEVER)
    sequence.bias = sequence.bias or RowBias(job.rules)
    return sequence.bias.next(row, output_ids, mask, may_stop=not is_too_short)


class RowBias:
    """How far a running sequence is into a bad word, and its last mask."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._state, self._num_seen = START, 0
        self._last = b""

    def next(self, row: int, output_ids: Ints, mask: Mask | None, *, may_stop: bool) -> Bias | None:
        """None if the row's bias can stay."""
        rules = self._rules
        allowed = rules.allowed if may_stop else rules.allowed & ~rules.stops
        if words := rules.bad_words:
            self._state = words.leads.after(output_ids[self._num_seen :].tolist(), self._state)
            self._num_seen = len(output_ids)
            if endings := words.completing(self._state):
                allowed = allowed & ~rules.mask_of(np.concatenate(endings))
        if mask is not None:
            allowed = self._constrained(allowed, mask)
        last, self._last = self._last, allowed.tobytes()
        return None if self._last == last else Bias(row, allowed, *rules.bias)

    def _constrained(self, allowed: Mask, mask: Mask) -> Mask:
        """Stop tokens wait until the text is complete, and no ban holds them if it cannot go on."""
        fits, stops = mask[: len(allowed)], self._rules.stops
        end = self._rules.vocab_size
        is_complete = mask[end // 8] >> end % 8 & 1
        going_on = allowed & fits & ~stops
        if not going_on.any():
            return stops if is_complete else stops & fits
        return going_on | allowed & stops if is_complete else going_on
