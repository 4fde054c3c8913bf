"""Single ops on the kernels, also for code outside the graph."""

from typing import Any

from torch import Tensor, nn

from ferrule.backend import Embedding, Setup

from .chip import Launcher
from .kernels.blocks import dequantize
from .matmuls import make_matmul, packed_weight


class KernelLinear(nn.Module):
    def __init__(self, linear: Any, setup: Setup, launch: Launcher) -> None:
        super().__init__()
        self._matmul = make_matmul(linear, setup, launch)

    def forward(self, x: Tensor) -> Tensor:
        return self._matmul(x.flatten(0, -2).contiguous())[0].unflatten(0, x.shape[:-1])


class BlockEmbedding(nn.Module):
    def __init__(self, embedding: Embedding, setup: Setup, launch: Launcher) -> None:
        super().__init__()
        self._spec, self._weight = embedding.spec, packed_weight(embedding.weight)
        self._dtype, self._launch = setup.dtype, launch

    def forward(self, token_ids: Tensor) -> Tensor:
        spec = self._spec
        x = dequantize(self._launch, self._weight, self._dtype, token_ids, spec.first_id or 0)
        return x if spec.scale == 1 else x * spec.scale
