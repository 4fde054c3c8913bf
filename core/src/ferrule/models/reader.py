"""Taking a checkpoint's tensors by name, without reading them."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Self

from torch import Tensor

from ferrule.backend import Weight
from ferrule.weights.checkpoint import Checkpoint, Reordering
from ferrule.weights.named import NamedTensors
from ferrule.weights.quantized.checkpoint import QuantizedTensors
from ferrule.weights.stored import Matrix, Stored
from ferrule.weights.update import WeightUpdate


class Reader:
    """A missing or misshapen tensor is an error. One that layers share may be taken again."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.prefix = checkpoint, ""
        self._take = cache(checkpoint.take)
        self._take_matrix = cache(
            checkpoint.take_stored
            if isinstance(checkpoint, Reordering)
            else lambda *name_and_shape: (checkpoint.take_matrix(*name_and_shape), None)
        )

    def at(self, name: str) -> Self:
        """The same, for the tensors whose names go on from `name` and a dot."""
        inner = copy.copy(self)
        inner.prefix = f"{self.prefix}{name}."
        return inner

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def find(self, starts: Sequence[str], end: str) -> str:
        """Which of `starts` makes a tensor's name with `end`. The first, if none does.

        An update may leave that tensor out, and then the longest start of its others decides.
        """
        found = [start for start in starts if start + end in self]
        if not found and isinstance(update := self.checkpoint, WeightUpdate):
            found = [start for start in starts if update.has_any(self.prefix + start)]
            found.sort(key=len, reverse=True)
        return (found or starts)[0]

    def stored(self, name: str, *shape: int) -> Tensor:
        """The tensor as it is stored, which may be a view of a file."""
        return self._take(self.prefix + name, *shape)

    def matrix(
        self, name: str, num_rows: int, width: int, *, bias: bool = False, transposed: bool = False
    ) -> Matrix:
        """`name.weight` and `name.bias`. A `transposed` one is stored as [width, num_rows]."""
        whole, order = self.prefix + name, None
        weight: Stored
        if transposed:
            weight = Weight(self.stored(f"{name}.weight", width, num_rows).T)
        else:
            weight, order = self._take_matrix(f"{whole}.weight", num_rows, width)
        offsets = self.stored(f"{name}.bias", num_rows) if bias else None
        return Matrix(whole, width, weight, offsets, _order=order)

    def is_transposed(self, name: str, num_rows: int, width: int) -> bool:
        """Whether the tensor's shape shows that its matrices are stored as [width, num_rows]."""
        files = self.checkpoint
        shape = files.shape(self.prefix + name) if isinstance(files, NamedTensors) else None
        if shape is None or shape[-2:-1] == (num_rows,):
            return False
        return shape[-2:] in ((width, num_rows), (width // 2, num_rows))  # FP4 packs two columns

    def matrices(
        self, name: str, count: int, num_rows: int, width: int, *, transposed: bool = False
    ) -> list[Matrix]:
        """Those that are stacked in the one tensor `name`."""
        files, whole = self.checkpoint, self.prefix + name
        stack: list[Stored]
        if isinstance(files, QuantizedTensors) and files.is_quantized(whole):
            stack = files.take_stack(whole, count, num_rows, width, transposed=transposed)
        elif transposed:
            stack = list(map(Weight, self.stored(name, count, width, num_rows).mT))
        else:
            stack = list(map(Weight, self.stored(name, count, num_rows, width)))
        return [Matrix(f"{whole}[{index}]", width, each) for index, each in enumerate(stack)]
