"""Single ops on the kernels, also for code outside the graph."""

from typing import Any

from torch import Tensor, nn

from ferrule.backend import Embedding, Setup

from .chip import Launcher
from .kernels.blocks import widen
from .products import planes_of, product


class KernelLinear(nn.Module):
    def __init__(self, linear: Any, setup: Setup, launch: Launcher) -> None:
        super().__init__()
        self._product = product(linear, setup, launch)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x.flatten(0, -2).contiguous())[0].unflatten(0, x.shape[:-1])


class BlockEmbedding(nn.Module):
    def __init__(self, embedding: Embedding, setup: Setup, launch: Launcher) -> None:
        super().__init__()
        self._spec, self._planes = embedding.spec, planes_of(embedding.weight)
        self._dtype, self._launch = setup.dtype, launch

    def forward(self, token_ids: Tensor) -> Tensor:
        spec = self._spec
        x = widen(self._launch, self._planes, self._dtype, token_ids, spec.first_id or 0)
        return x if spec.scale == 1 else x * spec.scale
