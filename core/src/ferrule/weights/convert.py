"""From stored matrices to weights on the device, in a format that the backend has."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ferrule.backend import BLOCK_FORMATS, Setup, Weight
from ferrule.backend.formats import fp8
from ferrule.backend.formats.blocks import quantize

from .mapping import copy_rows
from .stored import Matrix, block_width

logger = logging.getLogger(__name__)


class Converter:
    def __init__(self, setup: Setup, formats: Collection[str]) -> None:
        self._setup, self._formats = setup, formats
        self._added_bytes: Counter[str] = Counter()

    def layer_format(self, matrix: Matrix) -> str:
        return self._format(matrix, self._setup.options.quantization or "dense")

    def vocabulary_format(self, matrix: Matrix) -> str:
        """The embedding and the head lose the most to rounding, so they keep 8 bits or more."""
        is_wanted = self._setup.options.quantization in BLOCK_FORMATS
        format = self._format(matrix, "q8_0" if is_wanted and "q8_0" in self._formats else "dense")
        return "dense" if format == "fp8" else format

    def stack(self, matrices: Sequence[Matrix], format: str) -> Weight:
        sizes, width = [matrix.num_rows for matrix in matrices], matrices[0].width
        if format in BLOCK_FORMATS:
            row_len, dtype = (
                width // block_width(format) * BLOCK_FORMATS[format].num_bytes,
                torch.uint8,
            )
        else:
            row_len, dtype = width, fp8.DTYPE if format == "fp8" else self._setup.dtype
        data = torch.empty((sum(sizes), row_len), dtype=dtype, device=self._setup.device)
        scales = data.new_empty(len(data), dtype=torch.float32) if format == "fp8" else None
        if data.is_meta:
            return Weight(data, format, scales)
        start = 0
        for matrix in matrices:
            weight, rows = (
                self.convert(matrix.weight, format),
                slice(start, start + matrix.num_rows),
            )
            copy_rows(data[rows], weight.data)
            if scales is not None and weight.scales is not None:
                scales[rows].copy_(weight.scales)
            start = rows.stop
        return Weight(data, format, scales)

    def tensor(self, *parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the device, joined along the first axis."""
        return torch.cat(parts).to(self._setup.device, dtype or self._setup.dtype)

    def report(self) -> None:
        if self._added_bytes:
            logger.warning(
                "The backend has no kernels for %s, so those weights were dequantised, "
                "which takes %.1f MiB more",
                ", ".join(sorted(self._added_bytes)),
                self._added_bytes.total() / 2**20,
            )

    def _format(self, matrix: Matrix, wanted: str) -> str:
        if matrix.format != "dense" and matrix.format in self._formats:
            return matrix.format
        return "dense" if matrix.width % block_width(wanted) else wanted

    def convert(self, weight: Weight, format: str) -> Weight:
        """A dense one keeps its dtype."""
        if weight.format == format:
            return weight
        if format in BLOCK_FORMATS:
            exact = weight.data if weight.format == "dense" else weight.dequantized(torch.float32)
            return Weight(quantize(exact, format), format)
        dense = weight.dequantized(self._setup.dtype)
        if weight.format not in self._formats:
            self._added_bytes[weight.format] += dense.nbytes - weight.data.nbytes
        elif weight.format in BLOCK_FORMATS:
            self._added_bytes["experts of mixed types"] += dense.nbytes - weight.data.nbytes
        if format == "dense":
            return Weight(dense)
        values, scales = fp8.quantize_rows(dense.to(self._setup.device))
        return Weight(values, format, scales)
