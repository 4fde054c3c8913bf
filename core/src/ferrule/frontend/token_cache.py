"""The token ids of earlier turns, so that a long conversation is not tokenised afresh each time.

A tokenizer first cuts its text at the added tokens, and then takes each part by itself. So a chat
that is cut just before such tokens gives, piece by piece, exactly the ids of the whole.
"""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from hashlib import sha256
from typing import Any

import numpy as np
from cachetools import LRUCache

from ferrule._locks import ForkSafe
from ferrule.backend.layout import Ints
from ferrule.text.tokenizer import Tokenizer

_MAX_BYTES = 2**27  # some 15 million tokens with their text
_MIN_PIECE_CHARS = 1024
_ENTRY_BYTES = 512  # beside its text and its ids


class TokenCache:
    """Several threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer, max_bytes: int = _MAX_BYTES) -> None:
        self._tokenizer = tokenizer
        self._pieces = LRUCache[tuple[bytes, str], tuple[Ints, int]](max_bytes, lambda x: x[1])
        self._lock = ForkSafe(threading.Lock)
        self._boundaries = lru_cache(16)(self._find_boundaries)

    def encode(
        self,
        text: str,
        encode: Callable[[str], list[int]],
        *,
        template: str,
        has_escapes: bool,
        salt: str | None,
    ) -> Ints:
        """Give the ids of `encode(text)`, for a chat that `template` has rendered.

        Only chats with the same `salt` share pieces, or timing would tell what another has said.
        """
        *earlier, last = _cut(text, self._boundaries(template))
        scope = sha256(ascii((salt, has_escapes and template)).encode()).digest()
        parts = [self._piece(scope, piece, encode) for piece in earlier]
        return np.concatenate([*parts, np.array(encode(last), np.int32)])

    def _piece(self, scope: bytes, text: str, encode: Callable[[str], list[int]]) -> Ints:
        with self._lock:
            if known := self._pieces.get((scope, text)):
                return known[0]
        token_ids = np.array(encode(text), np.int32)
        nbytes = _ENTRY_BYTES + sys.getsizeof(text) + token_ids.nbytes
        if nbytes <= self._pieces.maxsize:
            with self._lock:
                self._pieces[scope, text] = token_ids, nbytes
        return token_ids

    def _find_boundaries(self, template: str) -> re.Pattern[str]:
        """Match the template's tokens before which the tokenizer is sure to cut."""
        wrapped = self._tokenizer.wrapped
        added = list(wrapped.added_tokens_decoder.values()) if _cuts_first(self._tokenizer) else []
        written = (
            token.content
            for token in added
            if token.content in template or token.content in (wrapped.bos_token, wrapped.eos_token)
        )
        safe = (content for content in written if _always_begins_a_part(content, added))
        return re.compile("|".join(map(re.escape, safe)) or r"\A(?!)")


def _cut(text: str, boundaries: re.Pattern[str]) -> Iterator[str]:
    """Each cut depends only on the text up to it, so a longer chat has the same earlier pieces."""
    start = 0
    while match := boundaries.search(text, start + _MIN_PIECE_CHARS):
        yield text[start : match.start()]
        start = match.start()
    yield text[start:]


def _cuts_first(tokenizer: Tokenizer) -> bool:
    """A model's own class may do anything to a text."""
    from transformers import PreTrainedTokenizerFast

    kind = type(tokenizer.wrapped)
    return not tokenizer.wrapped.split_special_tokens and all(
        getattr(kind, name, None) is getattr(PreTrainedTokenizerFast, name)
        for name in ("encode", "_encode_plus")
    )


def _always_begins_a_part(content: str, added: list[Any]) -> bool:
    """Say whether no text before this token can take part in a match that reaches it."""
    if re.match(r"[\w\s]", content):  # an earlier token may strip it, or need its word to end
        return False
    for token in added:
        looks_back = token.lstrip or token.single_word or token.normalized
        for start, character in enumerate(token.content):
            if character == content[0] and (start or looks_back):
                rest = token.content[start:]
                if rest.startswith(content) or content.startswith(rest):
                    return False
    return True
