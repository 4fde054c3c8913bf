"""Rotary position embeddings, and paged attention."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..specs import AttentionSpec, Spec


@dataclass(frozen=True, kw_only=True)
class RotarySpec(Spec):
    """The first `dim` channels of each head rotate, channel `i` paired with `i + dim / 2`."""

    head_dim: int
    dim: int


class Rotary(nn.Module):
    """Rotates queries or keys by their positions.

    Attributes:
        cos_sin: [num_positions, dim] float32: the cosines, then the sines.
    """

    def __init__(self, spec: RotarySpec, cos_sin: Tensor) -> None:
        super().__init__()
        self.spec, self.cos_sin = spec, cos_sin

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        """`rows` is each token's row of `cos_sin`: `Batch.positions` or `Batch.rotary_rows`."""
        spec, half = self.spec, self.spec.dim // 2
        cos, sin = self.cos_sin.index_select(0, rows)[:, None].chunk(2, dim=-1)
        heads = x.unflatten(1, (-1, spec.head_dim)).float()
        a, b, rest = heads.split([half, half, spec.head_dim - spec.dim], dim=-1)
        rotated = torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)
        return rotated.flatten(1).to(x.dtype)


class Attend(nn.Module):
    """Stores keys and values, and attends. Its reference is the backend's `Attention.attend`."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        return batch.attention.attend(query, key, value, cache, self.spec, batch)
