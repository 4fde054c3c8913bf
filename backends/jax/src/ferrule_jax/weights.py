"""Quantised weights. The core's decoding is traced once for each shape, and not in each layer."""

from collections.abc import Callable
from functools import cache

import jax
import torch
from jax import Array
from torch import Tensor, nn

from ferrule.backend import WEIGHT_FORMATS, Weight

from .translator import translate


def _decoded_like(data: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(len(data), WEIGHT_FORMATS[format].width(data.shape[1]), dtype=dtype)


torch.library.define("ferrule_jax::decode", "(Tensor data, str format, ScalarType dtype) -> Tensor")
torch.library.register_fake("ferrule_jax::decode", _decoded_like)


class PackedWeight(Weight):
    def decoded(self, dtype: torch.dtype) -> Tensor:
        return torch.ops.ferrule_jax.decode(self.data, self.format, dtype)


def decode(data: Array, format: str, dtype: torch.dtype) -> Array:
    return data if format == "dense" else _decoder(data.shape, format, dtype)(data)[0]


@cache
def _decoder(
    shape: tuple[int, ...], format: str, dtype: torch.dtype
) -> Callable[[Array], tuple[Array, ...]]:
    class Decode(nn.Module):
        def forward(self, data: Tensor) -> Tensor:
            return Weight(data, format).decoded(dtype)

    example = torch.empty(shape, dtype=torch.uint8, device="meta")
    return jax.jit(translate(torch.export.export(Decode(), (example,))))
