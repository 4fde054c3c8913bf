"""A matrix that a scheme spreads over several tensors: codes, scales, and perhaps more.

Each tensor says which rows and columns an entry of it covers. So a cut only notes what is wanted,
and reading it takes no code for any one scheme.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import WEIGHT_FORMATS, Weight
from ferrule.backend.formats import fp8, grouped
from ferrule.backend.formats.bits import unpack
from ferrule.backend.formats.numbers import e4m3, halved_e8m0, look_up

ALL = 2**40
"""The rows or columns that an entry covers, if it covers all. Every size of block divides it."""

Kind = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]


class Coding(NamedTuple):
    """How a layer is quantised.

    Attributes:
        covers: The rows and columns that share a scale.
        is_ordered: A tensor says which group each column is in.
        rounds_inputs: It was made for matmuls whose input is rounded to FP8 too.
    """

    kind: Kind
    covers: tuple[int, int]
    has_zeros: bool = False
    is_ordered: bool = False
    rounds_inputs: bool = False

    @property
    def num_bits(self) -> int:
        return 8 if self.kind in ("int8", "fp8") else 4

    def formats(self, columns: range) -> tuple[str, ...]:
        """Those that hold these columns exactly, the best first."""
        names = {"mxfp4": ["mxfp4"], "nvfp4": ["fp4_g16"]}.get(self.kind)
        unit = math.gcd(columns.start, len(columns))
        if not names:
            names, unit = [f"{self.kind}_g128", f"{self.kind}_g32"], math.gcd(unit, self.covers[1])
        formats = tuple(name for name in names if unit % WEIGHT_FORMATS[name].num_values == 0)
        is_by_row = self.kind == "fp8" and self.covers[1] == ALL and self.rounds_inputs
        return ("fp8", *formats) if is_by_row else formats


BY_ROW = Coding("fp8", (1, ALL), rounds_inputs=True)


@dataclass(frozen=True, eq=False)
class Field:
    """One of the tensors, viewed as [rows, columns].

    Attributes:
        covers: The matrix's rows and columns that each of its numbers is for.
        num_bits: Of each number, if an entry packs several, the first in its lowest bits.
        packs_rows: Those are of neighbouring rows, and not of neighbouring columns.
        lanes: Where each of those rows is in the entry, if they are out of order.
        offset: Added to each number, modulo 256.
    """

    data: Tensor
    covers: tuple[int, int] = (1, 1)
    num_bits: int = 0
    packs_rows: bool = False
    lanes: tuple[int, ...] = ()
    offset: int = 0

    def read(self, rows: Tensor, columns: range | Tensor, device: torch.device) -> Tensor:
        """[len(rows), len(columns)]: the numbers for these places. One of a byte comes as uint8."""
        rows = rows // self.covers[0]
        if self.lanes:
            lanes = rows % len(self.lanes)
            rows = rows - lanes + torch.tensor(self.lanes)[lanes]
        if isinstance(columns, range) and (columns.step, self.covers[1]) != (1, 1):
            columns = torch.arange(columns.start, columns.stop, columns.step)
        if isinstance(columns, Tensor):
            columns = columns // self.covers[1]

        count = 8 * self.data.itemsize // self.num_bits if self.num_bits else 1
        (row_entries, rows_within), (column_entries, columns_within) = (
            _locate(rows, count if self.packs_rows else 1),
            _locate(columns, 1 if self.packs_rows else count),
        )
        data = self.data.view(torch.uint8) if self.data.itemsize == 1 else self.data
        part = data[row_entries, column_entries].to(device)
        if self.num_bits:
            entries = part.T if self.packs_rows else part
            part = unpack(entries.flatten().view(torch.uint8).view(len(entries), -1), self.num_bits)
            part = part.T if self.packs_rows else part
        part = part[rows_within][:, columns_within]
        return part + self.offset if self.offset else part


def constant(value: float, dtype: torch.dtype) -> Field:
    return Field(torch.full((1, 1), value, dtype=dtype), (ALL, ALL))


def _locate(indices: range | Tensor, per_entry: int) -> tuple[slice, slice | Tensor]:
    """The run of entries that holds these numbers, and where in it they are."""
    if isinstance(indices, range):
        first, last, is_a_run = indices[0], indices[-1], True
    else:
        first, last = map(int, indices.aminmax())
        is_a_run = torch.equal(indices, torch.arange(first, last + 1))
    entries, start = slice(first // per_entry, last // per_entry + 1), first - first % per_entry
    if isinstance(indices, range) or is_a_run:
        return entries, slice(first - start, last + 1 - start)
    return entries, indices - start


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """Some `rows` and `columns` of the matrix that the fields make up.

    Attributes:
        zeros: For integers, which are unsigned.
        factors: For NVFP4: the scale of the scales.
        groups: Each column's group, if those are not runs. All but the last are of one size.
    """

    coding: Coding
    rows: Tensor
    columns: range
    codes: Field
    scales: Field
    zeros: Field | None = None
    factors: Field | None = None
    groups: Tensor | None = None

    @property
    def formats(self) -> tuple[str, ...]:
        """Those that `read` can give. With an `order`, a part of the columns has none."""
        is_whole = self.groups is None or len(self.groups) == len(self.columns)
        return self.coding.formats(self.columns) if is_whole else ()

    @property
    def format(self) -> str:
        return next(iter(self.formats), self.coding.kind)

    @cached_property
    def order(self) -> Tensor | None:
        """The columns that `read` gives, if it must sort them by their groups."""
        return None if self.groups is None else self.groups.argsort(stable=True)

    @property
    def nbytes(self) -> int:
        """Its share of the checkpoint, to within the smaller tensors."""
        size = len(self.rows) * len(self.columns)
        scale_bytes = size * self.scales.data.itemsize // math.prod(self.scales.covers)
        return size * (self.codes.num_bits or 8) // 8 + scale_bytes

    def with_rows(self, rows: slice | Tensor) -> "QuantizedMatrix":
        return replace(self, rows=self.rows[rows])

    def with_columns(self, columns: range) -> "QuantizedMatrix":
        return replace(self, columns=self.columns[columns.start : columns.stop])

    def zero_rows(self, count: int) -> "QuantizedMatrix":
        codes, scales = constant(0, torch.uint8), constant(0, self.scales.data.dtype)
        return replace(
            self,
            rows=torch.arange(count),
            codes=codes,
            scales=scales,
            zeros=codes,
            factors=constant(0, torch.float32),
        )

    def read(self, format: str, device: torch.device) -> Weight:
        """In one of `formats`."""
        columns, kind = self.columns if self.order is None else self.order, self.coding.kind
        codes = self.codes.read(self.rows, columns, device)
        if format == "fp8":
            scales = self.scales.read(self.rows, range(1), device)
            return Weight(codes.view(fp8.DTYPE), format, scales.float().flatten())

        size = WEIGHT_FORMATS[format].num_values
        codes = codes.reshape(-1, size)

        def by_block(field: Field | None, step: int = size) -> Tensor:
            assert field
            return field.read(self.rows, self.columns[::step], device).reshape(len(codes), -1)

        if kind == "fp8":
            blocks = grouped.fp8_blocks(codes, by_block(self.scales))
        elif kind == "mxfp4":
            blocks = grouped.mxfp4_blocks(codes, by_block(self.scales))
        elif kind == "nvfp4":
            blocks = grouped.fp4_blocks(codes, by_block(self.scales, 16), by_block(self.factors))
        else:
            scales, zeros = by_block(self.scales), by_block(self.zeros)
            blocks = grouped.integer_blocks(self.coding.num_bits, codes, scales, zeros)
        return Weight(blocks.view(len(self.rows), -1), format)

    def dequantized(self, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        """Whatever its sizes, and with its columns in their own order."""
        places: range | Tensor = self.columns
        if self.groups is not None:
            places = self.groups[self.columns.start : self.columns.stop] * self.coding.covers[1]
        device = device or self.codes.data.device

        def by_column(field: Field | None) -> Tensor:
            assert field
            return field.read(self.rows, places, device)

        codes, scales = self.codes.read(self.rows, self.columns, device), by_column(self.scales)
        match self.coding.kind:
            case "fp8":
                values = e4m3(codes) * scales.float()
            case "mxfp4":
                values = look_up(grouped.FP4, codes) * halved_e8m0(scales)
            case "nvfp4":
                scales = e4m3(scales) * by_column(self.factors)
                values = look_up(grouped.FP4, codes) * (scales / 2)
            case _:
                values = (codes.float() - by_column(self.zeros)) * scales.float()
        return values.to(dtype)
