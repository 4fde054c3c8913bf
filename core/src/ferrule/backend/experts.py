"""A mixture of experts, in portable PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ACTIVATIONS, Weight
from .specs import ExpertsSpec


class Experts(nn.Module):
    """Gated MLPs, of which `router` picks a few for each token. It stands where an `MLP` does.

    This one runs every expert on every token, so that its shapes are static.
    """

    def __init__(self, spec: ExpertsSpec, router: nn.Module, up: Weight, down: Weight) -> None:
        super().__init__()
        self.spec, self.router = spec, router
        self.up = up  # [num_experts * 2 * inner_size, hidden_size]: each one's gate, then its up
        self.down = down  # [num_experts * hidden_size, inner_size]

    def forward(self, x: Tensor) -> Tensor:
        spec = self.spec
        shares = self.route(self.router(x).float())[..., None]
        both = F.linear(x, self.up.widened(x.dtype)).unflatten(1, (spec.num_experts, 2, -1))
        inner = ACTIVATIONS[spec.activation](both[:, :, 0]) * both[:, :, 1]
        inner = torch.where(shares == 0, 0, inner * shares).to(x.dtype)
        down = self.down.widened(x.dtype).unflatten(0, (spec.num_experts, -1))
        return torch.bmm(inner.transpose(0, 1), down.mT).sum(dim=0)

    def route(self, scores: Tensor) -> Tensor:
        """Each expert's share of each token's output, [num_tokens, num_experts] like `scores`."""
        spec = self.spec
        spec.require("routing", "softmax", "normalised", "sparse_mixer")
        experts = torch.arange(spec.num_experts, dtype=torch.int32, device=scores.device)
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
