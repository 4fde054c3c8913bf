"""A marker such as `<tool_call>` is plain text to one tokenizer, and a special token to another."""

import json

from .tokenizer import Tokenizer


def special_id(tokenizer: Tokenizer, marker: str) -> int | None:
    token_id = tokenizer.wrapped.convert_tokens_to_ids(marker)
    is_special = token_id in tokenizer.special_ids  # but so is the id of any unknown token
    is_exact = is_special and tokenizer.wrapped.convert_ids_to_tokens(token_id) == marker
    return token_id if is_exact else None


def quote(text: str) -> str:
    """A string in Lark, which takes neither a surrogate pair nor a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
