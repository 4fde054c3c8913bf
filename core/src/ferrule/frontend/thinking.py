"""What a request needs where the model may think before it answers."""

from ferrule.scheduling.thinking_budget import ThinkingBudget
from ferrule.text.replies.formats import ReplyFormat
from ferrule.text.replies.parser import AnswerStart
from ferrule.text.replies.thinking import Thinking
from ferrule.text.tokenizer import Tokenizer

_MAX_LAYOUT_BYTES = 4


def thinking_budget(
    num_tokens: int, format: ReplyFormat, thinking: Thinking, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    """None if the reply cannot think. The markers do not count."""
    if not format.reasoning or thinking is Thinking.OVER:
        return None
    opening = "" if thinking is Thinking.BEGUN else format.reasoning.opening.strip()
    triggers = (call.trigger for call in format.calls if not call.is_bare)
    return ThinkingBudget(
        max_tokens=num_tokens + len(_within_text(opening, tokenizer)),
        opening=opening.encode(),
        max_lead_bytes=len(format.restart.encode()) + _MAX_LAYOUT_BYTES,
        endings=tuple(each.encode() for each in (format.reasoning.closing, *triggers)),
        closing_ids=_within_text(format.reasoning.closing, tokenizer),
    )


def answer_text(
    token_ids: list[int], format: ReplyFormat, thinking: Thinking, tokenizer: Tokenizer
) -> str:
    """Return what follows the thinking."""
    text = tokenizer.decode(token_ids)
    return AnswerStart(format, thinking).split(text, is_last=True)[1]


def _within_text(marker: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Tokenise without the space that some tokenizers put before a text."""
    before = tokenizer.encode("\n", add_special_tokens=False)
    joined = tokenizer.encode(f"\n{marker}", add_special_tokens=False)
    if joined[: len(before)] == before:
        return tuple(joined[len(before) :])
    return tuple(tokenizer.encode(marker, add_special_tokens=False))
