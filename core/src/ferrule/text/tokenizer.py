"""A transformers tokenizer, and the few things that the engine asks of it."""

import codecs
import re
from pathlib import Path
from typing import Any

from ferrule.weights.source import ModelSource

# With no tokenizer files, transformers builds a vocabulary of a few placeholders and says nothing.
_MAX_PLACEHOLDERS = 2

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """A model may have more ids than its tokenizer. Those decode to nothing."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        self.eos_token_id: int | None = wrapped.eos_token_id
        self.special_ids = frozenset(
            token_id for token_id, token in wrapped.added_tokens_decoder.items() if token.special
        )
        self._native = getattr(wrapped, "backend_tokenizer", None)
        self._size = len(wrapped)
        self._token_texts: dict[int, str] = {}
        self.is_byte_level = type(getattr(self._native, "decoder", None)).__name__ == "ByteLevel"
        """Then a text is its tokens' bytes, end to end."""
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

        folder = Path(source.name).expanduser()
        try:
            wrapped = _from_pretrained(
                folder if folder.is_dir() else source.name,
                revision=source.revision,
                cache_dir=source.download_dir,
                token=source.token,
                trust_remote_code=trust_remote_code,
            )
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ValueError(
                    f"the tokenizer of {source.name!r} is code that comes with the model; read "
                    "that code, and pass trust_remote_code=True to run it"
                ) from error
            if marked := _marked_file(folder):
                raise ValueError(
                    f"{marked} begins with a byte-order mark, which transformers cannot read when "
                    "it loads the tokenizer; save it as UTF-8 with no BOM"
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
        if self._native is not None:
            return self._native.decode(token_ids, skip_special_tokens=skip_special_tokens)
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
        """Unlike its text, these show which part of a character a token is."""
        text = self.token_text(token_id)
        if "\ufffd" in text:
            piece = self.wrapped.convert_ids_to_tokens(token_id)
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            spelt = piece.translate(_BYTE_OF).encode("latin-1", errors="replace")
            if spelt.decode(errors="replace") == text:
                return spelt
        return text.encode()


def _from_pretrained(name: str | Path, **options: Any) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig  # takes seconds

    try:
        return AutoTokenizer.from_pretrained(name, **options)
    except KeyError as error:  # 5.17 refuses Phi-3's "su" rope, which is nothing to a tokenizer
        if "rope_parameters" not in str(error):
            raise
    fields, _ = PreTrainedConfig.get_config_dict(name, **options)
    config = AutoConfig.for_model(fields["model_type"], name_or_path=str(name))
    return AutoTokenizer.from_pretrained(name, config=config, **options)


def _marked_file(folder: Path) -> Path | None:
    """Editors and shells on Windows add the mark."""
    for path in sorted(folder.glob("*.json")):
        if path.is_file() and path.name.startswith(("config", "token", "special", "added")):
            with path.open("rb") as file:
                if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE)):
                    return path
    return None
