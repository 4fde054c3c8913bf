"""How byte-level tokenizers cut a text into words. A GGUF file gives only a name for the rule."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_BLANKS}"


def _whole_words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_BLANKS}"


def _cased_words(number: str, ending: str = "") -> str:
    """A capital letter after a small one starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_BLANKS}"


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it made."""
    composes: bool = False
    """The text is brought to Unicode's NFC first."""
    prefers_whole_words: bool = False
    """A word that is a token is taken as one, whatever the merges would make of it."""
    adds_bos: bool = False

    def pre_tokenizer(self) -> Any:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_NAMES = {
    "dbrx smaug-bpe": Splitter((_whole_words(_THREE_DIGITS),)),
    "deepseek-coder": Splitter(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "gpt-2": Splitter((_GPT2,)),
    "gpt-4o": Splitter((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "llama-bpe llama-v3 llama3": Splitter(
        (_whole_words(_THREE_DIGITS),), prefers_whole_words=True, adds_bos=True
    ),
    "mpt olmo": Splitter((_GPT2,), composes=True),
    "qwen2 deepseek-r1-qwen": Splitter((_whole_words(_DIGIT),), composes=True),
    "refact smollm starcoder": Splitter((_DIGIT, _GPT2)),
    "tekken": Splitter((_cased_words(_DIGIT),), prefers_whole_words=True, adds_bos=True),
}
SPLITTERS = {name: splitter for names, splitter in _NAMES.items() for name in names.split()}
