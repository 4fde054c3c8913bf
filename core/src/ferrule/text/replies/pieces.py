"""What a reply is made of, in the order of its text."""

from dataclasses import dataclass


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    """Begins a tool call. Only its `Arguments` come before its `CallEnd`."""

    name: str
    id: str = ""


@dataclass(slots=True)
class Arguments:
    """More of the open call's arguments, which join to the text of a JSON object."""

    text: str


@dataclass(slots=True)
class CallEnd:
    is_whole: bool
    """If not, the arguments are only the start of a JSON object."""


Piece = Reasoning | Text | CallStart | Arguments | CallEnd
