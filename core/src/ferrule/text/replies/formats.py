"""Descriptions of how a model writes its reply. Each gives both a parser and a grammar.

Most fields are patterns: literal text, in which whitespace is only layout, with these slots:

    {name}  a tool's name          {type}  whether the value is a string
    {key}   an argument's name     {any}   what does not matter, such as a call's id
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

SLOT = re.compile(r"(\{(?:name|key|type|any)\})")
_BETWEEN_WORDS = re.compile(r"\s+|(?<=>)(?=<)")


class Span(NamedTuple):
    """The markers around a part of a reply."""

    opening: str
    closing: str


@dataclass(frozen=True)
class Json:
    """The arguments are a JSON object."""


@dataclass(frozen=True)
class Envelope:
    """One JSON object has both the name and the arguments."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    id_key: str | None = None
    is_id_first: bool = False


@dataclass(frozen=True)
class Tagged:
    """Each value is plain text between two tags, and the schema tells its type."""

    before: str
    """Whitespace at its end is the layout that a value begins with."""
    after: str
    separator: str = "\n"
    wrapper: Span | None = None
    """A string may be within this, as in CDATA."""

    @property
    def is_nested(self) -> bool:
        """Whether lists and objects are tags too, which needs a closing tag that has the key."""
        return "{key}" in self.after


@dataclass(frozen=True)
class Literals:
    """Each value is written as in Python or JavaScript."""

    before: str = "{key}="
    separator: str = ", "
    quote: str | None = None
    """A marker around strings, within which nothing is escaped."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Two calls are: opening, head, arguments, tail, separator, head, arguments, tail, closing."""

    opening: str = ""
    head: str = ""
    arguments: Json | Envelope | Tagged | Literals = Json()
    tail: str = ""
    separator: str | None = None
    """None if there is no place for a second call."""
    closing: str = ""
    is_bare: bool = False
    """The opening is no marker, so a call must begin a message, and name one of the tools."""

    @property
    def trigger(self) -> str:
        """The start of the opening, which is looked for in running text."""
        first = words(self.opening)[0]
        return first if first[-1] in ">]" else self.opening.strip()


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    calls: tuple[CallFormat, ...] = ()
    """The ways in which the model may write them."""
    reasoning: Span | None = None
    text: Span | None = None
    """Markers around the answer, if it has any."""
    other_text_openings: tuple[str, ...] = ()
    restart: str = ""
    """Begins another message, in a reply that is made of several."""
    call_ids: Literal["any", "short", "indexed"] = "any"
    """What the template needs: nine letters and digits, or `functions.NAME:INDEX`."""

    @property
    def text_openings(self) -> tuple[str, ...]:
        return (self.text.opening, *self.other_text_openings) if self.text else ()

    def patterns(self, *, with_calls: bool) -> Iterator[str]:
        yield from (*(self.reasoning or ()), *(self.text or ()), self.restart)
        yield from self.other_text_openings
        for call in self.calls if with_calls else ():
            yield from (call.opening, call.head, call.tail, call.separator or "", call.closing)
            match call.arguments:
                case Tagged(before, after, separator, wrapper):
                    yield from (before, after, separator, *(wrapper or ()))
                case Literals(before, separator, quote):
                    yield from (before, separator, quote or "")


def words(literal: str) -> list[str]:
    """Cut a pattern's text wherever a model may put whitespace."""
    return list(filter(None, _BETWEEN_WORDS.split(literal)))
