"""A matrix in any format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .blocks import dequantize


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix. A backend meets only the formats that it lists in `weight_formats`.

    Attributes:
        data: In the "dense" format, [out_features, in_features], contiguous, in the model's dtype.
            In "fp8", the same in float8_e4m3fn. In one of `BLOCK_FORMATS`, [out_features,
            row_bytes] uint8, laid out as in a GGUF file.
        scales: In "fp8", [out_features] float32, to multiply the rows by.
    """

    data: Tensor
    format: str = "dense"
    scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """The dense matrix that it stands for."""
        if self.format == "dense":
            return self.data.to(dtype)
        if self.scales is not None:
            return (self.data.float() * self.scales[:, None]).to(dtype)
        return dequantize(self.data, self.format, dtype)
