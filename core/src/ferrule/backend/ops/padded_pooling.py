"""The references of the pooling ops for a padded step, in shapes that depend on its bucket alone.

They treat all sequences at once, under masks. A matmul would carry one sequence's NaN into the
others, as zero times NaN, so values go in finite and their faults are put back afterwards.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..batch import Batch

Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


def is_padded(batch: Batch) -> bool:
    return "sequence_ids" in batch.plan


def attend(score: Scorer, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
    """`score(query, key, distance)` gives [kv_heads, group, queries, keys]."""
    places = torch.arange(len(key), dtype=torch.int32, device=key.device)
    ids, is_finite = batch.plan["sequence_ids"], value.abs() < math.inf
    scores = score(query, key + 0 * value, places - places[:, None])
    weights = torch.where(ids == ids[:, None], scores, -math.inf).softmax(dim=-1)
    return torch.einsum("hgqk,khd->qhgd", weights, torch.where(is_finite, value, 0)).flatten(1)


def pool(mode: str, x: Tensor, batch: Batch) -> Tensor:
    bounds, firsts = batch.plan["query_starts"], batch.logit_indices
    if mode in ("first", "last"):
        return x.index_select(0, firsts if mode == "first" else bounds[1:] - 1)
    places = torch.arange(len(x), dtype=torch.int32, device=x.device)
    is_own = (firsts[:, None] <= places) & (places < bounds[1:, None])
    if mode == "max":
        return torch.where(is_own[:, :, None], x, -math.inf).amax(dim=1)
    weights = is_own.float()
    if mode == "weighted_mean":
        weights = weights * (places - bounds[:-1, None] + 1)
    total, is_finite = weights.sum(dim=1, keepdim=True), x.abs() < math.inf
    sums = weights @ torch.where(is_finite, x, 0)
    sums = torch.where(weights @ (~is_finite).float() > 0, math.inf, sums)
    return sums / (total.sqrt() if mode == "mean_sqrt_len" else total)
