"""The ops that have a fused kernel. The graph compiler gets the references of all others."""

import torch
from torch import Tensor, nn

from ferrule.backend import Coverage, Fields, Norm, Rotary

from .bridge import Bridge

_COVERAGE = Coverage({Norm: Fields("size", "eps", kind=["rms"]), Rotary: Fields("head_dim", "dim")})


def select_kernel(op: nn.Module, bridge: Bridge) -> nn.Module:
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
