"""Where a reply begins, as to the thinking that some models do before they answer."""

import enum

from .formats import ReplyFormat

MAX_NEWLINES = 2
"""After the closing marker, this many are no part of the answer."""


class Thinking(enum.Enum):
    POSSIBLE = enum.auto()
    BEGUN = enum.auto()
    OVER = enum.auto()


def thinking_after(prompt: str, format: ReplyFormat) -> Thinking:
    """Only the prompt's very end counts, so a marker in somebody's message changes nothing."""
    if format.reasoning is None:
        return Thinking.OVER
    opening, closing = (marker.strip() for marker in format.reasoning)
    if prompt.rstrip().endswith(opening):
        return Thinking.BEGUN
    is_over = prompt.rstrip().endswith(closing) and not format.restart
    return Thinking.OVER if is_over else Thinking.POSSIBLE
