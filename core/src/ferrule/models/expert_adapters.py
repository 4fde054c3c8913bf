"""LoRA for experts. No backend has a kernel for it, so every expert runs on every row."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import ExpertMLP, ExpertMLPSpec, Setup
from ferrule.weights.adapter import ExpertSizes

from .unloaded import UnloadedExperts


class ExpertSlots(NamedTuple):
    """Each adapter's factors, as in `Adapt`.

    Attributes:
        gate_up_down: [num_slots, num_up_parts, num_experts, rank, hidden_size]
        gate_up_up: [num_slots, num_up_parts, num_experts, inner_size, rank]
        down_down: [num_slots, num_experts, rank, inner_size]
        down_up: [num_slots, num_experts, hidden_size, rank]
    """

    gate_up_down: Tensor
    gate_up_up: Tensor
    down_down: Tensor
    down_up: Tensor

    @classmethod
    def zeros(cls, spec: ExpertMLPSpec, rank: int, setup: Setup) -> Self:
        count, hidden, inner = spec.num_experts, spec.hidden_size, spec.inner_size
        shapes = (
            (spec.num_up_parts, count, rank, hidden),
            (spec.num_up_parts, count, inner, rank),
            (count, rank, inner),
            (count, hidden, rank),
        )
        num_slots = setup.options.num_adapter_slots
        return cls(*(setup.buffers.zeros((num_slots, *shape), setup.dtype) for shape in shapes))


class AdaptedExpertMLP(ExpertMLP):
    def __init__(self, op: ExpertMLP, slots: ExpertSlots) -> None:
        super().__init__(op.spec, op.up, op.down, op.up_bias, op.down_bias)
        self.slots = slots

    def forward(self, x: Tensor, shares: Tensor, row_slots: Tensor) -> Tensor:  # type: ignore[override]
        """The axes are Tokens, Slots, Parts, Experts, Rank, Hidden and Inner."""
        slots = self.slots
        ids = torch.arange(len(slots.down_up), dtype=row_slots.dtype, device=x.device)
        is_own = (row_slots[:, None] == ids)[..., None, None]
        low = torch.einsum("th,sperh->tsper", x, slots.gate_up_down)
        low = torch.where(is_own[..., None], low, 0)
        parts = self._up(x) + torch.einsum("tsper,speir->tepi", low, slots.gate_up_up)
        inner, shares = self._inner(parts, shares, x.dtype)
        low = torch.where(is_own, torch.einsum("tei,seri->tser", inner, slots.down_down), 0)
        return self._down(inner, shares) + torch.einsum("tser,sehr->th", low, slots.down_up)


class ExpertsPlace(NamedTuple):
    """A rank's slots for one layer, and its part of that layer's experts."""

    slots: ExpertSlots
    experts: slice
    inner: slice
    padding: tuple[int, int]

    @classmethod
    def of(cls, op: UnloadedExperts, rank: int, setup: Setup) -> Self:
        held = op.downs[0].origin.columns
        own = held if op.own_inner is None else op.own_inner
        experts = slice(op.first_expert, op.first_expert + op.spec.num_experts)
        padding = own.start - held.start, held.stop - own.stop
        return cls(
            ExpertSlots.zeros(op.spec, rank, setup), experts, slice(own.start, own.stop), padding
        )

    def rows(self, part: str, down: Tensor, up: Tensor) -> list[tuple[Tensor, int, Tensor]]:
        """For the whole stacks of a part: the buffers, a first row in a slot, and the rows."""
        slots, down, up = self.slots, down[self.experts], up[self.experts]
        unused = slots.down_up.shape[-1] - up.shape[-1]
        if part == "down":
            buffers, down = slots[2:], F.pad(down[..., self.inner], self.padding)
        else:
            buffers, up = slots[:2], F.pad(up[:, self.inner], (0, 0, *self.padding))
        stacks = F.pad(down, (0, 0, 0, unused)).flatten(0, 1), F.pad(up, (0, unused)).flatten(0, 1)
        index = slots.gate_up_up.shape[1] - 1 if part == "up" else 0
        return [(buffer, index * len(x), x) for buffer, x in zip(buffers, stacks, strict=True)]


def expert_sizes(op: UnloadedExperts) -> ExpertSizes:
    """Of all of a layer's experts, before they are sharded."""
    spec, is_interleaved = op.spec, not isinstance(op.ups[0].origin.rows, range)
    sizes = spec.num_experts, spec.hidden_size, spec.inner_size
    return ExpertSizes(*sizes, is_gated=spec.gated, is_interleaved=is_interleaved)
