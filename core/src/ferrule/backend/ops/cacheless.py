"""The ops of pooling models, which a backend meets only with the feature "pooling".

A step of such a model has whole sequences, no padding and no cache. Its `Batch.plan` is the core's,
and holds only "query_starts": [num_seqs + 1], where each sequence starts and the last one ends.
A step that is compiled is padded to a bucket, with empty sequences, and its plan also holds
"sequence_ids": [num_tokens], which is -1 for padding.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..specs import Spec
from . import padded_pooling

_QUERIES_AT_ONCE = 512  # bounds the reference's scores

PoolMode = Literal["first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean"]


@dataclass(frozen=True, kw_only=True)
class RaggedAttentionSpec(Spec):
    """Attention within each sequence: bidirectional, unless it `is_causal`.

    Attributes:
        num_heads: Query head `h` reads KV head `h // (num_heads // num_kv_heads)`.
        window: A token sees those that are fewer than `window` places away.
        soft_cap: Scaled scores become `soft_cap * tanh(score / soft_cap)`.
        has_bias: `RaggedAttend.bias` is added to the scaled scores, before any cap.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    is_causal: bool = False
    window: int | None = None
    soft_cap: float | None = None
    has_bias: bool = False


class RaggedAttend(nn.Module):
    """Attention over the step's own keys and values.

    Attributes:
        bias: [num_heads, 2 * radius + 1] float32, for a key from `radius` places before its query
            to `radius` after it. No sequence is longer than `radius + 1`.
    """

    def __init__(self, spec: RaggedAttentionSpec, bias: Tensor | None = None) -> None:
        super().__init__()
        self.spec, self.bias = spec, bias

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        q, k, v = (x.float().unflatten(1, (-1, self.spec.head_dim)) for x in (query, key, value))
        if padded_pooling.is_padded(batch):
            return padded_pooling.attend(self._scores, q, k, v, batch).to(query.dtype)
        tiles = [
            self._attend(
                q[start:stop][first:][:_QUERIES_AT_ONCE], k[start:stop], v[start:stop], first
            )
            for start, stop in _sequences(batch)
            for first in range(0, stop - start, _QUERIES_AT_ONCE)
        ]
        return torch.cat(tiles).to(query.dtype)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, first_position: int) -> Tensor:
        positions = torch.arange(len(key), device=key.device)
        distance = positions - positions[first_position:][: len(query), None]
        weights = self._scores(query, key, distance).softmax(dim=-1)
        return torch.einsum("hgqk,khd->qhgd", weights, value).flatten(1)

    def _scores(self, query: Tensor, key: Tensor, distance: Tensor) -> Tensor:
        spec = self.spec
        grouped = query.unflatten(1, (spec.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, key) * spec.scale
        if self.bias is not None:
            radius = self.bias.shape[1] // 2  # only tokens of two sequences are further apart
            columns = distance.flatten().clamp(-radius, radius) + radius
            scores += self.bias.index_select(1, columns).view_as(scores)
        if cap := spec.soft_cap:
            scores = cap * torch.tanh(scores / cap)
        is_hidden = distance.abs() >= (spec.window or len(key))
        if spec.is_causal:
            is_hidden |= distance > 0
        return scores.masked_fill(is_hidden, -math.inf)


@dataclass(frozen=True, kw_only=True)
class PoolSpec(Spec):
    """How a sequence's rows become one.

    Attributes:
        mode: "mean_sqrt_len" divides the sum by the root of the count. "weighted_mean" weighs a
            row by its place in the sequence, counted from 1.
    """

    mode: PoolMode


class Pool(nn.Module):
    """A row for each sequence, from its tokens from `Batch.logit_indices` on: at least one."""

    def __init__(self, spec: PoolSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if padded_pooling.is_padded(batch):
            return padded_pooling.pool(self.spec.mode, x.float(), batch).to(x.dtype)
        spans = zip(_sequences(batch), batch.logit_indices.tolist(), strict=True)
        rows = [self._pool(x[first:stop].float(), first - start) for (start, stop), first in spans]
        return torch.stack(rows).to(x.dtype)

    def _pool(self, x: Tensor, first_position: int) -> Tensor:
        match self.spec.mode:
            case "first":
                return x[0]
            case "last":
                return x[-1]
            case "max":
                return x.amax(0)
            case "mean":
                return x.mean(0)
            case "mean_sqrt_len":
                return x.sum(0) / math.sqrt(len(x))
            case "weighted_mean":
                weights = torch.arange(len(x), device=x.device) + (first_position + 1.0)
                return weights @ x / weights.sum()


def _sequences(batch: Batch) -> list[tuple[int, int]]:
    return list(pairwise(batch.plan["query_starts"].tolist()))
