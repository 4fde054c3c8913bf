"""One running sequence's bias on the logits, which is sent again only when it changes."""

import numpy as np

from ferrule.backend.layout import Ints
from ferrule.worker.protocol import Bias

from .automaton import START
from .grammar.matchers import Mask
from .token_rules import TokenRules


class RowBias:
    """How far a running sequence is into a bad word, and its last mask."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._state, self._num_seen = START, 0
        self._last = b""

    def next(
        self,
        row: int,
        output_ids: Ints,
        mask: Mask | None,
        forced_id: int | None,
        *,
        may_stop: bool,
    ) -> Bias | None:
        """None if the row's bias can stay. A forced token waits while a rule forbids it."""
        rules = self._rules
        allowed = rules.allowed if may_stop else rules.allowed & ~rules.stops
        if words := rules.bad_words:
            self._state = words.leads.after(output_ids[self._num_seen :].tolist(), self._state)
            self._num_seen = len(output_ids)
            if endings := words.completing(self._state):
                allowed = allowed & ~rules.mask_of(np.concatenate(endings))
        if mask is not None:
            allowed = self._constrained(allowed, mask)
        if forced_id is not None and allowed[forced_id // 8] >> forced_id % 8 & 1:
            allowed = rules.mask_of(np.array([forced_id], np.int32))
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
