"""Writing llguidance's Lark, for patterns in which some markers are special tokens.

Its lexer is greedy, and never goes back. So all the text between two special tokens or rules
becomes one lexeme, and alternatives can part anywhere in it.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import groupby, takewhile

from ..checks import InputError
from ..markers import quote
from ..schemas.lark_pattern import escape
from ..schemas.structure import Schema
from .formats import SLOT

ANYTHING = "/(?s:.*)/"
_SPACES = r"/[ \n]{0,8}/"
_MAX_CHARS = 2**24
_SLOTS = {
    "{any}": "/[a-zA-Z0-9_-]{0,40}/",
    "{type}": "/[a-z]{1,8}/",
    "{key}": "/[a-zA-Z_][a-zA-Z0-9_]{0,63}/",
}


class Rule(str):
    """A rule's name or a special token. Neither can be part of a lexeme."""


Part = str
"""A `Rule`, or an expression for some text."""


class LarkWriter:
    """Collects the rules of one grammar. Equal ones are written once."""

    def __init__(self, special_ids: Mapping[str, int], stop_ids: Collection[int] = ()) -> None:
        """`special_ids` has the special tokens that the patterns may hold, by their text."""
        self._special_ids, self._stop_ids = special_ids, stop_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._num_chars = 0  # with those that were written before

    def text(self, name: str, body: str) -> str:
        """Return the whole grammar, with one more rule."""
        others = (f"{name}: {body.removeprefix('=')}" for body, name in self._names.items())
        return "\n".join([f"{name}: {body}", *others])

    def terminal(self, expression: str) -> str:
        return self._name(f"={expression}", "T")

    def choice(self, alternatives: Iterable[str]) -> Rule:
        return Rule(self._name(" | ".join(alternatives), "r"))

    def json(self, schema: Schema) -> Rule:
        return self.choice([f"%json {json.dumps(schema)}"])

    def rule(self, parts: Iterable[Part]) -> Rule:
        """Name a sequence. With no parts, the name is empty."""
        items: list[str] = []
        for is_rule, group in groupby(parts, lambda part: isinstance(part, Rule)):
            run = list(filter(None, group))
            items += run if is_rule else [self.terminal(" ".join(run))]
        return self.choice([" ".join(items)]) if items else Rule("")

    def exact(self, pattern: str) -> list[Part]:
        """Write a pattern with its whitespace as it is."""
        return [
            part
            for piece in filter(None, SLOT.split(pattern))
            for part in ([_SLOTS[piece]] if piece in _SLOTS else self._literal(piece))
        ]

    def pattern(
        self, pattern: str, *, name: str = "", key: str = "", is_last: bool = False
    ) -> list[Part]:
        """Write a pattern whose whitespace may vary, with some of its slots filled.

        With `is_last` it ends at the first stop token, which comes when the grammar is complete.
        """
        parts: list[Part] = []
        pieces = list(filter(None, re.split(rf"(\s+)|{SLOT.pattern}", pattern)))
        for last, piece, following in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
            if piece.isspace():
                is_between_words = last[-1:].isalnum() and following[:1].isalnum()
                ends_slot = SLOT.fullmatch(last) and not following.startswith("<")
                parts += [quote(piece[0]), _SPACES] if is_between_words or ends_slot else [_SPACES]
            elif value := {"{name}": name, "{key}": key}.get(piece):
                parts.append(quote(value))
            else:
                parts += self.exact(piece)
        if is_last:
            stops = {f"<[{token_id}]>" for token_id in self._stop_ids}
            parts = list(takewhile(lambda part: part not in stops, parts))
            while parts and parts[-1] == _SPACES:
                parts.pop()
        return parts

    def leading_text(self, parts: list[Part]) -> list[Part]:
        """Return the parts of a sequence's first lexeme, or none if that may be empty."""
        text = list(takewhile(lambda part: not isinstance(part, Rule), parts))
        return [] if {*text} <= {_SPACES, _SLOTS["{any}"]} else text

    def _name(self, body: str, initial: str) -> str:
        self._num_chars += len(body)
        if self._num_chars > _MAX_CHARS:
            raise InputError(
                f"the grammar of the tools has over {_MAX_CHARS} characters; send fewer or "
                "smaller tools, or without strict",
                "tools",
            )
        return self._names.setdefault(body, f"{initial}{len(self._names)}")

    def _literal(self, text: str) -> list[Part]:
        return [
            Rule(f"<[{self._special_ids[piece]}]>") if piece in self._special_ids else quote(piece)
            for piece in filter(None, self._special.split(text))
        ]


@lru_cache(256)
def regex(pattern: str) -> str:
    """Write one of Rust's regular expressions, in which `\\d` and `\\w` are to be ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def without(markers: Collection[str]) -> str:
    """Write any text that spells out none of the markers."""
    if not markers:
        return ANYTHING
    return f"{ANYTHING} & ~{regex('(?s:.*)(?:' + '|'.join(map(escape, markers)) + ')(?s:.*)')}"
