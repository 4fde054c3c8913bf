"""Token ids become text, piece by piece or all at once, with the same result.

A token's text depends on its neighbours: a character may span several, and some tokenizers drop
the space that begins a text. So new tokens are decoded behind a few old ones, the context, and
the context's own text is cut from the front.
"""

from typing import NamedTuple

from .tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what the bytes of half a character decode to
_CONTEXT_SIZES = (*range(1, 9), 16, 64, 256)
_MAX_PENDING = 16  # tokens in a row that end in no whole character


class _Context(NamedTuple):
    token_ids: list[int]
    text: str


class Detokenizer:
    """How to decode what follows one prompt. All its samples share this."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: list[int],
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
        kept_ids: frozenset[int] = frozenset(),
    ) -> None:
        """`kept_ids` are special tokens that are never skipped."""
        self.tokenizer = tokenizer
        self.skips_special_tokens = skip_special_tokens
        self.kept_ids = kept_ids
        self.joins_special_tokens = not skip_special_tokens and not spaces_between_special_tokens
        self.context = self._find_context(prompt_ids)

    def whole(self, token_ids: list[int]) -> str:
        """What a stream of these tokens joins to, as a rule from one call to the tokenizer."""
        text = self.decode_after(self.context, token_ids)
        # With byte fallback, one stray byte spoils its whole run, which a stream has sent by then.
        is_spoilt = self.tokenizer.has_byte_fallback and _UNFINISHED in text
        if is_spoilt or self.joins_special_tokens:
            stream = TextStream(self)
            return "".join(map(stream.add, token_ids)) + stream.flush()
        return text

    def decode(self, token_ids: list[int]) -> str:
        if self.kept_ids and self.skips_special_tokens:
            special, kept = self.tokenizer.special_ids, self.kept_ids
            return self.tokenizer.decode([i for i in token_ids if i in kept or i not in special])
        return self.tokenizer.decode(token_ids, skip_special_tokens=self.skips_special_tokens)

    def decode_after(self, context: _Context, token_ids: list[int]) -> str:
        text = self.decode(context.token_ids + token_ids)
        if text.startswith(context.text):
            return text[len(context.text) :]
        return self.decode(token_ids)

    def _find_context(self, prompt_ids: list[int]) -> _Context:
        """The shortest end of the prompt that is some text, in whole characters."""
        for size in _CONTEXT_SIZES:
            text = self.decode(prompt_ids[-size:])
            if text and not text.startswith(_UNFINISHED) and not text.endswith(_UNFINISHED):
                return _Context(prompt_ids[-size:], text)
        # A prompt that ends in half a character must not take bytes from the output.
        token_ids = self.tokenizer.anchor_ids if text else prompt_ids[-size:]
        return _Context(token_ids, self.decode(token_ids))


class TextStream:
    """One sample's text. The work for a token does not grow with the text's length."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._context = detokenizer.context
        self._pending_ids: list[int] = []
        self._num_sent = 0  # characters of the pending tokens' text
        self._follows_special = False
        tokenizer = detokenizer.tokenizer
        is_plain = tokenizer.is_piecewise and not detokenizer.joins_special_tokens
        self._text_of = tokenizer.token_text if is_plain else None

    def add(self, token_id: int) -> str:
        """The characters that this token completes."""
        detokenizer = self._detokenizer
        is_special = token_id in detokenizer.tokenizer.special_ids
        if is_special and detokenizer.skips_special_tokens and token_id not in detokenizer.kept_ids:
            return ""
        if (
            self._text_of
            and self._context.text
            and not self._pending_ids
            and _UNFINISHED not in (piece := self._text_of(token_id))
        ):
            return piece
        self._pending_ids.append(token_id)
        text = detokenizer.decode_after(self._context, self._pending_ids)
        piece = text.rstrip(_UNFINISHED)[self._num_sent :]
        self._num_sent += len(piece)
        if self._num_sent == len(text) and (alone := detokenizer.decode(self._pending_ids)):
            self._context = _Context(self._pending_ids, alone)
            self._pending_ids, self._num_sent = [], 0
        elif len(self._pending_ids) > _MAX_PENDING:
            piece += self._settle(text)
        if is_special and self._follows_special and detokenizer.joins_special_tokens:
            piece = detokenizer.decode([token_id])
        self._follows_special = is_special
        return piece

    def flush(self) -> str:
        """At the end: U+FFFD for a character that was never completed."""
        return self._detokenizer.decode_after(self._context, self._pending_ids)[self._num_sent :]

    def _settle(self, text: str) -> str:
        """Let go of a long run of stray bytes, but for the last few, which may yet be completed."""
        detokenizer, pending = self._detokenizer, self._pending_ids
        for cut in range(len(pending) - 4, len(pending) - 8, -1):
            head, tail = detokenizer.decode_after(self._context, pending[:cut]), pending[cut:]
            if head + (rest := detokenizer.decode(tail)) == text and (rest or not text):
                piece = head[self._num_sent :]
                self._context = _Context([], "") if text else self._context
                self._pending_ids, self._num_sent = tail, max(self._num_sent - len(head), 0)
                return piece
        return ""
