"""The thinking that some models do between `<think>` and `</think>`, before they answer."""

import enum
from typing import Any

from ferrule.backend.layout import Ints

from . import checks
from .markers import in_lark, special_id
from .tokenizer import Tokenizer

OPENING, CLOSING = "<think>", "</think>"
MAX_NEWLINES = 2
"""After the closing tag, this many are no part of the answer."""

# They differ only in whether the template opens the tag, and the prompt shows that.
_PARSERS = ("deepseek_r1", "qwen3")
_TAIL_TOKENS = 16


class Thinking(enum.Enum):
    """Where a reply begins."""

    POSSIBLE = enum.auto()
    BEGUN = enum.auto()
    OVER = enum.auto()


def reasoning_parser(name: str, value: Any) -> str | None:
    return None if value == "" else checks.choice(name, value, _PARSERS)


def thinking_after(prompt_ids: Ints, tokenizer: Tokenizer) -> Thinking:
    """Only the prompt's very end counts, so a tag in somebody's message changes nothing."""
    tail = tokenizer.decode(prompt_ids[-_TAIL_TOKENS:].tolist()).rstrip()
    if tail.endswith(OPENING):
        return Thinking.BEGUN
    return Thinking.OVER if tail.endswith(CLOSING) else Thinking.POSSIBLE


def thinking_rules(thinking: Thinking, tokenizer: Tokenizer) -> str:
    """Lark whose rule `thinking` is all that may come before the answer."""
    if thinking is Thinking.OVER:
        return ""
    opening, closed = in_lark(tokenizer, OPENING), "/(?s:.*)" + CLOSING.replace("/", r"\/")
    if special_id(tokenizer, CLOSING) is None:
        thought = f"thought[lazy]: {closed}/"
    else:  # spelt out in plain tokens, the tag would end the thinking for the parser alone
        thought = f"thought: TEXT {in_lark(tokenizer, CLOSING)}\n"
        thought += f"TEXT: /(?s:.*)/ & ~{closed}(?s:.*)/"
    rest = rf"thought /\n{{1,{MAX_NEWLINES}}}/?"
    rule = rest if thinking is Thinking.BEGUN else f"({opening} {rest})?"
    return f"thinking: {rule}\n{thought}"
