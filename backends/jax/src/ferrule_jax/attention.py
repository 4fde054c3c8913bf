"""Paged attention whose work follows the step's contexts, so that buckets need not bound them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from ferrule.backend import SPARE_BLOCK, Attention, AttentionSpec, Batch, Layout, Plan, padded

_TILE_LEN = 32  # queries of one sequence that read their context together
_CHUNK_LEN = 128  # keys read at once: no fewer than a tile, so each query sees one of the first

torch.library.define(
    "ferrule_jax::paged_attention",
    "(Tensor query, Tensor cache, Tensor positions, Tensor block_table, Tensor tiles,"
    " Tensor num_tiles, *, int block_size, float scale, float? cap, int window) -> Tensor",
)
torch.library.register_fake(
    "ferrule_jax::paged_attention", lambda query, *_, **__: query.new_empty(query.shape)
)


class JaxAttention(Attention):
    def plan(self, layout: Layout) -> Plan:
        bucket, starts, num_groups = layout.bucket, layout.query_starts.tolist(), len(layout.slots)
        tiles = [
            (seq, first, starts[seq + 1] - 1)
            for seq in range(len(starts) - 1)
            for first in range(starts[seq], starts[seq + 1], _TILE_LEN)
        ]
        tables = padded(layout.block_tables, num_groups, bucket.num_seqs, bucket.max_seq_blocks)
        return {
            "slots": padded(layout.slots, num_groups, bucket.num_tokens, fill=SPARE_BLOCK),
            "block_tables": tables,
            "tiles": padded(np.array(tiles), bucket.num_seqs + bucket.num_tokens // _TILE_LEN, 3),
            "num_tiles": np.array(len(tiles), np.int32),
        }

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: Batch,
    ) -> Tensor:
        plan, table = batch.plan, batch.plan["block_tables"][spec.group]
        stored = torch.cat((key, value), dim=1).view(-1, *cache.shape[1:])
        cache.index_put_((plan["slots"][spec.group],), stored)
        return torch.ops.ferrule_jax.paged_attention(
            *(query, cache, batch.positions, table, plan["tiles"], plan["num_tiles"]),
            block_size=self.setup.block_size,
            scale=spec.scale,
            cap=spec.cache.soft_cap,
            window=spec.cache.window or table.shape[1] * self.setup.block_size,
        )


@partial(jax.jit, static_argnames=("block_size", "scale", "cap", "window"))
def paged_attention(
    query: Array,  # [num_tokens, num_heads * head_dim]
    cache: Array,  # [num_slots, 2, num_kv_heads, head_dim]
    positions: Array,
    block_table: Array,
    tiles: Array,  # [max_tiles, 3]: its sequence, its first token, and that sequence's last
    num_tiles: Array,
    *,
    block_size: int,
    scale: float,
    cap: float | None,
    window: int,
) -> Array:
    """For each real tile, an online softmax over the chunks of context that it sees."""
    tile_len, (num_kv_heads, head_dim) = min(len(query), _TILE_LEN), cache.shape[2:]
    einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def attend_tile(tile: Array, result: Array) -> Array:
        seq, first, last = tiles[tile]
        tokens = jnp.minimum(first + jnp.arange(tile_len), last)
        queries, own = (
            query[tokens].reshape(tile_len, num_kv_heads, -1, head_dim),
            positions[tokens],
        )
        oldest, newest = jnp.maximum(own[0] - window + 1, 0), own[-1]

        def add_chunk(chunk: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            old_peak, total, values = sums
            places = oldest + chunk * _CHUNK_LEN + jnp.arange(_CHUNK_LEN)
            reads = jnp.minimum(places, newest)  # a slot that no query sees may hold NaN
            context = cache[block_table[seq, reads // block_size] * block_size + reads % block_size]
            scores = einsum("qhgd,khd->qhgk", queries, context[:, 0]) * scale
            if cap:
                scores = cap * jnp.tanh(scores / cap)
            distance = (own[:, None] - places)[:, None, None]
            scores = jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            total = total * decay + weights.sum(-1, keepdims=True)
            return peak, total, values * decay + einsum("qhgk,khd->qhgd", weights, context[:, 1])

        values = jnp.zeros(queries.shape, jnp.float32)
        sums: tuple[Array, ...] = (values[..., :1] - jnp.inf, values[..., :1], values)
        _, total, values = lax.fori_loop(0, (newest - oldest) // _CHUNK_LEN + 1, add_chunk, sums)
        return result.at[tokens].set((values / total).reshape(tile_len, -1).astype(query.dtype))

    return lax.fori_loop(0, num_tiles, attend_tile, jnp.zeros_like(query))
