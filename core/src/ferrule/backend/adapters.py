"""The layers that LoRA adapters change. Only a backend with the feature "lora" meets them."""

import torch
from torch import Tensor, nn

from .layers import ACTIVATIONS, Embedding
from .specs import AdaptedLinearSpec, MLPSpec


class AdaptedLinear(nn.Module):
    """`base`, plus for each token the low-rank product of its slot's adapter.

    The core overwrites a slot of `down` and `up` in place, between programs, so a replacement must
    read them where they lie. They are finite, with the scale folded into `up` and zeros for what
    an adapter leaves alone.
    """

    def __init__(self, spec: AdaptedLinearSpec, base: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.spec, self.base = spec, base
        self.down = down  # [num_slots, len(widths), rank, in_features], in the model's dtype
        self.up = up  # [num_slots, out_features, rank]

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        """`slots` is `Batch.adapter_slots`. All slots are computed, which keeps shapes static."""
        spec, low = self.spec, self.shrink(x).unflatten(1, self.down.shape[:3])
        is_own = slots[:, None] == torch.arange(spec.num_slots, dtype=slots.dtype, device=x.device)
        low = torch.where(is_own[:, :, None, None], low, 0)
        parts = zip(low.unbind(2), self.up.split(list(spec.widths), dim=1), strict=True)
        changes = [each.flatten(1) @ up.transpose(1, 2).flatten(0, 1) for each, up in parts]
        return self.base(x) + torch.cat(changes, dim=1)

    def shrink(self, x: Tensor) -> Tensor:
        return x @ self.down.flatten(0, 2).T


class AdaptedEmbedding(AdaptedLinear):
    """`base` is an `Embedding`, whose token ids stand for one-hot rows of `in_features`."""

    def __init__(self, spec: AdaptedLinearSpec, base: Embedding, down: Tensor, up: Tensor) -> None:
        super().__init__(spec, base, down, up)
        self.first_id = base.spec.first_id or 0

    def shrink(self, x: Tensor) -> Tensor:
        held = (x - self.first_id).clamp(0, self.spec.in_features - 1)
        low = self.down.flatten(0, 2).index_select(1, held).T
        return torch.where((held + self.first_id == x)[:, None], low, 0)


class AdaptedMLP(nn.Module):
    """It stands for an `MLP` whose `up` and `down` are `AdaptedLinear`."""

    def __init__(self, spec: MLPSpec, up: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.spec, self.up, self.down = spec, up, down

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.spec.activation]
        if self.spec.gated:
            gate, up = self.up(x, slots).chunk(2, dim=-1)
            return self.down(activation(gate) * up, slots)
        return self.down(activation(self.up(x, slots)), slots)
