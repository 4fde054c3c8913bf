"""The drafts that nobody asked for: copies from a lone sequence's own text, on a strict budget.

They depend on that sequence's tokens and on the worker's `DraftCost`, and on no clock or earlier
request. So a run repeats exactly, even where rounding follows the size of a step.

Each sequence has an account, in plain steps. A draft is charged its cost, and earns a step for each
token that is accepted. None is made that could take the account below a small allowance.
"""

import numpy as np
from numpy.typing import NDArray

from ferrule.backend.layout import Ints

from ..builder import StepBuilder, most_that_fit
from .policy import DraftPolicy

MAX_TOKENS = 15
_ALLOWANCE, _ALLOWANCE_PER_TOKEN = 1.5, 0.01
_MIN_MATCH, _MAX_MATCH, _MAX_RIVALS = 4, 64, 16
_LONG_CONTEXT = 16_384  # tokens, at which attention is taken to double a draft's cost
_HOST_WORK = 0.1  # steps, for the mask or the history of one guess
_NO_DRAFT = np.empty(0, np.int32)


class Thrifty(DraftPolicy):
    """A draft would slow the other sequences, so with several it does nothing at all."""

    _has_waited = False

    def must_wait(self) -> bool:
        if self._batch.loans:
            return True
        if (row := self._due_row()) is None or not self._batch.num_pending[row]:
            return False
        self._has_waited = len(self._draft(row)) > 0  # and most likely still, with one token more
        return self._has_waited

    def extend(self, builder: StepBuilder) -> None:
        batch, rows, row = self._batch, builder.decodes, self._due_row()
        has_waited, self._has_waited = self._has_waited, False
        if row is None or not builder.has_only_decodes or batch.num_pending[row]:
            return
        draft = self._draft(row)
        if length := most_that_fit(len(draft), lambda n: self._fit(rows, np.array([n]))):
            batch.token_ids[row, batch.num_tokens[row] :][:length] = draft[:length]
            self._make_room(builder, rows, np.array([length]))
        if length or has_waited:
            batch.sequences[row].steps_saved -= self._costs(row)[length]

    def note_draft(self, row: int, length: int, num_accepted: int) -> None:
        self._batch.sequences[row].steps_saved += num_accepted

    def _due_row(self) -> int | None:
        if len(self._batch.sequences) != 1:
            return None
        ((row, sequence),) = self._batch.sequences.items()
        is_due = self._batch.num_tokens[row] >= sequence.draft_due_at
        return row if is_due and sequence.may_draft else None

    def _draft(self, row: int) -> Ints:
        """What promises the most tokens for its cost. Without one, it sets when to look again."""
        batch = self._batch
        sequence, token_ids = batch.sequences[row], batch.tokens(row)
        distance, size = longest_match(token_ids)
        if size < _MIN_MATCH:  # it grows by one with each token, at most
            sequence.draft_due_at = len(token_ids) + _MIN_MATCH - size
            return _NO_DRAFT
        num_generated = len(token_ids) - sequence.request_state.prompt_len
        budget = sequence.steps_saved + _ALLOWANCE + _ALLOWANCE_PER_TOKEN * num_generated
        costs, lengths = self._costs(row), np.arange(MAX_TOKENS + 1)
        # A copy is as likely as not to go on for half as long again.
        gains = (size / (size + 2 * lengths)).cumsum() / (1 + costs)
        room = batch.max_len[row] - len(token_ids) - batch.num_pending[row]
        gains *= (costs <= budget) & (lengths < room) & (gains > 1)
        if not (length := gains.argmax()):
            saving_up = int((costs[1] - budget) / _ALLOWANCE_PER_TOKEN)
            sequence.draft_due_at = len(token_ids) + max(saving_up, _MIN_MATCH)
        return np.resize(token_ids[-distance:], length)  # at the text's end it copies itself

    def _costs(self, row: int) -> NDArray[np.float64]:
        """[MAX_TOKENS + 1] What a draft of each length adds to a step."""
        assert self._info.draft_cost
        fixed, per_token = self._info.draft_cost
        per_token += _HOST_WORK * self._batch.needs_host[row]
        costs = fixed + per_token * np.arange(MAX_TOKENS + 1)
        return costs * (1 + self._batch.num_tokens[row] / _LONG_CONTEXT)


def longest_match(token_ids: Ints) -> tuple[int, int]:
    """How far back the text's last tokens came before, and how many did. The latest wins a tie.

    The distance is 0 for a match too short to draft from.
    """
    ends, size = np.flatnonzero(token_ids[:-1] == token_ids[-1]), 0
    while len(ends) and (size := size + 1) < _MIN_MATCH:
        ends = ends[(ends >= size) & (token_ids[ends - size] == token_ids[-1 - size])]
    if not len(ends):
        return 0, size
    ends = ends[::-1][:_MAX_RIVALS]
    back = np.arange(min(_MAX_MATCH, len(token_ids)))
    places = ends[:, None] - back
    is_equal = (places >= 0) & (token_ids[places] == token_ids[-1 - back])
    sizes = np.logical_and.accumulate(is_equal, 1).sum(1)
    return len(token_ids) - 1 - int(ends[sizes.argmax()]), int(sizes.max())
