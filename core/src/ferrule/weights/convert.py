"""From stored matrices to weights on the device, in a format that the backend has."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ferrule.backend import BLOCK_FORMATS, WEIGHT_FORMATS, Setup, Weight
from ferrule.backend.formats.blocks import chunks
from ferrule.backend.formats.weight import empty_weight, rounded_weight

from .mapping import copy_rows, release_pages
from .quantized.matrix import BY_ROW
from .quantized.scheme import Scheme
from .stored import Matrix, Stored, block_width
from .transcode import HOLDERS, transcode

logger = logging.getLogger(__name__)

_WORTH_ROUNDING = 2**25  # bytes that each guess then need not read
_TALL = 40  # ids for each channel: such a head is about a tenth of its model's step, or more

Stack = tuple[Sequence[Matrix], str]
"""Matrices that become one weight, and its format."""


class Converter:
    """A quantised matrix takes a format that holds it exactly, or else "q8_0", or else "dense".

    Attributes:
        imitated: Unquantised layers are rounded as this scheme would have them.
    """

    imitated: Scheme | None = None

    def __init__(self, setup: Setup, formats: Collection[str]) -> None:
        self._setup, self._formats = setup, formats
        self._added_bytes: Counter[tuple[str, str]] = Counter()

    def layer_format(self, matrix: Matrix, *, may_reorder: bool = False) -> str:
        """With `may_reorder`, its op can take columns in the `order` of their groups."""
        wanted = self._setup.options.quantization
        exact, columns = _exact_formats(matrix, may_reorder), range(matrix.width)
        roundings = BY_ROW.formats(columns) if wanted == "fp8" else [wanted] if wanted else []
        if matrix.format != "dense":
            return self._first(matrix, *exact, *roundings, "q8_0")
        if coding := self.imitated and self.imitated.expected_coding(matrix.name):
            return self._first(matrix, *coding.formats(columns), *roundings, "q8_0")
        return self._first(matrix, *roundings)

    def vocabulary_format(self, matrix: Matrix, *, may_reorder: bool = False) -> str:
        """The embedding and the head lose the most to rounding, so they keep 8 bits or more."""
        exact = _exact_formats(matrix, may_reorder)
        is_rounded = matrix.format != "dense" or self._setup.options.quantization in BLOCK_FORMATS
        if coding := self.imitated and self.imitated.expected_vocabulary_coding(matrix.name):
            exact, is_rounded = coding.formats(range(matrix.width)), True
        return self._first(matrix, *(x for x in exact if x != "fp8"), *["q8_0"] * is_rounded)

    def guess_format(self, matrix: Matrix, smallest: str) -> str:
        """For a drafter's head. `smallest` loses a few guesses, so it pays only in a tall one."""
        usual = self.vocabulary_format(matrix, may_reorder=True)
        if matrix.format != "dense":
            return usual
        is_tall = matrix.origin.shape[0] >= _TALL * matrix.width
        cheap = self._first(matrix, smallest if is_tall else "q8_0")
        saved = self._nbytes(matrix, usual) - self._nbytes(matrix, cheap)
        return cheap if saved >= _WORTH_ROUNDING else usual

    def experts_format(self, matrices: Sequence[Matrix]) -> str:
        first, *others = formats = set(map(self.layer_format, matrices))
        if not others:
            return first
        return "dense" if "dense" in formats else self._first(matrices[0], "q8_0")

    def order(self, matrix: Matrix, format: str) -> Tensor | None:
        """The columns of `stack`'s result, if they are not in their own order."""
        encoding = matrix.encoding
        return encoding.order if encoding and format in encoding.formats else None

    def stack(self, matrices: Sequence[Matrix], format: str) -> Weight:
        setup, width = self._setup, matrices[0].width
        num_rows = sum(matrix.num_rows for matrix in matrices)
        whole, start = empty_weight(format, num_rows, width, setup.dtype, setup.device), 0
        for matrix in () if whole.data.is_meta else matrices:
            is_copied = matrix.format == format and not matrix.encoding
            runs = chunks(matrix.num_rows, width, setup.device)
            for rows in [slice(0, matrix.num_rows)] if is_copied else runs:
                part = self.convert(matrix.rows(range(rows.start, rows.stop)).stored, format)
                stop = start + len(part.data)
                copy_rows(whole.data[start:stop], part.data)
                if whole.scales is not None and part.scales is not None:
                    whole.scales[start:stop].copy_(part.scales)
                start = stop
            for tensor in matrix.tensors:
                release_pages(tensor)
            if added := self._growth(matrix, format):
                self._added_bytes[matrix.format, format] += added
        return whole

    def convert(self, stored: Stored, format: str) -> Weight:
        """A dense one keeps its dtype."""
        device = self._setup.device
        dtype = torch.float32 if format in WEIGHT_FORMATS else self._setup.dtype
        if not isinstance(stored, Weight):
            if format in stored.formats:
                return stored.read(format, device)
            return rounded_weight(stored.dequantized(dtype, device), format)
        if stored.format == format:
            return stored
        if stored.format in HOLDERS:
            stored = transcode(replace(stored, data=stored.data.to(device)))
            return self.convert(stored, format)
        if stored.format == "dense":
            stored = Weight(stored.data.to(device))
        dense = stored.dequantized(dtype)
        return rounded_weight(dense.to(device) if format == "fp8" else dense, format)

    def tensor(self, *parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the device, joined along the first axis."""
        return torch.cat(parts).to(self._setup.device, dtype or self._setup.dtype)

    def sizes(self, stacks: Iterable[Stack]) -> tuple[int, int]:
        """The bytes that these will take, and how many of those are for want of a kernel."""
        pairs = [(matrix, format) for matrices, format in stacks for matrix in matrices]
        return sum(self._nbytes(*x) for x in pairs), sum(self._growth(*x) for x in pairs)

    def report(self) -> None:
        if self._added_bytes:
            changes = (
                f"{old} was dequantised" if new == "dense" else f"{old} became {new}"
                for old, new in sorted(self._added_bytes)
            )
            logger.warning(
                "Some weights are in a format or a layout that the backend has no kernel for: %s, "
                "which takes %.1f MiB more",
                ", ".join(changes),
                self._added_bytes.total() / 2**20,
            )

    def _first(self, matrix: Matrix, *formats: str) -> str:
        usable = (x for x in formats if x in self._formats and matrix.width % block_width(x) == 0)
        return next(usable, "dense")

    def _nbytes(self, matrix: Matrix, format: str) -> int:
        if format in WEIGHT_FORMATS:
            return matrix.num_rows * WEIGHT_FORMATS[format].row_bytes(matrix.width)
        return (
            matrix.num_rows * matrix.width * (1 if format == "fp8" else self._setup.dtype.itemsize)
        )

    def _growth(self, matrix: Matrix, format: str) -> int:
        own = matrix.encoding.formats if matrix.encoding else [matrix.format]
        if matrix.format == "dense" or format in own:
            return 0
        return self._nbytes(matrix, format) - matrix.nbytes


def _exact_formats(matrix: Matrix, may_reorder: bool) -> Sequence[str]:
    if encoding := matrix.encoding:
        return encoding.formats if may_reorder or encoding.groups is None else ()
    if matrix.format in HOLDERS:
        return [HOLDERS[matrix.format].format]
    return [] if matrix.format == "dense" else [matrix.format]
