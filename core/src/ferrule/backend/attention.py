"""Paged attention: the interface, and a default whose shapes depend on the bucket alone."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .batch import Batch
from .layout import SPARE_BLOCK, Ints, Layout, Plan, padded
from .setup import Setup
from .specs import AttentionSpec, CacheSpec
from .static.indices import take_rows

_MAX_TILE_LEN = 32  # queries that share one gather of their context
_MAX_GATHERED_TOKENS = 1 << 15  # bounds the default's temporaries


class Attention:
    """Owns the KV layout and the kernels. The core deals only in block numbers.

    Attributes:
        overlays_caches: It has `allocate_in_pages`. Otherwise, where layers' heads differ in shape,
            a block takes room in the caches of every shape.
        overlays_states: Recurrent states may lie in the caches' memory, so that the two share it as
            the load demands. Each storage of a cache must be block after block, and the recurrent
            ops' kernels must go by `states.stride(0)`.
        plans_every_graph: Otherwise a drafter's head and a replay, which have no attention, get an
            empty plan.
    """

    overlays_caches: bool = False
    overlays_states: bool = False
    plans_every_graph: bool = True

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def bytes_per_block(self, spec: CacheSpec) -> int:
        """What one block of one layer costs."""
        return self.setup.block_size * spec.token_width * self.setup.dtype.itemsize

    def allocate(self, spec: CacheSpec, num_blocks: int) -> Tensor:
        """One layer's cache, zero-filled. `num_blocks` counts the spare block."""
        token = (1 if spec.latent_dim else 2, spec.num_kv_heads, spec.head_dim)
        num_slots = num_blocks * self.setup.block_size
        return self.setup.buffers.zeros((num_slots, *token), self.setup.dtype)

    def allocate_in_pages(
        self, places: Sequence[tuple[CacheSpec, int]], page_bytes: int, num_blocks: int
    ) -> list[Tensor]:
        """Caches that are views of one zero-filled storage, [num_blocks, page_bytes].

        Each of `places` is a spec and the offset of its block in a page. Those of different shapes
        overlap, as no two of them use a block at once. The default, for plans, overlays nothing.
        """
        return [self.allocate(spec, num_blocks) for spec, _ in places]

    def plan(self, layout: Layout) -> Plan:
        """What `attend` needs to know about a step. It runs on the host, once for all layers.

        The default cuts each sequence's queries into tiles of one length, so that a long prompt
        chunk does not widen the decodes beside it.
        """
        bucket, query_lens = layout.bucket, layout.query_lens
        tile_len = min(bucket.max_query_len, _MAX_TILE_LEN)
        max_tiles = bucket.num_seqs + max(bucket.num_tokens - bucket.num_seqs, 0) // tile_len

        seqs = np.repeat(np.arange(len(query_lens)), query_lens)
        lanes = (np.arange(len(seqs)) - layout.query_starts[seqs]) % tile_len
        firsts = np.flatnonzero(lanes == 0)
        tiles = np.cumsum(lanes == 0) - 1
        last_tokens = layout.query_starts[seqs[firsts] + 1] - 1
        tile_tokens = np.minimum(firsts[:, None] + np.arange(tile_len), last_tokens[:, None])

        width = -(-layout.seq_lens.max(initial=0) // layout.block_size)
        num_groups, tables = len(layout.slots), layout.block_tables[:, seqs[firsts], :width]
        return {
            "slots": padded(layout.slots, num_groups, bucket.num_tokens, fill=SPARE_BLOCK),
            "token_lanes": padded(tiles * tile_len + lanes, bucket.num_tokens),
            "tile_tokens": padded(tile_tokens, max_tiles, tile_len),
            "tile_blocks": padded(tables, num_groups, max_tiles, bucket.max_seq_blocks),
        }

    def position_cells(self, plan: Plan, layout: Layout) -> Mapping[str, Ints]:
        """With the feature "overlapped_drafts": what in a plan rises one for one with positions.

        For each such array it gives [num_tokens] indices into its flattened cells. Some sequences
        begin earlier than was planned, in the same blocks. The core then lowers their tokens' cells
        on the device, and mends the plan's "slots", which must be laid out as the default's.
        """
        return {}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: Batch,
    ) -> Tensor:
        """Store keys and values in `cache`, and attend causally.

        `query` and the result are [num_tokens, num_heads * head_dim], and `key` and `value`
        [num_tokens, num_kv_heads * head_dim]. The three need not be contiguous. With a
        `latent_dim`, that is the size of a head of `value` and of the result.

        If any query is longer than one token, a sequence may read blocks that another fills in
        this same step: store first. Slots past the end of a context may hold anything, NaN too.
        """
        return self.attend_with_sinks(query, key, value, cache, spec, batch, None)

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
        """As `attend`, with `Attend.sinks`. It is for the feature "attention_sinks"."""
        plan, heads = batch.plan, (-1, spec.head_dim)
        query = query.unflatten(1, heads)
        stored = [x.unflatten(1, heads) for x in ([key] if spec.cache.latent_dim else [key, value])]
        cache.index_put_((plan["slots"][spec.group],), torch.stack(stored, dim=1))

        blocks = cache.unflatten(0, (-1, self.setup.block_size))
        tile_tokens, tile_blocks = plan["tile_tokens"], plan["tile_blocks"][spec.group]
        at_once = max(1, _MAX_GATHERED_TOKENS // (tile_blocks.shape[1] * self.setup.block_size))
        horizons = batch.horizons if spec.cache.sees_ahead else None

        def attend(tokens: Tensor, block_ids: Tensor) -> Tensor:
            return _attend_tiles(
                spec,
                take_rows(query, tokens),
                take_rows(batch.positions, tokens),
                None if horizons is None else take_rows(horizons, tokens),
                take_rows(blocks, block_ids).flatten(1, 2),
                sinks,
            )

        runs = zip(tile_tokens.split(at_once), tile_blocks.split(at_once), strict=True)
        tiles = self._for_each(attend, list(runs))
        return torch.cat(tiles).flatten(0, 1).index_select(0, plan["token_lanes"])

    def _for_each(
        self, attend: Callable[..., Tensor], runs: Sequence[Sequence[Tensor]]
    ) -> list[Tensor]:
        """All runs of tiles but the last have one shape."""
        return [attend(*run) for run in runs]


def _attend_tiles(
    spec: AttentionSpec,
    query: Tensor,  # [num_tiles, tile_len, num_heads, head_dim]
    positions: Tensor,  # [num_tiles, tile_len]
    horizons: Tensor | None,
    context: Tensor,  # [num_tiles, context_len, 1 or 2, num_kv_heads, head_dim]
    sinks: Tensor | None,
) -> Tensor:
    key_positions = torch.arange(context.shape[1], dtype=torch.int32, device=context.device)
    distance = positions[:, :, None] - key_positions
    is_visible = distance >= 0 if horizons is None else key_positions <= horizons[:, :, None]
    if window := spec.cache.window:
        reach = positions[:, :, None] % window + 1 if spec.cache.is_chunked else window
        is_visible &= distance < reach
    is_read = is_visible.any(dim=1)[:, :, None, None, None]
    key, *values = torch.where(is_read, context, 0).float().unbind(2)
    value = values[0] if values else key[..., : spec.cache.latent_dim]

    grouped = query.float().unflatten(2, (spec.cache.num_kv_heads, -1))
    scores = torch.einsum("tqhgd,tkhd->thgqk", grouped, key) * spec.scale
    if cap := spec.cache.soft_cap:
        scores = cap * torch.tanh(scores / cap)
    scores = torch.where(is_visible[:, None, None], scores, -math.inf)
    if sinks is None:
        weights = scores.softmax(dim=-1)
    else:
        sinks = sinks.view(spec.cache.num_kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat((scores, sinks), dim=-1).softmax(dim=-1)[..., :-1]
    return torch.einsum("thgqk,tkhd->tqhgd", weights, value).flatten(2).to(query.dtype)
