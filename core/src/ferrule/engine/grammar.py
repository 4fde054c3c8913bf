"""What constrains a sample, and what is said about it to the process that runs llguidance."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec


@dataclass(frozen=True)
class Grammar:
    kind: Literal["json", "regex", "grammar"]
    """"grammar" is Lark or GBNF."""
    text: str
    thinking: str = ""
    """Lark whose rule `thinking` comes first, if there is any."""
    vocabulary: list[bytes] | None = field(default=None, compare=False, repr=False)
    """The bytes of each of the model's ids, after `SPECIAL` if it is a special token.

    An engine needs this with its first grammar only.
    """


SPECIAL = b"\xff"


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(_Message):
    vocabulary: list[bytes]


class Compile(_Message):
    key: int
    grammar: Grammar


class Advance(_Message):
    samples: list[tuple[int, int, list[int]]]
    """A grammar's key, a sample's index, and the tokens that it has drawn since its last mask."""


class Release(_Message):
    key: int
    index: int | None
    """None is the grammar with all its samples."""


class Compiled(_Message):
    key: int
    error: str


class Masks(_Message):
    bits: bytes
    """A row for each sample: a bit for each id, lowest first, then one for "it may end here"."""
    errors: dict[int, str]
    """By place in the list, for the samples that cannot go on."""


Command = Load | Compile | Advance | Release
Event = Compiled | Masks
