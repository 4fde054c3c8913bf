"""A transformers tokenizer, and the few things that the engine asks of it."""

import json
from contextlib import suppress
from typing import Any

from ferrule.weights.source import ModelSource

# With no tokenizer files, transformers builds a vocabulary of a few placeholders and says nothing.
_MAX_PLACEHOLDERS = 2


class Tokenizer:
    """A model may have more ids than its tokenizer. Those decode to nothing."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        self.eos_token_id: int | None = wrapped.eos_token_id
        self.special_ids = frozenset(
            token_id for token_id, token in wrapped.added_tokens_decoder.items() if token.special
        )
        self.native: Any = getattr(wrapped, "backend_tokenizer", None)
        """The `tokenizers.Tokenizer` inside, which a model's own class may lack."""
        self._size = len(wrapped)
        self._token_texts: dict[int, str] = {}
        self._partial_tokens: dict[int, bytes] = {}
        self.chat_templates: dict[object, Any] = {}
        self.reply_formats: dict[object, Any] = {}
        """Caches for `ChatTemplate` and `ModelFormat`, which last as long as this tokenizer."""
        self.is_byte_level = type(getattr(self.native, "decoder", None)).__name__ == "ByteLevel"
        """Then a text is its tokens' bytes, end to end."""
        self.is_piecewise = self.is_byte_level or _decodes_as_sentencepiece(self.native)
        """Then a token of whole characters reads the same after any text."""
        self.anchor_ids = self.encode("a", add_special_tokens=False)
        """Some plain text, for tokens that must not be decoded as a text's first."""
        self.has_byte_fallback = wrapped.convert_tokens_to_ids("<0x80>") not in (
            None,
            wrapped.unk_token_id,
        )

    @classmethod
    def load(cls, source: ModelSource, *, trust_remote_code: bool) -> "Tokenizer":
        way_out = "name another with tokenizer=, or pass skip_tokenizer_init=True and token ids"
        if file := source.gguf:
            from .gguf_tokenizer import build_tokenizer

            try:
                return cls(build_tokenizer(file, source.name))
            except ValueError as error:
                raise ValueError(f"{error}; {way_out}") from error

        from .hf_tokenizer import load_hf_tokenizer

        try:
            wrapped = load_hf_tokenizer(source, trust_remote_code=trust_remote_code)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ValueError(
                    f"the tokenizer of {source.name!r} is code that comes with the model; read "
                    "that code, and pass trust_remote_code=True to run it"
                ) from error
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            raise ValueError(
                f"the tokenizer of {source.name!r} cannot be loaded ({cause}); {way_out}"
            ) from error
        if len(wrapped) - len(wrapped.added_tokens_decoder) <= _MAX_PLACEHOLDERS:
            raise ValueError(f"{source.name!r} has no tokenizer files; {way_out}")
        return cls(wrapped)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.wrapped.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = False) -> str:
        if self.native is not None:
            return self.native.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return self.wrapped.decode(
            [token_id for token_id in token_ids if token_id < self._size],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    def token_text(self, token_id: int) -> str:
        """How a token reads in the middle of a text, so with its leading space."""
        if token_id not in self._token_texts:
            joined = self.decode([*self.anchor_ids, token_id])
            self._token_texts[token_id] = joined.removeprefix(self.decode(self.anchor_ids))
        return self._token_texts[token_id]

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which unlike its text show which part of a character it is."""
        text = self.token_text(token_id)
        if "\ufffd" not in text or self.native is None:
            return text.encode()
        if token_id not in self._partial_tokens:
            self._partial_tokens[token_id] = _spell(self.native, token_id) or text.encode()
        return self._partial_tokens[token_id]


def _decodes_as_sentencepiece(native: Any) -> bool:
    """It spells each token out, joins them, and may take a space from the front."""
    decoder: Any = getattr(native, "decoder", None)
    if type(decoder).__name__ != "Sequence":
        return False
    match json.loads(decoder.__getstate__())["decoders"]:
        case [{"type": "Replace"}, {"type": "ByteFallback"}, {"type": "Fuse"}, *rest]:
            return rest in ([], [{"type": "Strip", "content": " ", "start": 1, "stop": 0}])
    return False


def _spell(native: Any, token_id: int) -> bytes | None:
    """Ask llguidance about one token. Over a whole vocabulary it holds the GIL for a second."""
    import tokenizers
    from llguidance import LLTokenizer

    alone = tokenizers.Tokenizer(tokenizers.models.BPE({native.id_to_token(token_id): 0}, []))
    alone.decoder = native.decoder
    with suppress(ValueError):  # a decoder that knows no bytes
        # 0xFF is llguidance's mark for a special token, and it leaves that out.
        return LLTokenizer(alone.to_str(), slices=[]).decode_bytes([0]) or b"\xff"
    return None
