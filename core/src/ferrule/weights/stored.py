"""A matrix as its checkpoint holds it. Cutting it reads nothing: a rank reads only its part."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backend import Weight
from ferrule.backend.formats.blocks import weight_format

from .quantized.matrix import QuantizedMatrix

Stored = Weight | QuantizedMatrix


def block_width(format: str) -> int:
    """The columns that share a scale, and so cannot be parted."""
    return 1 if format in ("dense", "fp8") else weight_format(format).num_values


class Origin(NamedTuple):
    """Where a `Matrix` lies in the whole one that the checkpoint holds."""

    name: str
    shape: tuple[int, int]
    rows: range | Tensor
    columns: range

    @property
    def key(self) -> Hashable:
        """Equal for the same values of one checkpoint."""
        rows = self.rows if isinstance(self.rows, range) else self.rows.numpy(force=True).tobytes()
        return self.name, rows, self.columns


@dataclass(frozen=True, eq=False)
class Matrix:
    """Some rows of a checkpoint's matrix, with their bias."""

    name: str
    width: int
    _weight: Stored
    _bias: Tensor | None = None
    _rows: Tensor | None = None  # which, if not all in their order
    _origin: Origin | None = None  # of `_weight`, if that is not the whole
    _order: Tensor | None = None  # where each row is stored, if a file has them in another order

    @property
    def format(self) -> str:
        return self._weight.format

    @property
    def num_rows(self) -> int:
        return self._num_held if self._rows is None else len(self._rows)

    @property
    def stored(self) -> Stored:
        if self._rows is not None:
            return self._select(self._rows).stored
        return self._weight if self._order is None else _rows_of(self._weight, self._order)

    @property
    def weight(self) -> Weight:
        """Of a matrix that is stored as one."""
        weight = self.stored
        assert isinstance(weight, Weight)
        return weight

    @property
    def encoding(self) -> QuantizedMatrix | None:
        """If a scheme spreads it over several tensors: those, with perhaps more of their rows."""
        return self._weight if isinstance(self._weight, QuantizedMatrix) else None

    @property
    def order_key(self) -> Hashable:
        """Equal for matrices whose columns have their groups in one order. None is the usual."""
        order = self.encoding.order if self.encoding else None
        return None if order is None else (self.format, order.numpy().tobytes())

    @property
    def bias(self) -> Tensor | None:
        return self._bias if self._bias is None or self._rows is None else self._bias[self._rows]

    @property
    def has_data(self) -> bool:
        return not (isinstance(self._weight, Weight) and self._weight.data.is_meta)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The largest that it lies in."""
        if isinstance(weight := self._weight, Weight):
            return (weight.data,)
        return weight.codes.data, weight.scales.data

    @property
    def nbytes(self) -> int:
        """As stored."""
        weight = self._weight
        return weight.nbytes * self.num_rows // len(_rows(weight))

    @property
    def has_bias(self) -> bool:
        return self._bias is not None

    @property
    def origin(self) -> Origin:
        shape = (self._num_held, self.width)
        origin = self._origin or Origin(self.name, shape, range(shape[0]), range(shape[1]))
        if self._rows is None:
            return origin
        assert isinstance(origin.rows, range)
        return origin._replace(rows=self._rows + origin.rows.start)

    def with_bias(self, bias: Tensor | None) -> "Matrix":
        assert bias is None or self._rows is None
        return replace(self, _bias=bias)

    def split(self, *sizes: int) -> list["Matrix"]:
        """Runs of rows, such as the queries, keys and values of a fused matrix."""
        return [self.rows(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def deinterleave(self, num_parts: int, run: int) -> list["Matrix"]:
        """The parts of a matrix in which they take turns, `run` rows at a time."""
        rows = torch.arange(self.num_rows) if self._rows is None else self._rows
        return [replace(self, _rows=r.flatten()) for r in rows.view(-1, num_parts, run).unbind(1)]

    def take(self, rows: Tensor) -> "Matrix":
        """These rows, in this order."""
        return replace(self, _rows=rows if self._rows is None else self._rows[rows])

    def rows(self, rows: range) -> "Matrix":
        run = slice(rows.start, rows.stop)
        if self._rows is not None:
            return replace(self, _rows=self._rows[run])
        return replace(self._select(run), _origin=self.origin._replace(rows=self.origin.rows[run]))

    def columns(self, columns: range) -> "Matrix":
        """They must be whole blocks."""
        if isinstance(weight := self._weight, Weight):
            ends = (weight.data.shape[1] * i // self.width for i in (columns.start, columns.stop))
            weight = replace(weight, data=weight.data[:, slice(*ends)])
        else:
            weight = weight.with_columns(columns)
        origin = replace(self, _rows=None).origin
        origin = origin._replace(columns=origin.columns[columns.start : columns.stop])
        return replace(self, width=len(columns), _weight=weight, _origin=origin)

    def zeros(self, num_rows: int) -> "Matrix":
        """Rows of zeros in the same format."""

        def like(x: Tensor) -> Tensor:
            return x.new_zeros((num_rows, *x.shape[1:]))

        if isinstance(weight := self._weight, Weight):
            scales = None if weight.scales is None else like(weight.scales)
            weight = Weight(like(weight.data), self.format, scales)
        else:
            weight = weight.zero_rows(num_rows)
        return Matrix(
            self.name, self.width, weight, None if self._bias is None else like(self._bias)
        )

    @property
    def _num_held(self) -> int:
        return len(_rows(self._weight) if self._order is None else self._order)

    def _select(self, rows: slice | Tensor) -> "Matrix":
        bias = None if self._bias is None else self._bias[rows]
        if self._order is not None:
            return Matrix(self.name, self.width, self._weight, bias, _order=self._order[rows])
        return Matrix(self.name, self.width, _rows_of(self._weight, rows), bias)


def _rows(weight: Stored) -> Tensor:
    return weight.data if isinstance(weight, Weight) else weight.rows


def _rows_of(weight: Stored, rows: slice | Tensor) -> Stored:
    if isinstance(weight, QuantizedMatrix):
        return weight.with_rows(rows)
    scales = None if weight.scales is None else weight.scales[rows]
    return Weight(weight.data[rows], weight.format, scales)
