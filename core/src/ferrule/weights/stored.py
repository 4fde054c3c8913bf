"""A product as its checkpoint holds it. Cutting it reads nothing: a rank reads only its part."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ferrule.backend import Weight
from ferrule.backend.block_formats import block_format


def block_width(format: str) -> int:
    """The columns that share a scale, and so cannot be parted."""
    return 1 if format in ("dense", "fp8") else block_format(format).num_values


@dataclass(frozen=True, eq=False)
class Matrix:
    """Some rows of a checkpoint's matrix, with their bias."""

    name: str
    width: int
    _weight: Weight
    _bias: Tensor | None = None
    _rows: Tensor | None = None  # which, if not all in their order

    @property
    def format(self) -> str:
        return self._weight.format

    @property
    def num_rows(self) -> int:
        return len(self._weight.data if self._rows is None else self._rows)

    @property
    def weight(self) -> Weight:
        return self._weight if self._rows is None else self._select(self._rows)._weight

    @property
    def bias(self) -> Tensor | None:
        return self._bias if self._bias is None or self._rows is None else self._bias[self._rows]

    def with_bias(self, bias: Tensor | None) -> "Matrix":
        assert bias is None or self._rows is None
        return replace(self, _bias=bias)

    def split(self, *sizes: int) -> list["Matrix"]:
        """Runs of rows, such as the queries, keys and values of a fused product."""
        return [self.rows(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def deinterleave(self, num_parts: int, run: int) -> list["Matrix"]:
        """The parts of a matrix in which they take turns, `run` rows at a time."""
        rows = torch.arange(self.num_rows) if self._rows is None else self._rows
        return [replace(self, _rows=r.flatten()) for r in rows.view(-1, num_parts, run).unbind(1)]

    def rows(self, rows: range) -> "Matrix":
        run = slice(rows.start, rows.stop)
        return self._select(run) if self._rows is None else replace(self, _rows=self._rows[run])

    def columns(self, columns: range) -> "Matrix":
        """They must be whole blocks."""
        data = self._weight.data
        start, stop = (data.shape[1] * end // self.width for end in (columns.start, columns.stop))
        weight = replace(self._weight, data=data[:, start:stop])
        return replace(self, width=len(columns), _weight=weight)

    def zeros(self, num_rows: int) -> "Matrix":
        """Rows of zeros in the same format. In each, zero bytes stand for zeros."""
        data, scales, bias = (
            None if each is None else each.new_zeros((num_rows, *each.shape[1:]))
            for each in (self._weight.data, self._weight.scales, self._bias)
        )
        assert data is not None
        return Matrix(self.name, self.width, Weight(data, self.format, scales), bias)

    def _select(self, rows: slice | Tensor) -> "Matrix":
        weight = self._weight
        scales, bias = (
            None if each is None else each[rows] for each in (weight.scales, self._bias)
        )
        return Matrix(self.name, self.width, Weight(weight.data[rows], self.format, scales), bias)
