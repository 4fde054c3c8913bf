"""A LoRA adapter that is ready for a slot: checked, scaled and in the model's dtype."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Floats]


class SavedFactors(NamedTuple):
    """`Factors` before they are read. `module` is PEFT's name for them."""

    module: str
    down: SavedTensor
    up: SavedTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[-2]


class ExpertSizes(NamedTuple):
    """Of a layer's experts.

    Attributes:
        is_interleaved: In transformers' `gate_up_proj`, a gate's row and its up's are neighbours.
    """

    num_experts: int
    hidden_size: int
    inner_size: int
    is_gated: bool
    is_interleaved: bool

    def shape(self, part: str) -> tuple[int, int]:
        """Of one expert's "gate", "up" or "down"."""
        sizes = self.hidden_size, self.inner_size
        return sizes if part == "down" else sizes[::-1]


def experts_target(layer: int, part: str) -> str:
    """The name under which factors are stacked, one for each of the layer's experts."""
    return f"experts.{layer}.{part}"


class Factors(NamedTuple):
    """An adapter adds `up @ down` to the checkpoint's matrix of this name, or to each expert's."""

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
