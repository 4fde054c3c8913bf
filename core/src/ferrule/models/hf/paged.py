"""A model of transformers as one op: it takes a `Batch`, and gives logits."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ferrule.backend import AttentionSpec, Batch, Collectives

from ..partition import Heads, scaled
from . import calls
from .code import PreTrained
from .matmuls import gather


class PagedLayer(nn.Module):
    """One call of the model's attention. Each rank attends with its own `heads`."""

    def __init__(
        self,
        spec: AttentionSpec,
        index: int,
        heads: Sequence[Heads] = (),
        rank: int = 0,
        collectives: Collectives | None = None,
    ) -> None:
        """`spec` is this rank's, and `index` that of its cache in `Batch.caches`."""
        super().__init__()
        heads = heads or [Heads(range(spec.num_heads), range(spec.cache.num_kv_heads))]
        self._spec, self._index, self._collectives = spec, index, collectives
        self._head_dim, self._own = spec.cache.head_dim, heads[rank]
        self._shares = [scaled(each.query, self._head_dim) for each in heads]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        own, cache = self._own, batch.caches[self._index]
        parts = (self._take(query, own.query), self._take(key, own.kv), self._take(value, own.kv))
        q, k, v = (part.flatten(1).to(value.dtype) for part in parts)
        output = batch.attention.attend(q, k, v, cache, self._spec, batch)
        output = gather(output, self._shares, self._collectives)
        return output.unflatten(1, (-1, self._head_dim))[None, ..., : value.shape[3]].contiguous()

    def _take(self, x: Tensor, heads: range) -> Tensor:
        """Values may be narrower than keys, or wider. Zeros fill the narrower out."""
        x = x[0, heads.start : heads.stop].transpose(0, 1)
        return x if x.shape[2] == self._head_dim else F.pad(x, (0, self._head_dim - x.shape[2]))


class PagedModel(nn.Module):
    def __init__(self, model: PreTrained, layers: Sequence[PagedLayer]) -> None:
        super().__init__()
        calls.use(model, calls.UNMASKED)
        self.model, self.layers = model, nn.ModuleList(layers)

    def forward(self, batch: Batch) -> Tensor:
        layers = iter(self.layers)

        def attend(
            _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
        ) -> Tensor:
            return next(layers)(query, key, value, batch)

        logits = calls.run(
            self.model, attend, batch.token_ids, batch.positions, batch.logit_indices
        )
        assert next(layers, None) is None, "each step calls the attention equally often"
        return logits
