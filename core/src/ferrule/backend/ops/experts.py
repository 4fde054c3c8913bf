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
        routing: An expert's share is its probability, by a softmax of all scores or a sigmoid of
            its own. If normalised, the shares then sum to 1. A sparse mixer's is a softmax over
            those not picked before it whose score is within a relative `2 * jitter` of its own.
        has_bias: Experts rank by their probability plus `Route.bias`, which no share includes.
        num_active_groups: Only experts of so many of the `num_groups` equal runs may be picked. A
            group ranks by the sum of its best two probabilities, with their bias.
        has_scales: Last of all, each expert's share is multiplied by its entry in `Route.scales`.
    """

    num_active: int
    routing: Literal["softmax", "normalised", "sigmoid", "normalised_sigmoid", "sparse_mixer"]
    jitter: float = 0.0
    has_bias: bool = False
    num_groups: int = 1
    num_active_groups: int = 1
    has_scales: bool = False


class Route(nn.Module):
    """From a router's scores to each expert's share, in float32 and zero for those not picked.

    Attributes:
        bias, scales: [num_experts] float32
    """

    def __init__(
        self, spec: RouteSpec, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> None:
        super().__init__()
        self.spec, self.bias, self.scales = spec, bias, scales

    def forward(self, scores: Tensor) -> Tensor:
        spec, scores = self.spec, scores.float()
        is_sigmoid, is_normalised = _ROUTINGS[spec.routing]
        probabilities = scores.sigmoid() if is_sigmoid else scores.softmax(dim=1)
        shares, rest = torch.zeros_like(scores), self._keys(scores, probabilities)
        for _ in range(spec.num_active):
            if spec.routing == "sparse_mixer":
                best = rest.amax(dim=1, keepdim=True)
                is_far = (best - scores) / scores.abs().maximum(best) > 2 * spec.jitter
                probabilities = torch.where(is_far, -math.inf, rest).softmax(dim=1)
            is_picked = _is_best(rest)
            shares = torch.where(is_picked, probabilities, shares)
            rest = torch.where(is_picked, -math.inf, rest)
        if is_normalised:
            shares = shares / shares.sum(dim=1, keepdim=True).clamp(min=1e-20)
        return shares if self.scales is None else shares * self.scales

    def _keys(self, scores: Tensor, probabilities: Tensor) -> Tensor:
        """What the experts rank by."""
        if self.bias is None and self.spec.num_groups == 1:
            return scores
        keys = probabilities if self.bias is None else probabilities + self.bias
        if self.spec.num_groups == 1:
            return keys
        groups = keys.unflatten(1, (self.spec.num_groups, -1))
        rest = groups.topk(2).values.sum(dim=2)
        for _ in range(self.spec.num_active_groups):
            rest = torch.where(_is_best(rest), -math.inf, rest)
        return torch.where(rest[..., None] == -math.inf, groups, -math.inf).flatten(1)


# Whether each is by a sigmoid, and whether it is normalised.
_ROUTINGS = {
    "softmax": (False, False),
    "normalised": (False, True),
    "sigmoid": (True, False),
    "normalised_sigmoid": (True, True),
    "sparse_mixer": (False, False),
}


def _is_best(keys: Tensor) -> Tensor:
    places = torch.arange(keys.shape[1], dtype=torch.int32, device=keys.device)
    return places == keys.argmax(dim=1, keepdim=True).int()


@dataclass(frozen=True, kw_only=True)
class ExpertMLPSpec(Spec):
    """The experts' sizes. Inside one is `activation(alpha * gate) / alpha * (up + up_offset)`.

    Attributes:
        num_active: The most experts that have a share of one token.
        gated: If not, inside one is `activation(up)`, with no `limit`, `alpha` or `up_offset`.
        limit: Before that, `gate` is clamped to at most this, and `up` to within plus or minus it.
        has_bias: Either matmul may have one.
        scales_input: A share multiplies the expert's input, and not its output.
    """

    num_experts: int
    num_active: int
    hidden_size: int
    inner_size: int
    activation: ActivationName
    gated: bool = True
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    has_bias: bool = False
    scales_input: bool = False

    def __post_init__(self) -> None:
        if not self.gated and (self.limit, self.alpha, self.up_offset) != (None, 1, 0):
            raise ValueError(f"limit, alpha and up_offset need a gate; leave them out of {self}")

    @property
    def num_up_parts(self) -> int:
        """An expert's matrices in the first matmul: its gate if it has one, and its up."""
        return 2 if self.gated else 1


class ExpertMLP(nn.Module):
    """The sum of MLPs of `x`, each times its share in `shares`, [num_rows, num_experts].

    The reference runs every expert on every row, so that its shapes are static.

    Attributes:
        up: [num_experts * num_up_parts * inner_size, hidden_size]: each one's gate, then its up.
        down: [num_experts * hidden_size, inner_size]
        up_bias, down_bias: One value for each row of the matrix.
    """

    def __init__(
        self,
        spec: ExpertMLPSpec,
        up: Weight,
        down: Weight,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.up, self.down = spec, up, down
        self.up_bias, self.down_bias = up_bias, down_bias

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        return self._down(*self._inner(self._up(x), shares, x.dtype))

    def _up(self, x: Tensor) -> Tensor:
        """[num_rows, num_experts, num_up_parts, inner_size]"""
        parts = F.linear(x, self.up.decoded(x.dtype))
        return parts.unflatten(1, (self.spec.num_experts, self.spec.num_up_parts, -1))

    def _inner(self, parts: Tensor, shares: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """[num_rows, num_experts, inner_size], times the shares that come with it."""
        if self.spec.scales_input:
            parts, shares = parts * shares[..., None, None], (shares != 0).float()
        if self.up_bias is not None:
            parts = parts + self.up_bias.view(parts.shape[1:])
        inner = self._activated(*(parts[:, :, i] for i in range(self.spec.num_up_parts)))
        return torch.where(shares[..., None] == 0, 0, inner * shares[..., None]).to(dtype), shares

    def _down(self, inner: Tensor, shares: Tensor) -> Tensor:
        count = self.spec.num_experts
        down = self.down.decoded(inner.dtype).unflatten(0, (count, -1))
        y = torch.bmm(inner.transpose(0, 1), down.mT).sum(dim=0)
        if self.down_bias is None:
            return y
        return y + F.linear(shares.to(inner.dtype), self.down_bias.view(count, -1).T)

    def _activated(self, *parts: Tensor) -> Tensor:
        spec, activation = self.spec, ACTIVATIONS[self.spec.activation]
        if not spec.gated:
            return activation(*parts)
        gate, up = parts
        if spec.limit is not None:
            gate, up = gate.clamp(max=spec.limit), up.clamp(-spec.limit, spec.limit)
        gate = activation(gate) if spec.alpha == 1 else activation(spec.alpha * gate) / spec.alpha
        return gate * (up + spec.up_offset if spec.up_offset else up)
