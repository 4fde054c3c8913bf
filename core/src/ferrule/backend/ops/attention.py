"""Rotary position embeddings, and paged attention."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..formats.weight import Weight
from ..specs import AttentionSpec, LatentAttentionSpec, Spec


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
    """Stores keys and values, and attends. Its reference is the backend's `Attention.attend`.

    Attributes:
        sinks: [num_heads] float32, with `spec.has_sinks`. They are neither scaled nor capped.
    """

    def __init__(self, spec: AttentionSpec, sinks: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.sinks = spec, sinks

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        arguments = query, key, value, cache, self.spec, batch
        if self.sinks is None:
            return batch.attention.attend(*arguments)
        return batch.attention.attend_with_sinks(*arguments, self.sinks)


class LatentAttend(nn.Module):
    """Attention whose heads make their keys and values of one latent, which alone is stored.

    Neither is ever made. `key_up` is absorbed into the queries, `Attention.attend` mixes latents,
    and `value_up` follows it.

    Attributes:
        key_up: Dense, [num_heads * latent_dim, key_dim]: each head's, transposed.
        value_up: Dense, [num_heads * value_dim, latent_dim]
    """

    def __init__(self, spec: LatentAttentionSpec, key_up: Weight, value_up: Weight) -> None:
        super().__init__()
        self.spec, self.key_up, self.value_up = spec, key_up, value_up

    def forward(
        self,
        query: Tensor,  # [num_tokens, num_heads * key_dim]
        rotary_query: Tensor,  # [num_tokens, num_heads * rotary_dim]
        latent: Tensor,  # [num_tokens, latent_dim]
        rotary_key: Tensor,  # [num_tokens, rotary_dim]
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        """[num_tokens, num_heads * value_dim]"""
        parts = self._by_head(query, self.key_up), rotary_query.unflatten(1, self._heads)
        query, key = torch.cat(parts, dim=2).flatten(1), torch.cat((latent, rotary_key), dim=1)
        mixed = batch.attention.attend(query, key, latent, cache, self.spec, batch)
        return self._by_head(mixed, self.value_up).flatten(1)

    @property
    def _heads(self) -> tuple[int, int]:
        return self.spec.num_heads, -1

    def _by_head(self, x: Tensor, weight: Weight) -> Tensor:
        heads, matrices = x.unflatten(1, self._heads), weight.data.unflatten(0, self._heads)
        return torch.bmm(heads.transpose(0, 1), matrices.mT).transpose(0, 1)
