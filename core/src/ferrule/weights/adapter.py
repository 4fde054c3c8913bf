"""A LoRA adapter that is ready for a slot: checked, scaled and in the model's dtype."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Factors(NamedTuple):
    """An adapter adds `up @ down` to the checkpoint's matrix of this name."""

    target: str
    rank: int
    down: bytearray
    """[rank, in_features]"""
    up: bytearray
    """[out_features, rank]"""


Piece = list[Factors]


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    """Equal only for adapters that compute the same."""
    pieces: list[Piece] = field(default_factory=list, repr=False)
    """Each is small enough to move between two steps. A message has none: they go ahead of it."""
