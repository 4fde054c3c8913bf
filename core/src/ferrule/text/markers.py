"""A marker such as `<tool_call>` is plain text to one tokenizer, and a special token to another."""

import json
from collections.abc import Iterable

from .tokenizer import Tokenizer


def special_id(tokenizer: Tokenizer, marker: str) -> int | None:
    token_id = tokenizer.wrapped.convert_tokens_to_ids(marker)
    is_special = token_id in tokenizer.special_ids  # but so is the id of any unknown token
    is_exact = is_special and tokenizer.wrapped.convert_ids_to_tokens(token_id) == marker
    return token_id if is_exact else None


def special_ids(tokenizer: Tokenizer, markers: Iterable[str]) -> frozenset[int]:
    found = (special_id(tokenizer, marker) for marker in markers)
    return frozenset(token_id for token_id in found if token_id is not None)


def in_lark(tokenizer: Tokenizer, marker: str) -> str:
    token_id = special_id(tokenizer, marker)
    return quote(marker) if token_id is None else f"<[{token_id}]>"


def quote(text: str) -> str:
    """A string in Lark, which takes neither a surrogate pair nor a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
