"""Single layers on the kernels. The fused decoder has them, and so may a model that it declines."""

from typing import Any

import torch
from torch import Tensor, nn

from ferrule.backend import Embedding, Experts, Setup, Weight

from . import tiles
from .chip import Launcher
from .kernels.blocks import widen
from .kernels.fp8 import Rows
from .kernels.grouped import multiply_grouped
from .kernels.norm import add_terms
from .kernels.routing import route
from .planes import CODINGS, Planes
from .products import Product, interleave_gates, planes_of, product, upcoming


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


class GroupedExperts(nn.Module):
    def __init__(self, experts: Experts, setup: Setup, launch: Launcher) -> None:
        super().__init__()
        self._spec, self._setup, self._launch = experts.spec, setup, launch
        self.router = product(experts.router, setup, launch, may_split=True)
        interleave_gates(experts.up, num_matrices=self._spec.num_experts)
        self._up, self._down = _readable(experts.up), _readable(experts.down)
        self._formats = experts.up.format, experts.down.format
        if setup.dtype == torch.float32 and "fp8" in self._formats:
            raise ValueError("FP8 weights do not go with dtype='float32'; use bfloat16 or float16")

    def forward(self, x: Tensor) -> Tensor:
        return add_terms(self._launch, self.terms(x.contiguous()), x.dtype)

    def terms(self, x: Tensor, slots: Tensor | None = None, then: Product | None = None) -> Tensor:
        """[num_active, num_tokens, hidden_size], whose sum is the result. `route` has `slots`."""
        launch, spec = self._launch, self._spec
        routes = route(launch, self.router(x), spec, x.dtype, slots)
        up, down = (
            tiles.for_experts(
                launch.chip,
                x.dtype,
                spec,
                len(x),
                format=format,
                deterministic=self._setup.options.deterministic,
            )
            for format in self._formats
        )
        inner = multiply_grouped(launch, up, x, self._up, routes, spec.activation)
        return multiply_grouped(launch, down, inner, self._down, routes, upcoming=upcoming(then))


def _readable(weight: Weight) -> Rows | Planes:
    return planes_of(weight) if weight.format in CODINGS else Rows(weight.data, weight.scales)
