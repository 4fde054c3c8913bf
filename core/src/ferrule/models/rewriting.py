"""Loading a model a second time, to find where new weights go in the buffers of the first.

The family is recorded and the passes run as they did at the start, so whatever they cut, join or
convert is treated alike. The n-th buffer that such a load asks for is the n-th of `Model.places`,
however its tensors are spelt.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ferrule.backend import Rotary, Weight
from ferrule.backend.buffers import NO_DATA
from ferrule.weights.stored import Matrix

from .unloaded import Angles, UnloadedLinear
from .weight_loader import Place, WeightLoader, stack_key


class Run(NamedTuple):
    """The rows of a buffer that come from one tensor, by the first of them."""

    place: int
    start: int


class Source(NamedTuple):
    """What a `Run` is made of.

    Attributes:
        values: None if they were not given.
        scales: For FP8, the place of the rows' scales.
    """

    name: str
    values: Tensor | Matrix | None
    format: str = "dense"
    scales: int | None = None


class _Reloader(WeightLoader):
    def __init__(self, places: Sequence[Place], rotaries: dict[Angles, Rotary], *args: Any) -> None:
        """`rotaries` keeps the tables of angles from one load to the next."""
        super().__init__(*args)
        self._old_places, self._rotaries = places, rotaries
        self._indices = _first_uses(places)

    def _next_place(self, name: str, *shape: int) -> int:
        index = next(self._indices, None)
        if index is None or self._old_places[index].shape[: len(shape)] != shape:
            raise ValueError(
                f"no weight was changed: {name} is laid out otherwise than in the loaded model; "
                "name the tensors as its checkpoint does"
            )
        return index

    def _next_weight(
        self, name: str, matrices: Sequence[Matrix], format: str
    ) -> tuple[int, int | None]:
        """The places of its data and of its scales."""
        num_rows = sum(matrix.num_rows for matrix in matrices)
        data = self._next_place(name, num_rows)
        return data, self._next_place(name, num_rows) if format == "fp8" else None


class WritePlanner(_Reloader):
    """It reads nothing, and its ops have no data. It fills `sources`, for every run of rows."""

    def __init__(self, sources: dict[Run, Source], check: Callable[[], None], *args: Any) -> None:
        """`check` is called before each op is made."""
        super().__init__(*args)
        self._sources, self._check = sources, check
        self._stacks: dict[Hashable, int] = {}

    def load(self, op: object, name: str) -> nn.Module:  # type: ignore[override]
        self._check()
        return super().load(op, name)

    def lowered(self, op: object, name: str) -> nn.Module:
        return self.load(op, name)

    def tensor(self, name: str, *parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        place = self._next_place(name, sum(map(len, parts)), *parts[0].shape[1:])
        for start, part in zip(accumulate(map(len, parts), initial=0), parts, strict=False):
            self._sources[Run(place, start)] = Source(name, None if part.is_meta else part)
        return self._like(place)

    def _weight(self, name: str, matrices: Sequence[Matrix], format: str) -> Weight:
        place, scales = self._next_weight(name, matrices, format)
        is_split = self._stacks.setdefault(stack_key(matrices, format), place) != place
        if is_split and matrices[0].has_data:
            raise ValueError(
                f"no weight was changed: the loaded model's {name} differs from the "
                f"{matrices[0].name} that its config ties it to; pass both"
            )
        starts = accumulate((matrix.num_rows for matrix in matrices), initial=0)
        for start, matrix in zip(starts, matrices, strict=False):
            values = matrix if matrix.has_data else None
            self._add(Run(place, start), Source(matrix.name, values, format, scales))
        return Weight(self._like(place), format, None if scales is None else self._like(scales))

    def _untied(self, op: UnloadedLinear) -> Matrix:
        assert op.tied_to
        (head,) = op.matrices
        if not op.tied_to.has_data:
            raise ValueError(
                f"no weight was changed: {head.name} is tied to {op.tied_to.name}; pass them "
                f"together, or {op.tied_to.name} alone"
            )
        return head

    def _add(self, run: Run, source: Source) -> None:
        first = self._sources.setdefault(run, source)
        if first.name != source.name and not _are_equal(first.values, source.values):
            raise ValueError(
                f"no weight was changed: {source.name} differs from {first.name}, and the loaded "
                "model has one matrix for both; pass equal values, or start it untied"
            )

    def _like(self, place: int) -> Tensor:
        _, shape, dtype = self._old_places[place]
        return torch.empty(shape, dtype=dtype, device=NO_DATA)


class BufferLoader(_Reloader):
    """It reads nothing: its ops get the `buffers`, by place."""

    def __init__(self, buffers: Mapping[int, Tensor], *args: Any) -> None:
        super().__init__(*args)
        self._kept = buffers
        self._shared: dict[int, Weight] = {}

    def tensor(self, name: str, *parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.name(name, self._kept[self._next_place(name)])

    def _weight(self, name: str, matrices: Sequence[Matrix], format: str) -> Weight:
        place, scales = self._next_weight(name, matrices, format)
        weight = Weight(self._kept[place], format, None if scales is None else self._kept[scales])
        return self._shared.setdefault(place, weight)


def _first_uses(places: Sequence[Place]) -> Iterator[int]:
    """For each place, the first that has the same buffer."""
    firsts: dict[int, int] = {}
    return (firsts.setdefault(id(place.buffer), index) for index, place in enumerate(places))


def _are_equal(first: Tensor | Matrix | None, second: Tensor | Matrix | None) -> bool:
    if not (isinstance(first, Matrix) and isinstance(second, Matrix)):
        return first is second
    data = first.weight.data
    return torch.equal(data, second.weight.data.to(data.device))
