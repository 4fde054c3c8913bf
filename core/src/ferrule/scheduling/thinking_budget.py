"""Ending a sample's thinking for it, once it has used up its budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.backend.layout import Ints

from .grammar.grammar import SPECIAL

_RECENT_TOKENS = 64  # more than any marker has


@dataclass(frozen=True)
class ThinkingBudget:
    max_tokens: int
    """The length of the output at which the closing marker is forced."""
    opening: bytes
    """Empty if the prompt has begun the thinking."""
    max_lead_bytes: int
    """The most that may come before the opening."""
    endings: tuple[bytes, ...]
    """Any of these shows that the thinking is over."""
    closing_ids: tuple[int, ...]


class ThinkingWatch:
    """Follows one sample from its budget's end. It reads bytes, as a marker has many spellings."""

    def __init__(self, budget: ThinkingBudget, vocabulary: Sequence[bytes]) -> None:
        self.is_over = False
        self._budget, self._vocabulary = budget, vocabulary
        self._num_read = 0

    def forced_token(self, output_ids: Ints) -> int | None:
        budget = self._budget
        if self.is_over or len(output_ids) < budget.max_tokens:
            return None
        window = budget.max_lead_bytes + len(budget.opening)
        if budget.opening not in (start := self._text(output_ids[:window])[:window]):
            self.is_over = len(start) == window
            return None
        news = self._text(output_ids[max(self._num_read - _RECENT_TOKENS, 0) :])
        self._num_read = len(output_ids)
        if any(ending in news for ending in budget.endings):
            self.is_over = True
            return None
        closing = budget.closing_ids
        recent = tuple(output_ids[-len(closing) :].tolist())
        counts = range(len(closing) - 1, 0, -1)
        return closing[next((n for n in counts if recent[-n:] == closing[:n]), 0)]

    def _text(self, token_ids: Ints) -> bytes:
        return b"".join(self._vocabulary[i] for i in token_ids.tolist()).replace(SPECIAL, b"")
