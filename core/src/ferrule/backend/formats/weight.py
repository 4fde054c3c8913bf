"""A matrix in any format."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import fp8
from .blocks import WEIGHT_FORMATS, dequantize, quantize

DECODED_AT_ONCE = 2**25
"""Values. Where a compiler fuses nothing, each takes several words of memory on its way."""


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix. A backend meets only the formats that it lists in `weight_formats`.

    Attributes:
        data: In the "dense" format, [out_features, in_features], contiguous, in the model's dtype.
            In "fp8", the same in float8_e4m3fn. In one of `WEIGHT_FORMATS`, [out_features,
            row_bytes] uint8: each row's blocks.
        scales: In "fp8", [out_features] float32, to multiply the rows by. A GGUF file's "nvfp4"
            has them too, until it is loaded.
    """

    data: Tensor
    format: str = "dense"
    scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """The dense matrix that it stands for. Inside a step, use `decoded`."""
        if self.format == "dense":
            return self.data.to(dtype)
        if self.scales is None:
            return dequantize(self.data, self.format, dtype)
        is_fp8 = self.format == "fp8"
        values = self.data.float() if is_fp8 else dequantize(self.data, self.format, torch.float32)
        return (values * self.scales[:, None]).to(dtype)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        """The same, by operators that any chip has, for its compiler to fuse."""
        if self.format not in WEIGHT_FORMATS:
            return self.dequantized(dtype)
        format = WEIGHT_FORMATS[self.format]
        parts = [
            format.decode(run.data.int().reshape(-1, format.num_bytes))
            .to(dtype)
            .reshape(len(run.data), -1)
            for run in self.runs()
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def runs(self) -> list["Weight"]:
        """Its rows, in runs that are small enough to be decoded at once."""
        if self.format not in WEIGHT_FORMATS:
            return [self]
        step = max(DECODED_AT_ONCE // WEIGHT_FORMATS[self.format].width(self.data.shape[1]), 1)
        starts = range(0, len(self.data), step)
        return [replace(self, data=self.data[start : start + step]) for start in starts]


def empty_weight(
    format: str, num_rows: int, width: int, dtype: torch.dtype, device: torch.device
) -> Weight:
    """`dtype` is a dense one's."""
    if format in WEIGHT_FORMATS:
        width, dtype = WEIGHT_FORMATS[format].row_bytes(width), torch.uint8
    data = torch.empty(
        (num_rows, width), dtype=fp8.DTYPE if format == "fp8" else dtype, device=device
    )
    scales = data.new_empty(num_rows, dtype=torch.float32) if format == "fp8" else None
    return Weight(data, format, scales)


def rounded_weight(x: Tensor, format: str) -> Weight:
    """The nearest to `x`, on its device. A dense one keeps its dtype."""
    if format == "fp8":
        values, scales = fp8.quantize_rows(x)
        return Weight(values, format, scales)
    return Weight(x if format == "dense" else quantize(x, format), format)
