"""What is said to the process that runs llguidance, and what it answers."""

import msgspec

from .grammar import Grammar

Sample = tuple[int, int]
"""A request's key, and a sample's index."""


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(_Message):
    vocabulary: list[bytes]


class Compile(_Message):
    key: int
    grammar: Grammar


class Advance(_Message):
    samples: list[tuple[int, Sample, list[int]]]
    """A grammar's key, a sample, and the tokens that it has sampled since its last mask."""


class LookAhead(_Message):
    samples: list[tuple[int, Sample, list[int]]]
    """As in `Advance`, but with guesses: each gets the mask to follow it, and none stays."""


class Release(_Message):
    key: int
    sample: Sample | None
    """None is the grammar with all its samples."""


class Compiled(_Message):
    key: int
    error: str
    seconds: float
    """Of processor time."""


class Masks(_Message):
    """They are in the shared rows, in the order asked for."""

    errors: dict[int, str]
    """By row, where a text cannot go on."""


def mask_bytes(vocab_size: int) -> int:
    """A bit for each id, lowest first, then one for "it may end here", in words of 32."""
    return 4 * (vocab_size // 32 + 1)


Command = Load | Compile | Advance | LookAhead | Release
Event = Compiled | Masks
