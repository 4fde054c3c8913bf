"""The pieces that a step is cut into: a layer, and the sampler.

The graph compiler's time and memory grow with a graph, and it can fail on a whole model. Layers
are alike, so one recipe serves them all, and the sampler's serves every bucket of its batch size.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ferrule.backend import Batch, Block, Norm, Sampler, Samples, Sampling, SelfAttention, Setup

from .bridge import Bridge

Ints = NDArray[np.int32]


class FusedNorm(nn.Module):
    def __init__(self, norm: Norm, bridge: Bridge) -> None:
        super().__init__()
        self.weight, self.eps, self._bridge = norm.weight, norm.spec.eps, bridge

    def forward(self, x: Tensor) -> Tensor:
        return self._bridge.rms_norm(x, self.weight, self.eps)


def fuse(module: nn.Module, bridge: Bridge) -> nn.Module:
    if isinstance(module, Norm) and module.spec.only_uses("kind", "size", "eps"):
        is_rms = module.spec.kind == "rms" and module.bias is None
        return FusedNorm(module, bridge) if is_rms else module
    return module


class Layer(nn.Module):
    """A block that sees no cache but its own, or its index would be compiled into its recipe."""

    def __init__(self, block: Block, setup: Setup, bridge: Bridge) -> None:
        super().__init__()
        for name, child in list(block.named_children()):
            setattr(block, name, fuse(child, bridge))
        self.block, self._run = block, _region(type(block).forward, setup, bridge)
        attentions = [part for part in block.modules() if isinstance(part, SelfAttention)]
        self._indices = [attention.index for attention in attentions]
        for index, attention in enumerate(attentions):
            attention.index = index

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        caches = [batch.caches[index] for index in self._indices]
        return self._run(self.block, x, replace(batch, caches=caches))


class RegionSampler(Sampler):
    """The portable rule. Left pending, a write between steps would change the next one's graph."""

    def __init__(self, setup: Setup, bridge: Bridge) -> None:
        super().__init__(setup)
        self._bridge, self._sample = bridge, _region(Sampler.sample, setup, bridge)
        bridge.mark_step()

    def set_bias(
        self, row: int, token_ids: Ints, values: NDArray[np.float32], others: float
    ) -> None:
        super().set_bias(row, token_ids, values, others)
        self._bridge.mark_step()

    def set_history(self, row: int, prompt_ids: Ints, output_ids: Ints) -> None:
        super().set_history(row, prompt_ids, output_ids)
        self._bridge.mark_step()

    def sample(self, logits: Tensor, sampling: Sampling) -> Samples:
        return self._sample(self, logits, sampling)


def _region(function: Callable[..., Any], setup: Setup, bridge: Bridge) -> Callable[..., Any]:
    if not bridge.is_lazy:
        return function if setup.options.enforce_eager else bridge.compile(function)

    def marked(*args: Any) -> Any:
        bridge.mark_step()
        result = function(*args)
        bridge.mark_step()
        return result

    return marked
