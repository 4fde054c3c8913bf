"""LoRA. Only a backend with the feature "lora" meets it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..specs import Spec


@dataclass(frozen=True, kw_only=True)
class AdaptSpec(Spec):
    """The sizes of one matrix's LoRA slots.

    Attributes:
        widths: The outputs of its parts, side by side, such as q, k and v. Each has its own `down`.
        rank: A multiple of 8.
        first_id: For an embedding: `x` is token ids, and each less this stands for a one-hot row.
    """

    in_features: int
    out_features: int
    widths: tuple[int, ...]
    num_slots: int
    rank: int
    first_id: int | None = None


class Adapt(nn.Module):
    """Adds to `y`, a `Linear` or `Embedding` of `x`, the low-rank change of each row's adapter.

    The core overwrites a slot of `down` and `up` in place, between programs, so a kernel must read
    them where they lie. They are finite, with the scale folded into `up` and zeros for what an
    adapter leaves alone.

    Attributes:
        down: [num_slots, len(widths), rank, in_features], in the model's dtype.
        up: [num_slots, out_features, rank]
    """

    def __init__(self, spec: AdaptSpec, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.spec, self.down, self.up = spec, down, up

    def forward(self, y: Tensor, x: Tensor, slots: Tensor) -> Tensor:
        """`slots` has each row's slot, or -1. All slots are computed, which keeps shapes static."""
        spec, low = self.spec, self._shrink(x).unflatten(1, self.down.shape[:3])
        is_own = slots[:, None] == torch.arange(spec.num_slots, dtype=slots.dtype, device=y.device)
        low = torch.where(is_own[:, :, None, None], low, 0)
        parts = zip(low.unbind(2), self.up.split(list(spec.widths), dim=1), strict=True)
        changes = [each.flatten(1) @ up.transpose(1, 2).flatten(0, 1) for each, up in parts]
        return y + torch.cat(changes, dim=1)

    def _shrink(self, x: Tensor) -> Tensor:
        down, first_id = self.down.flatten(0, 2), self.spec.first_id
        if first_id is None:
            return x.to(down.dtype) @ down.T
        held = (x - first_id).clamp(0, self.spec.in_features - 1)
        return torch.where((held + first_id == x)[:, None], down.index_select(1, held).T, 0)
