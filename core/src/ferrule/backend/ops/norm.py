"""RMS and layer normalisation."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ..specs import Spec


@dataclass(frozen=True, kw_only=True)
class NormSpec(Spec):
    """A norm: "layer" subtracts the mean first, and "rms" does not.

    Attributes:
        size: A row may be several runs of `size` channels, such as heads. Each is normalised alone.
        num_groups: If more than 1, a row is so many runs, and each has weights of its own.
    """

    kind: Literal["rms", "layer"]
    size: int
    eps: float
    num_groups: int = 1


class Norm(nn.Module):
    """`weight` is [num_groups * size], in the model's dtype, or float32 if that would lose some."""

    def __init__(self, spec: NormSpec, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.weight, self.bias = spec, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        y = x.float().unflatten(-1, (-1, self.spec.size))
        if _IS_CENTRED[self.spec.kind]:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.spec.eps)
        if self.spec.num_groups > 1:
            y = y.flatten(-2).unsqueeze(-2)
        y = y * self.weight
        return (y if self.bias is None else y + self.bias).flatten(-2).to(x.dtype)


_IS_CENTRED = {"rms": False, "layer": True}
