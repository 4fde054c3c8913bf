"""A mixture of experts."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.weight import Weight
from ..specs import Spec
from .pointwise import ACTIVATIONS, ActivationName


@dataclass(frozen=True, kw_only=True)
class RouteSpec(Spec):
    """A token goes to the `num_active` experts of highest score, the lowest first among equals.

    Attributes:
        routing: An expert's share is a softmax of the scores of all experts, of the active ones, or
            of those not picked before it whose score is within a relative `2 * jitter` of its own.
    """

    num_active: int
    routing: Literal["softmax", "normalised", "sparse_mixer"]
    jitter: float = 0.0


class Route(nn.Module):
    """From a router's scores to each expert's share, in float32 and zero for those not picked."""

    def __init__(self, spec: RouteSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, scores: Tensor) -> Tensor:
        spec, scores = self.spec, scores.float()
        if spec.routing not in ("softmax", "normalised", "sparse_mixer"):
            raise NotImplementedError(f"routing={spec.routing!r}")
        experts = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
        shares, rest, probabilities = torch.zeros_like(scores), scores, scores.softmax(dim=1)
        for _ in range(spec.num_active):
            if spec.routing == "sparse_mixer":
                best = rest.amax(dim=1, keepdim=True)
                is_far = (best - scores) / scores.abs().maximum(best) > 2 * spec.jitter
                probabilities = torch.where(is_far, -math.inf, rest).softmax(dim=1)
            is_picked = experts == rest.argmax(dim=1, keepdim=True).int()
            shares = torch.where(is_picked, probabilities, shares)
            rest = torch.where(is_picked, -math.inf, rest)
        return shares / shares.sum(dim=1, keepdim=True) if spec.routing == "normalised" else shares


@dataclass(frozen=True, kw_only=True)
class ExpertMLPSpec(Spec):
    """The experts' sizes.

    Attributes:
        num_active: The most experts that have a share of one token.
    """

    num_experts: int
    num_active: int
    hidden_size: int
    inner_size: int
    activation: ActivationName


class ExpertMLP(nn.Module):
    """The sum of gated MLPs of `x`, each times its share in `shares`, [num_rows, num_experts].

    The reference runs every expert on every row, so that its shapes are static.

    Attributes:
        up: [num_experts * 2 * inner_size, hidden_size]: each expert's gate, then its up.
        down: [num_experts * hidden_size, inner_size]
    """

    def __init__(self, spec: ExpertMLPSpec, up: Weight, down: Weight) -> None:
        super().__init__()
        self.spec, self.up, self.down = spec, up, down

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        spec, shares = self.spec, shares[..., None]
        both = F.linear(x, self.up.dequantized(x.dtype)).unflatten(1, (spec.num_experts, 2, -1))
        inner = ACTIVATIONS[spec.activation](both[:, :, 0]) * both[:, :, 1]
        inner = torch.where(shares == 0, 0, inner * shares).to(x.dtype)
        down = self.down.dequantized(x.dtype).unflatten(0, (spec.num_experts, -1))
        return torch.bmm(inner.transpose(0, 1), down.mT).sum(dim=0)
