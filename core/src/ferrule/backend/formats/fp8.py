"""The "fp8" weight format: e4m3 values, and a float32 scale for each row.

A matmul with such a weight rounds its input in the same way, one scale for each token.
"""

import torch
from torch import Tensor

DTYPE = torch.float8_e4m3fn
_LARGEST = torch.finfo(DTYPE).max
_LEAST_PEAK = 1e-20  # keeps a row of zeros from dividing by zero


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the scales. Each row's largest magnitude becomes e4m3's."""
    x = x.float()
    scales = x.abs().amax(dim=-1).clamp(min=_LEAST_PEAK) / _LARGEST
    return (x / scales[..., None]).to(DTYPE), scales


def linear(x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    values, token_scales = quantize_rows(x)
    y = values.float() @ data.float().T * token_scales[..., None] * scales
    return (y if bias is None else y + bias).to(x.dtype)
