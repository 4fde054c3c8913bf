"""Attention over one flat list of a step's blocks, so that no shape follows the longest context.

Both paths mix sequences in matmuls, where 0 times NaN would spoil them all. Masking what
is read would be a second pass over every context. Instead no NaN is ever stored: a token that has
one leaves a finite mark, and only the queries that can see the mark come out as NaN.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import (
    SPARE_BLOCK,
    Attention,
    AttentionSpec,
    Batch,
    Layout,
    Plan,
    Setup,
    padded,
)

from .bridge import Bridge
from .settings import Settings

_MARK = 2.0**40  # far above any real key, while its square still fits bfloat16
_HIDDEN = -3e38  # not -inf, which makes NaN of a row or a tile that is all hidden
_NEVER = 2**30  # where padding blocks start: after every query


class FlatAttention(Attention):
    """The cache is the default's: [num_slots, 1 or 2, num_kv_heads, head_dim]."""

    def __init__(self, setup: Setup, settings: Settings, bridge: Bridge) -> None:
        super().__init__(setup)
        self._settings, self._bridge = settings, bridge
        # A tensor, since the compiler leaves out any op that has NaN as a constant.
        self._nan = torch.tensor([math.nan], dtype=setup.dtype).to(setup.device)

    def plan(self, layout: Layout) -> Plan:
        bucket, num_groups = layout.bucket, len(layout.slots)
        counts = -(-layout.seq_lens // layout.block_size)
        seqs = np.arange(len(counts))
        owners = seqs.repeat(counts)
        ranks = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        block_ids = layout.block_tables[:, owners, ranks]
        return {
            "slots": padded(layout.slots, num_groups, bucket.num_tokens, fill=SPARE_BLOCK),
            "token_seqs": padded(seqs.repeat(layout.query_lens), bucket.num_tokens, fill=-1),
            "block_ids": padded(block_ids, num_groups, bucket.num_blocks, fill=SPARE_BLOCK),
            "block_seqs": padded(owners, bucket.num_blocks),
            "block_starts": padded(ranks * layout.block_size, bucket.num_blocks, fill=_NEVER),
        }

    def attend_with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: Batch,
        sinks: Tensor | None,
    ) -> Tensor:
        plan, parts = batch.plan, (query, key) if spec.cache.latent_dim else (query, key, value)
        heads = torch.cat(parts, dim=1).unflatten(1, (-1, spec.cache.head_dim))
        heads = torch.where(heads.isfinite().flatten(1).all(1)[:, None, None], heads, _MARK)
        query, entries = heads[:, : spec.num_heads], heads[:, spec.num_heads :]
        cache.index_copy_(
            0, plan["slots"][spec.group].long(), entries.unflatten(1, cache.shape[1:3])
        )

        size = self.setup.block_size
        context = cache.unflatten(0, (-1, size)).index_select(0, plan["block_ids"][spec.group])
        offsets = torch.arange(size, dtype=torch.int32, device=query.device)
        key_positions = plan["block_starts"][:, None] + offsets
        is_own = plan["token_seqs"][:, None] == plan["block_seqs"]  # [num_tokens, num_blocks]
        path = self._decode if batch.bucket.max_query_len == 1 else self._prompt
        output, sees_mark = path(spec, query, context, key_positions, is_own, batch, sinks)
        output = output[..., : spec.cache.latent_dim]
        return torch.where(sees_mark[:, None], self._nan, output.flatten(1))

    def _decode(
        self,
        spec: AttentionSpec,
        query: Tensor,  # [num_tokens, num_heads, head_dim]
        context: Tensor,  # [num_blocks, block_size, 1 or 2, num_kv_heads, head_dim]
        key_positions: Tensor,  # [num_blocks, block_size]
        is_own: Tensor,
        batch: Batch,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Each block meets its owner's one query, and a matmul sums the blocks by owner."""
        owners = batch.plan["block_seqs"]
        is_visible = _is_visible(spec, batch.positions.index_select(0, owners), key_positions)
        key, value = (context[:, :, part].transpose(1, 2) for part in (0, -1))
        grouped = query.index_select(0, owners).unflatten(1, (spec.cache.num_kv_heads, -1))
        scores = self._scores(spec, grouped, key, is_visible[:, None, None])

        best = scores.new_full((len(query), *scores.shape[1:3]), _HIDDEN)
        best = best.index_reduce_(0, owners, scores.amax(-1), "amax")
        if sinks is not None:
            best = best.maximum(sinks.view(best.shape[1:]))
        weights = (scores - best.index_select(0, owners)[..., None]).exp()
        outputs = is_own.to(value.dtype) @ (weights.to(value.dtype) @ value).flatten(1)
        totals = is_own.float() @ weights.sum(-1).flatten(1)  # 0 for padding, else at least 1
        if sinks is not None:
            totals = totals + (sinks - best.flatten(1)).exp()
        output = outputs.view(query.shape) / totals.clamp(min=1)[..., None]
        sees_mark = (is_own & (is_visible & _is_marked(context)).any(1)).any(1)
        return output.to(query.dtype), sees_mark

    def _prompt(
        self,
        spec: AttentionSpec,
        query: Tensor,
        context: Tensor,
        key_positions: Tensor,
        is_own: Tensor,
        batch: Batch,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """All queries meet all blocks as one sequence, and a mask keeps the real ones apart."""
        is_visible = _is_visible(spec, batch.positions[:, None], key_positions)
        is_visible = (is_visible & is_own[..., None]).flatten(1)  # [num_tokens, num_keys]
        key, value = (context.flatten(0, 1)[:, part].transpose(0, 1) for part in (0, -1))
        query = query.transpose(0, 1)
        if self._settings.prompt_use_fusedsdpa and not spec.cache.soft_cap:
            output = self._fused(query, key, value, is_visible, spec.scale, sinks)
        else:
            grouped = query.unflatten(0, (spec.cache.num_kv_heads, -1))
            scores = self._scores(spec, grouped, key[:, None], is_visible)
            weights = scores.softmax(-1)
            if sinks is not None:  # the share of the whole that the keys keep
                weights *= (scores.logsumexp(-1) - sinks.view(*grouped.shape[:2], 1)).sigmoid()[
                    ..., None
                ]
            output = (weights.to(value.dtype) @ value[:, None]).flatten(0, 1)
        return output.transpose(0, 1), (is_visible & _is_marked(context).flatten()).any(1)

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        is_visible: Tensor,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """The kernel has no sinks: they are one more key, which alone reads two more channels."""
        head_dim, bias = query.shape[2], torch.where(is_visible, query.new_zeros(()), _HIDDEN)
        if sinks is not None:
            rounded = (sinks / scale).to(query.dtype)
            parts = torch.stack((rounded, (sinks / scale - rounded).to(query.dtype)), dim=1)
            query = torch.cat((query, parts[:, None].expand(-1, query.shape[1], -1)), dim=2)
            sink_key = F.pad(key.new_ones(len(key), 1, 2), (head_dim, 0))
            key = torch.cat((F.pad(key, (0, 2)), sink_key), dim=1)
            value, bias = F.pad(value, (0, 2, 0, 1)), F.pad(bias, (0, 1))
        softmax = "fp32" if self._settings.fp32_softmax else "fast"
        softmax = "None" if query.dtype == torch.float32 else softmax
        inputs = query[None], key[None], value[None], bias[None, None]
        return self._bridge.sdpa(*inputs, scale, softmax)[0, ..., :head_dim]

    def _scores(
        self, spec: AttentionSpec, query: Tensor, key: Tensor, is_visible: Tensor
    ) -> Tensor:
        """In float32. Some models' scores are too large to pass through bfloat16 on the way."""
        if self._settings.fp32_softmax:
            query, key = query.float(), key.float()
        scores = (query @ key.transpose(-1, -2)).float() * spec.scale
        if cap := spec.cache.soft_cap:
            scores = cap * torch.tanh(scores / cap)
        return torch.where(is_visible, scores, _HIDDEN)


def _is_visible(spec: AttentionSpec, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    positions = query_positions[..., None]
    is_past = key_positions <= positions
    if spec.cache.window is None:
        return is_past
    if spec.cache.is_chunked:
        return is_past & (key_positions >= positions - positions % spec.cache.window)
    return is_past & (key_positions > positions - spec.cache.window)


def _is_marked(context: Tensor) -> Tensor:
    return context[:, :, 0, 0, 0] == _MARK
