"""Writes between steps that compile nothing after warm-up."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from ..buffers import HOST, Buffers
from ..layout import Ints

_VALUES_PER_WRITE = 2**16
_MAX_STAGED = 2  # a matrix and its scales, whose runs alternate


class StaticBuffers(Buffers):
    """For a device that compiles each new shape, and may put work off until `launch`.

    All writes to a buffer have one shape, which the core warms up. New weights travel as whole
    buffers, which takes no program at all. `Handles` can have this too, as their first base, by
    overriding `write_part`, `read` and `replace`.
    """

    def launch(self) -> None:
        """Start what is pending, or it would become part of the next step's graph."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = super().zeros(shape, dtype)
        self.launch()
        return buffer

    @staticmethod
    def rows_per_write(shape: Sequence[int]) -> int:
        return max(min(_VALUES_PER_WRITE // max(shape[-1], 1), prod(shape[:-1])), 1)

    def write(self, buffer: Tensor, rows: Ints, values: Tensor) -> None:
        count, table = self.rows_per_write(buffer.shape), values.to(HOST)
        table = table.expand(len(rows), buffer.shape[-1])
        for start in range(0, len(rows), count):
            part = np.arange(start, start + count).clip(max=len(rows) - 1)
            self.write_part(buffer, rows[part], table[part])
            self.launch()

    def write_part(self, buffer: Tensor, rows: Ints, values: Tensor) -> None:
        """Exactly `rows_per_write` rows, from the host. A row may come again, with equal values."""
        # An index for each axis, since a write through a view would copy the whole buffer.
        axes = np.array(np.unravel_index(rows, buffer.shape[:-1]), np.int32)
        indices = tuple(torch.from_numpy(axis).to(self.device) for axis in axes)
        buffer.index_put_(indices, values.to(self.device))

    def rewrite(self, runs: Iterable[tuple[Tensor, int, Tensor]]) -> None:
        staged: dict[int, tuple[Tensor, Tensor]] = {}
        for buffer, start, values in runs:
            if id(buffer) not in staged:
                if len(staged) == _MAX_STAGED:
                    self.replace(*staged.pop(next(iter(staged))))
                staged[id(buffer)] = buffer, self.read(buffer)
            _, contents = staged[id(buffer)]
            contents[start : start + len(values)] = values.to(HOST)
        for buffer, contents in staged.values():
            self.replace(buffer, contents)

    def read(self, buffer: Tensor) -> Tensor:
        """A copy on the host."""
        return buffer.to(HOST, copy=True)

    def replace(self, buffer: Tensor, contents: Tensor) -> None:
        """Overwrite all of it, from the host."""
        buffer.copy_(contents)
        self.launch()
