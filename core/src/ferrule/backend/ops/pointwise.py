"""The ops that work on each channel alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..specs import Spec

ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]

ACTIVATIONS: dict[ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: (y := F.relu(x)) * y,
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True, kw_only=True)
class MLPSpec(Spec):
    """An MLP's activation.

    Attributes:
        gated: The input is `[gate, up]`, side by side, and the output `activation(gate) * up`.
    """

    activation: ActivationName
    gated: bool


class Activation(nn.Module):
    def __init__(self, spec: MLPSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.spec.activation]
        if not self.spec.gated:
            return activation(x)
        gate, up = x.chunk(2, dim=-1)
        return activation(gate) * up


@dataclass(frozen=True, kw_only=True)
class ElementwiseSpec(Spec):
    """With `c` the constant: `c * x`, `x + c`, `c * tanh(x / c)`, `min(x, c)` or `max(x, c)`.

    Attributes:
        gives_float32: For logits, which the model's dtype would round a second time.
    """

    function: Literal["scale", "shift", "soft_cap", "at_most", "at_least"]
    constant: float
    gives_float32: bool = False


class Elementwise(nn.Module):
    """A function of one value and a constant."""

    def __init__(self, spec: ElementwiseSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, x: Tensor) -> Tensor:
        y = _FUNCTIONS[self.spec.function](x.float(), self.spec.constant)
        return y if self.spec.gives_float32 else y.to(x.dtype)


_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "scale": torch.mul,
    "shift": torch.add,
    "soft_cap": lambda x, cap: cap * torch.tanh(x / cap),
    "at_most": torch.clamp_max,
    "at_least": torch.clamp_min,
}


class Add(nn.Module):
    spec = Spec()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class Mul(nn.Module):
    """`y` is as wide as `x`, or one channel wide."""

    spec = Spec()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y


class Gain(nn.Module):
    """`x` times a learnt `weight`, which is float32: a factor for each channel, or one for all."""

    spec = Spec()

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight).to(x.dtype)
