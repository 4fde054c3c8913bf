"""One running sequence's bias on the logits, which is sent again only when it changes."""

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import Bias

from .automaton import START
from .grammar.matchers import Mask
from .token_rules import TokenRules

_UNSENT: Mask = np.empty(0, np.uint8)


class RowBias:
    """How far a running sequence is into a bad word, and the tokens that are `allowed` next."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._state, self._num_seen = START, 0
        self.allowed = _UNSENT

    def advance(
        self, output_ids: Ints, mask: Mask | str | None, forced_id: int | None, *, may_stop: bool
    ) -> bool:
        """Whether the bias has changed. A grammar's error, in place of its mask, allows nothing.

        A forced token waits while a rule forbids it.
        """
        rules = self._rules
        allowed = rules.allowed if may_stop else rules.allowed & rules.all_but_stops
        if words := rules.bad_words:
            self._state = words.leads.after(output_ids[self._num_seen :].tolist(), self._state)
            self._num_seen = len(output_ids)
            if endings := words.completing(self._state):
                allowed = allowed & ~rules.mask_of(np.concatenate(endings))
        if isinstance(mask, str):
            allowed = np.zeros_like(allowed)
        elif mask is not None:
            allowed = self._constrained(allowed, mask)
        if forced_id is not None and allows(allowed, forced_id):
            allowed = rules.mask_of(np.array([forced_id], np.int32))
        last, self.allowed = self.allowed, allowed
        return last.tobytes() != allowed.tobytes()

    def for_row(self, row: int) -> Bias:
        return Bias(row, self.allowed, *self._rules.bias)

    def resend(self) -> None:
        """The next counts as changed."""
        self.allowed = _UNSENT

    def _constrained(self, allowed: Mask, mask: Mask) -> Mask:
        """Stop tokens wait until the text is complete, and no ban holds them if it cannot go on."""
        fits, stops = mask[: len(allowed)], self._rules.stops
        end = self._rules.vocab_size
        is_complete = mask[end // 8] >> end % 8 & 1
        going_on = allowed & fits & self._rules.all_but_stops
        if not np.count_nonzero(going_on):  # three times as fast as `any`
            return stops if is_complete else stops & fits
        return going_on | allowed & stops if is_complete else going_on


def allows(mask: Mask, token_id: int) -> bool:
    return bool(mask[token_id // 8] >> token_id % 8 & 1)
