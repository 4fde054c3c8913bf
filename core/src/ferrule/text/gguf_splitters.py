"""How BPE tokenizers cut a text into words. A GGUF file gives only a name for the rule."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGN = r"[^\s\p{L}\p{N}]"
_SIGNS = rf" ?{_SIGN}+"
_LINES = r"\s*[\r\n]+"
_BLANKS = r"\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # counted from the right
_KANJI_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_NOT_DEEPSEEKS_LETTERS = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    "\U00010570-\U000105bf\U00010d50-\U00010d8f\U00016e40-\U0001dfff"
)
_BETWEEN_STOPS = " ?[^\\s()|.,!?\u2026\u3001\u3002\uff0c\u0964\u06d4\u060c]+"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_BLANKS}"


def _whole_words(
    number: str,
    *,
    contraction: str = _CONTRACTION,
    word: str = r"\p{L}+",
    signs: str = rf"{_SIGNS}[\r\n]*",
    lines: str = _LINES,
    blanks: str = _BLANKS,
) -> str:
    """Write GPT-4's rule, or a variation of it."""
    return "|".join(filter(None, (contraction, _LEAD + word, number, signs, lines, blanks)))


def _cased_words(
    number: str, ending: str = "", *, signs: str = rf"{_SIGNS}[\r\n/]*", letters: str = ""
) -> str:
    """Write a rule in which a capital letter after a small one starts a new word."""
    upper, lower = (
        rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}{letters}]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = (f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")
    return "|".join(filter(None, (*words, number, signs, _LINES, _BLANKS)))


def _deepseek_words(after_signs: str = rf"[\r\n]*|{_LINES}") -> str:
    words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    return rf"{words}| ?[\p{{P}}\p{{S}}]+{after_signs}|{_BLANKS}"


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it made."""
    composes: bool = False
    """The text is brought to Unicode's NFC first."""
    prefers_whole_words: bool = False
    """A word that is a token is taken as one, whatever the merges would make of it."""
    adds_bos: bool = False
    is_byte_level: bool = True
    """If not, tokens are spelt as SentencePiece spells them, and the text is not cut."""

    def pre_tokenizer(self) -> Any:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


def _cuts(*patterns: str, **flags: bool) -> Splitter:
    return Splitter(patterns, **flags)


_ENDING = f"{_CONTRACTION}?"
_GPT4, _GPT4O = _cuts(_whole_words(_THREE_DIGITS)), _cuts(_cased_words(_THREE_DIGITS, _ENDING))
_QWEN = _whole_words(_DIGIT)
_HALVING_BLANKS = "".join(rf"\s{{{2**n}}}(?!\S)|" for n in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"

_NAMES = {
    # GPT-2's rule
    "a.x-4.0 exaone4 gigachat gpt-2 granite-docling jais mellum phi-2 trillion": _cuts(_GPT2),
    "jina-de jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es": _cuts(_GPT2),
    "modern-bert roberta-bpe": _cuts(_GPT2),
    "mpt olmo": _cuts(_GPT2, composes=True),
    "codeshell exaone mellum2 minerva-7b refact smollm starcoder": _cuts(_DIGIT, _GPT2),
    "command-r": _cuts(_DIGIT, _GPT2, composes=True),
    "default": _cuts(r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}"),
    "falcon": _cuts(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "chameleon": _cuts(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        _DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        _GPT2,
        adds_bos=True,
    ),
    # GPT-4's
    "chatglm-bpe dbrx smaug-bpe": _GPT4,
    "glm4 glm5": replace(_GPT4, prefers_whole_words=True),
    "falcon-h1 falcon3 jina-v5-nano lfm2 llama-bpe llama-v3 llama3 midm-2.0": replace(
        _GPT4, prefers_whole_words=True, adds_bos=True
    ),
    "deepseek-r1-qwen qwen2": _cuts(_QWEN, composes=True),
    "domyn-edge f2llmv2 grok-2 hunyuan kormo megrez solar-open stablelm2": _cuts(_QWEN),
    "bailingmoe bailingmoe2 llada-moe": _cuts(_whole_words(_DIGIT, lines=r"\s*[\r\n]")),
    "exaone-moe": _cuts(
        _whole_words(
            _DIGIT,
            word=r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
            signs=rf"{_SIGNS}[\r\n/]?",
            lines=r"\s*[\r\n]",
        )
    ),
    "jais-2": _cuts(_whole_words(_THREE_DIGITS, blanks=_HALVING_BLANKS)),
    "k2-horizon": _cuts(_whole_words(_THREE_DIGITS, word="[\\p{L}\\p{M}\u200c\u200d]+")),
    "laguna": _cuts(r"\n+", _QWEN),
    "minicpm5": _cuts(_THREE_DIGITS, _whole_words(_DIGITS), prefers_whole_words=True),
    "qwen35": _cuts(
        _whole_words(_DIGIT, word=r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
    ),
    "seed-coder": _cuts(_whole_words(_DIGIT, signs=_SIGNS)),
    "ufakzeka": _cuts(_whole_words(_DIGIT, contraction="")),
    # GPT-4o's
    "gpt-4o kanana2 llama4 minimax-m2 talkie": _GPT4O,
    "granite-embed-multi-97m inkling2": replace(_GPT4O, prefers_whole_words=True),
    "pixtral tekken": _cuts(_cased_words(_DIGIT), prefers_whole_words=True, adds_bos=True),
    "tekken-num3": _cuts(_cased_words(_THOUSANDS), prefers_whole_words=True, adds_bos=True),
    "cohere2moe tiny_aya": _cuts(r"\d{1,3}(?=(?:\d{3})*\b)", *_GPT4O.patterns),
    "flint": _cuts(
        _THREE_DIGITS, _KANJI_AND_KANA, _cased_words("", _ENDING, signs=r" ?[\p{P}\p{S}]+[\r\n]*")
    ),
    "kimi-k2": _cuts(
        r"\p{Han}+|"
        + _cased_words(_THREE_DIGITS, _ENDING, signs=rf"{_SIGNS}[\r\n]*", letters=r"&&[^\p{Han}]")
    ),
    "youtu": _cuts(
        "[\uac00-\ud7a3\u3131-\u318e]+|[\u3105-\u312f]+|"
        "[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c\uff1a\uff1b]+|"
        + _KANJI_AND_KANA,
        _cased_words(_DIGIT, _ENDING),
        prefers_whole_words=True,
    ),
    # DeepSeek's
    "deepseek-coder": _cuts(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT),
    "deepseek-llm": _cuts(
        r"[\r\n]",
        rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NOT_DEEPSEEKS_LETTERS}]]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _DEEPSEEK_CJK,
        _DIGITS,
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _cuts(
        _THREE_DIGITS, _KANJI_AND_KANA, _deepseek_words()
    ),
    "spark2_5": _cuts(_THREE_DIGITS, _KANJI_AND_KANA, _deepseek_words(r"|[\r\n]"), _DIGIT),
    "afmoe": _cuts(
        _THOUSANDS,
        "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff"
        "\u3400-\u4dbf\u4e00-\u9fff\ua9e0-\ua9ff\uaa60-\uaa7f\uac00-\ud7af\uf900-\ufaff"
        "\uff65-\uff9f]+",
        _deepseek_words(),
    ),
    # Others
    "bloom gpt3-finnish poro-chat": _cuts(_BETWEEN_STOPS),
    "viking": _cuts(_BETWEEN_STOPS, _DIGIT),
    "superbpe": _cuts(_DIGITS, r"(?=(?:\d{3})+(?!\d))"),
    "zonos3": _cuts(rf"{_THREE_DIGITS}| ?{_SIGN}{{2,}}[\r\n/]*| +(?!\S)"),
    "domyn-small gemma4 granite-embed-multi-311m sarvam-moe": _cuts(is_byte_level=False),
}
SPLITTERS = {name: splitter for names, splitter in _NAMES.items() for name in names.split()}


def is_gpt2s(tokens: Iterable[str]) -> bool:
    """Say whether a byte-level vocabulary was learnt under GPT-2's rule.

    Then that rule cuts none of its ASCII tokens, and it has tokens that a finer rule would cut.
    """
    blanks = str.maketrans("ĠĊčĉ", " \n\r\t")
    texts = {text for token in tokens if (text := token.translate(blanks)).isascii()}
    cut = pre_tokenizers.Split(Regex(_GPT2), "isolated").pre_tokenize_str
    is_whole = all(len(cut(text)) == 1 for text in texts if "'" not in text)
    return is_whole and {" 2000", ").", "\n\n"} <= texts
