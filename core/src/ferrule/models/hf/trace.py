"""What a model computes for one token, as calls on numbered elements.

Every element that a call makes has an id of its own, and a tensor is an array of ids. So views,
copies, joins and writes in place leave no call behind: they only decide which ids a call is given.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

Ids = NDArray[np.int64]


class Untraceable(Exception):
    """Its message ends the sentence "its code runs whole, because ..."."""


class Depends(Flag):
    """What a value comes from. What an op of the graph has made counts as `ACTIVATIONS` alone."""

    NOTHING = 0
    ACTIVATIONS = auto()
    TOKEN_IDS = auto()
    POSITIONS = auto()
    WEIGHTS = auto()


class Input(NamedTuple):
    """A field of `Batch`."""

    name: str


class Stored(NamedTuple):
    """A tensor of the checkpoint."""

    name: str


@dataclass(frozen=True, eq=False)
class Elements:
    """A tensor, as it was when a call read it."""

    ids: Ids
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Call:
    """`op` is one of ATen's, a constant tensor, or a description such as `Input` or `Matmul`.

    Attributes:
        module: The class of the innermost module that was running.
    """

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    module: str = ""

    @property
    def is_aten(self) -> bool:
        return isinstance(self.op, torch._ops.OpOverload)

    @property
    def operands(self) -> list[Elements]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Elements)]


@dataclass(frozen=True, eq=False)
class Result:
    """The `index`th tensor that a call gave. Its ids run on from `start`."""

    call: Call
    index: int
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    depends: Depends

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def ids(self) -> Ids:
        return np.arange(self.start, self.start + self.size)

    def operand(self, x: Elements, columns: Ids) -> Ids:
        """The ids of `x` from which a pointwise call made these of its columns."""
        return np.broadcast_to(x.ids, self.shape).ravel()[columns]

    def as_scaling(self) -> tuple[Elements, float] | None:
        """The operand and the factor, if the call multiplies by a constant."""
        op, args = self.call.op, self.call.args
        if op is aten.neg.default:
            return args[0], -1.0
        if op in (aten.div.Tensor, aten.div.Scalar) and (divisor := number(args[1])):
            return args[0], 1 / divisor
        if op in (aten.mul.Tensor, aten.mul.Scalar):
            for x, other in (args, args[::-1]):
                if (factor := number(other)) is not None:
                    return x, factor
        return None


class Source(NamedTuple):
    """Some of a list of ids: those at `places`, which are these `columns` of one result."""

    result: Result
    places: Ids
    columns: Ids


class Trace:
    """The results of all calls, in order.

    Attributes:
        layer_inputs: What the first layer was given, as the one item.
        layer_outputs: What each layer gave.
    """

    logits: Elements

    def __init__(self) -> None:
        self.results: list[Result] = []
        self.layer_inputs: list[Elements] = []
        self.layer_outputs: list[Elements] = []
        self._starts = [0]

    def add(self, call: Call, like: Tensor, depends: Depends, index: int = 0) -> Result:
        result = Result(call, index, self._starts[-1], tuple(like.shape), like.dtype, depends)
        self.results.append(result)
        self._starts.append(result.start + result.size)
        return result

    def sources(self, ids: Ids) -> Iterator[Source]:
        """Where `ids`, flattened, come from."""
        ids, places = ids.ravel(), np.arange(ids.size)
        while len(places):
            result = self.results[bisect_right(self._starts, ids[places[0]]) - 1]
            columns = ids[places] - result.start
            is_own = (columns >= 0) & (columns < result.size)
            yield Source(result, places[is_own], columns[is_own])
            places = places[~is_own]

    def sole_source(self, ids: Ids) -> Source | None:
        sources = list(self.sources(ids))
        return sources[0] if len(sources) == 1 else None

    def whole(self, x: Elements) -> Result | None:
        """The result that it is all of, in order."""
        source = self.sole_source(x.ids)
        return (
            source.result if source and np.array_equal(x.ids.ravel(), source.result.ids) else None
        )

    def depends(self, *tensors: Elements) -> Depends:
        found = Depends.NOTHING
        for source in (source for x in tensors for source in self.sources(x.ids)):
            found |= source.result.depends
        return found


def number(x: object) -> float | None:
    """The value of a scalar, or of a constant tensor that has only one."""
    if isinstance(x, Tensor):
        return float(x.flatten()[0]) if x.numel() and x.min() == x.max() else None
    return float(x) if isinstance(x, int | float) else None
