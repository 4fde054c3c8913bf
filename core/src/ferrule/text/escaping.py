"""Keeping the special tokens in untrusted text as text, on their way through a chat template.

A token is escaped by writing its first character as a long secret number, which a template's
filters leave alone. A copy of the tokenizer looks for special tokens first, and turns the numbers
back in its normalizer. So the text is tokenised in one pass, as if it had no such tokens.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

from .checks import InputError
from .tokenizer import Tokenizer

_SECRET = str(10**14 + secrets.randbelow(10**14))
_ESCAPED = re.compile(_SECRET + r"(\d{7})")


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1])), text)


class ControlTokens:
    """The tokens that only a template may write, and the starts of image placeholders."""

    def __init__(
        self, tokenizer: Tokenizer, tokens: Collection[str], placeholders: Collection[str]
    ) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens
        every = {*tokens, *placeholders}
        # Some templates write a schema's key as <key>.
        insides = {token[1:-1] for token in tokens if re.fullmatch(r"<\W.+\W>", token)}
        self._initials = {token[0] for token in every | insides}
        self._whole = _initials_of(every, or_cut_off=False)
        self._reach = max(map(len, every), default=1)
        self.any = _initials_of(every | insides, or_cut_off=True)
        self.by_initial = [
            (initial, _initials_of((initial + rest for rest in rests), or_cut_off=True))
            for initial, rests in _by_initial(every | insides)
        ]
        """`any` in parts, which scan a text many times faster."""
        self.placeholders = _initials_of(placeholders, or_cut_off=True)

    def settle(self, text: str) -> tuple[str, bool]:
        """Return a rendered chat unescaped, and whether any escape keeps a token from forming."""
        if _SECRET not in text:
            return text, False
        pieces = _ESCAPED.split(text)
        pieces[1::2] = (chr(int(code)) for code in pieces[1::2])
        plain, places = "".join(pieces), list(accumulate(map(len, pieces)))[:-1:2]
        return plain, any(self._is_in_token(plain, place) for place in places)

    def _is_in_token(self, text: str, place: int) -> bool:
        before, rest = text[max(place - self._reach, 0) : place], text[place : place + self._reach]
        find = self._whole.findall
        return len(find(before + rest)) > len(find(before + _escaped(rest[0]) + rest[1:]))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenise a text that has escapes."""
        if self._tokenizer.native is not None:
            return self._native.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        # A model's own class has no normalizer to lend, so it gets the text cut at each escape.
        first, *others = map(unescape, re.split(f"(?={_SECRET})", text))
        token_ids = self._tokenizer.encode(first, add_special_tokens=add_special_tokens)
        for piece in (part for each in others for part in (each[0], each[1:])):
            token_ids += self._tokenizer.encode(piece, add_special_tokens=False)
        return token_ids

    @cached_property
    def _native(self) -> Any:
        """The tokenizer's copy that reads escapes. The two share one vocabulary in memory."""
        import tokenizers
        from tokenizers import normalizers, pre_tokenizers

        original = self._tokenizer.native
        native = tokenizers.Tokenizer(original.model)
        steps = [normalizers.Replace(_escaped(each), each) for each in self._initials]
        native.normalizer = normalizers.Sequence(steps + _steps(original.normalizer))
        native.pre_tokenizer = original.pre_tokenizer
        native.post_processor = original.post_processor
        added = sorted(original.get_added_tokens_decoder().items())
        native.add_tokens([self._before_normalizer(token) for _, token in added])

        def is_reachable(token: str) -> bool:
            escaped = _escaped(token[0]) + token[1:]
            return native.token_to_id(token) in native.encode(escaped, add_special_tokens=False).ids

        # Some vocabularies, such as Unigram's, would make the token from its letters.
        if reachable := list(filter(is_reachable, self._tokens)):
            initials = tokenizers.Regex(_initials_of(reachable, or_cut_off=False).pattern)
            cut = pre_tokenizers.Split(initials, "merged_with_previous")
            native.pre_tokenizer = pre_tokenizers.Sequence([*_steps(original.pre_tokenizer), cut])
        return native

    def _before_normalizer(self, token: Any) -> Any:
        """Have a control token looked for while the escapes are still in the text."""
        if token.content not in self._tokens:
            return token
        return type(token)(**token.__getstate__() | {"normalized": False})


class Escaper:
    """Escapes the strings of one chat. With no `tokens` it trusts them, and changes nothing."""

    def __init__(self, tokens: ControlTokens | None, max_len: int | None) -> None:
        self._tokens, self._max_len, self.count = tokens, max_len, 0
        self.is_trusting = tokens is None

    def text(self, text: str, *, only_placeholders: bool = False) -> str:
        if self._tokens is None:
            return text
        if only_placeholders:
            return self._tokens.placeholders.sub(self._escape, text)
        for initial, pattern in self._tokens.by_initial:
            if initial in text and pattern.search(text):
                return self._tokens.any.sub(self._escape, text)
        return text

    def name(self, name: Any) -> Any:
        """Escape a key or a role, unless it is a word that the template may look for."""
        return self.text(name) if isinstance(name, str) and not name.isidentifier() else name

    def data(self, value: Any) -> Any:
        """Escape every string in JSON data."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, (list, tuple)):
            return [self.data(each) for each in value]
        if isinstance(value, (dict, Mapping)):
            return {self.name(key): self.data(each) for key, each in value.items()}
        return value

    def _escape(self, match: re.Match[str]) -> str:
        """An escape is longer than its token, so a chat that cannot fit is stopped early."""
        self.count += 1
        if self._max_len is not None and self.count > 2 * self._max_len + 2**16:
            raise InputError(
                f"the chat spells out more than {self._max_len} special tokens, and the maximum "
                f"context length is {self._max_len} tokens; shorten it",
                "messages",
            )
        return _escaped(match[0])


def _escaped(character: str) -> str:
    return f"{_SECRET}{ord(character):07d}"


def _steps(step: Any) -> list[Any]:
    return [] if step is None else [step]


def _initials_of(tokens: Iterable[str], *, or_cut_off: bool) -> re.Pattern[str]:
    """Match the first character of each token in a text.

    With `or_cut_off`, also of one that the text's end cuts off: the next string could finish it.
    """
    branches = [
        f"{re.escape(initial)}(?={_trie(rests, or_cut_off and not initial.isalnum())})"
        for initial, rests in _by_initial(tokens)
    ]
    return re.compile("|".join(branches) or r"\A(?!)")


def _trie(words: list[str], or_cut_off: bool) -> str:
    """Write a regex for any of the words, whose cost does not grow with their number."""
    if "" in words:
        return ""
    branches = [re.escape(first) + _trie(rests, or_cut_off) for first, rests in _by_initial(words)]
    branches += [r"\s*+\Z"] * or_cut_off  # templates trim
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _by_initial(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(words), key=lambda word: word[0])
    return [(initial, [word[1:] for word in group]) for initial, group in groups]
