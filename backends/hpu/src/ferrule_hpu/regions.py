"""The pieces that a step is cut into: a layer, a quantised head, and the sampler.

The graph compiler's time and memory grow with a graph, and it can fail on a whole model. Layers
are alike, so one recipe serves them all, and the sampler's serves every bucket of its batch size.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ferrule.backend import Linear, Region, Sampler, Samples, Sampling, Setup

from .bridge import Bridge


class CompiledLayer(nn.Module):
    def __init__(self, region: Region, setup: Setup, bridge: Bridge) -> None:
        super().__init__()
        self._region, self._run = region, _one_graph(Region.forward, setup, bridge)

    def forward(self, *inputs: Any) -> Any:
        return self._run(self._region, *inputs)


class CompiledHead(nn.Module):
    """For a quantised one, whose decoding would otherwise run one unfused op at a time."""

    def __init__(self, head: Linear, setup: Setup, bridge: Bridge) -> None:
        super().__init__()
        self._head, self._run = head, _one_graph(Linear.forward, setup, bridge)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(self._head, x)


class CompiledSampler(Sampler):
    def __init__(self, setup: Setup, bridge: Bridge) -> None:
        super().__init__(setup)
        self._sample = _one_graph(Sampler.sample, setup, bridge)

    def sample(self, logits: Tensor, sampling: Sampling) -> Samples:
        return self._sample(self, logits, sampling)


def _one_graph(function: Callable[..., Any], setup: Setup, bridge: Bridge) -> Callable[..., Any]:
    if not bridge.is_lazy:
        return function if setup.options.enforce_eager else bridge.compile(function)

    def marked(*args: Any) -> Any:
        bridge.mark_step()
        result = function(*args)
        bridge.mark_step()
        return result

    return marked
