"""The ops that have a fused kernel. The graph compiler gets the references of all others."""

import torch
from torch import Tensor, nn

from ferrule.backend import Coverage, ExpertMLP, Fields, Norm, Rotary, TiledExperts

from .bridge import Bridge

_EXPERTS_AT_ONCE = 64  # the most that the kernel of release 1.20 takes
_EXPERT_SIZES = "num_experts", "num_active", "hidden_size", "inner_size"
_COVERAGE = Coverage({Norm: Fields("size", "eps", kind=["rms"]), Rotary: Fields("head_dim", "dim")})


def select_kernel(op: nn.Module, bridge: Bridge) -> nn.Module:
    if type(op) is ExpertMLP:
        # Intel's tests and vLLM's plugin disagree on which GELU the kernel has.
        is_plain = op.spec.only_uses(*_EXPERT_SIZES, activation=["silu", "relu"])
        if is_plain and op.up.format == op.down.format == "dense":
            return FusedExperts(op, bridge)
        return TiledExperts(op) if TiledExperts.covers(op) else op
    if _COVERAGE.refusal(op):
        return op
    if isinstance(op, Rotary):
        return FusedRotary(op, bridge)
    return FusedNorm(op, bridge) if isinstance(op, Norm) and op.bias is None else op


class FusedNorm(nn.Module):
    def __init__(self, norm: Norm, bridge: Bridge) -> None:
        super().__init__()
        self._spec, self._weight, self._bridge = norm.spec, norm.weight, bridge

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self._spec.size)
        return self._bridge.rms_norm(rows, self._weight, self._spec.eps).view(x.shape)


class FusedRotary(nn.Module):
    def __init__(self, rotary: Rotary, bridge: Bridge) -> None:
        super().__init__()
        self._spec, self._cos_sin, self._bridge = rotary.spec, rotary.cos_sin, bridge

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        heads, dim = x.unflatten(1, (-1, self._spec.head_dim)), self._spec.dim
        halves = self._cos_sin.index_select(0, rows)[:, None].chunk(2, dim=-1)
        cos, sin = (torch.cat((half, half), dim=-1) for half in halves)
        rotated = self._bridge.rotate(heads[..., :dim], cos, sin)
        if dim < self._spec.head_dim:
            rotated = torch.cat((rotated, heads[..., dim:]), dim=-1)
        return rotated.flatten(1)


class FusedExperts(nn.Module):
    def __init__(self, op: ExpertMLP, bridge: Bridge) -> None:
        super().__init__()
        self._op, self._bridge = op, bridge

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        op, count = self._op, self._op.spec.num_experts
        chosen = shares.abs().topk(min(op.spec.num_active, count)).indices
        routing = chosen, shares.gather(1, chosen).to(x.dtype)
        ups, downs = op.up.data.chunk(count), op.down.data.chunk(count)
        first, *others = (
            self._bridge.experts(
                *(x, *routing, ups[start:][:_EXPERTS_AT_ONCE], downs[start:][:_EXPERTS_AT_ONCE]),
                activation=op.spec.activation,
                first=start,
            )
            for start in range(0, count, _EXPERTS_AT_ONCE)
        )
        return sum(others, first)
