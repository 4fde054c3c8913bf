"""Paged attention whose work follows the step's contexts, so that buckets need not bound them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from ferrule.backend import (
    SPARE_BLOCK,
    Attention,
    AttentionSpec,
    Batch,
    CacheSpec,
    Layout,
    Plan,
    padded,
)

from .pallas import pallas_attention
from .softmax import Rule, Sums, Tile, by_token, sinks_by_row

_TILE_LEN = 32  # queries of one sequence that read their context together
_CHUNK_LEN = 128  # keys that are read at once

torch.library.define(
    "ferrule_jax::paged_attention",
    "(Tensor query, Tensor cache, Tensor? sinks, Tensor positions, Tensor horizons,"
    " Tensor block_table, Tensor tile_seqs, Tensor tile_tokens, Tensor num_tiles, *,"
    " bool in_pallas, int block_size, int head_dim, int value_dim, int num_parts,"
    " int num_kv_heads, float scale, float? cap, int? window, bool is_chunked) -> Tensor",
)


def _result(query: Tensor, *_: Any, head_dim: int, value_dim: int, **__: Any) -> Tensor:
    return query.new_empty(len(query), query.shape[1] // head_dim * value_dim)


torch.library.register_fake("ferrule_jax::paged_attention", _result)


def paged_attention(*arrays: Any, in_pallas: bool, **fields: Any) -> Array:
    return (pallas_attention if in_pallas else _plain_attention)(*arrays, rule=Rule(**fields))


class JaxAttention(Attention):
    def plan(self, layout: Layout) -> Plan:
        bucket, starts, num_groups = layout.bucket, layout.query_starts, len(layout.slots)
        tile_len = min(bucket.max_query_len, _TILE_LEN)
        max_tiles = bucket.num_seqs + (bucket.num_tokens - bucket.num_seqs) // tile_len
        seqs = np.arange(len(starts) - 1).repeat(layout.query_lens)
        firsts = np.flatnonzero((np.arange(len(seqs)) - starts[seqs]) % tile_len == 0)
        lasts = starts[seqs[firsts] + 1] - 1
        tokens = np.minimum(firsts[:, None] + np.arange(tile_len), lasts[:, None])
        tables = padded(layout.block_tables, num_groups, bucket.num_seqs, bucket.max_seq_blocks)
        return {
            "slots": padded(layout.slots, num_groups, bucket.num_tokens, fill=SPARE_BLOCK),
            "block_tables": tables,
            "tile_seqs": padded(seqs[firsts], max_tiles),
            "tile_tokens": padded(tokens, max_tiles, tile_len),
            "num_tiles": np.array(len(firsts), np.int32),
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
        plan, parts = batch.plan, [key] if spec.cache.latent_dim else [key, value]
        heads = torch.cat(parts, dim=1).unflatten(1, (-1, spec.head_dim))
        self._store(cache, plan["slots"][spec.group], heads)
        horizons = batch.horizons if spec.cache.sees_ahead else batch.positions
        return torch.ops.ferrule_jax.paged_attention(
            *(query, cache, sinks, batch.positions, horizons, plan["block_tables"][spec.group]),
            *(plan["tile_seqs"], plan["tile_tokens"], plan["num_tiles"]),
            in_pallas=isinstance(self, PallasAttention),
            block_size=self.setup.block_size,
            head_dim=spec.head_dim,
            value_dim=spec.cache.latent_dim or spec.head_dim,
            num_parts=len(parts),
            num_kv_heads=spec.cache.num_kv_heads,
            scale=spec.scale,
            cap=spec.cache.soft_cap,
            window=spec.cache.window,
            is_chunked=spec.cache.is_chunked,
        )

    def _store(self, cache: Tensor, slots: Tensor, heads: Tensor) -> None:
        cache.index_put_((slots,), heads.view(-1, *cache.shape[1:]))


class PallasAttention(JaxAttention):
    """A block holds each head's tokens together, as the matrices that the kernel multiplies."""

    def allocate(self, spec: CacheSpec, num_blocks: int) -> Tensor:
        num_rows = num_blocks * self.setup.block_size * spec.token_width // spec.head_dim
        return self.setup.buffers.zeros((num_rows, spec.head_dim), self.setup.dtype)

    def _store(self, cache: Tensor, slots: Tensor, heads: Tensor) -> None:
        size, count = self.setup.block_size, heads.shape[1]
        firsts = slots // size * size * count + slots % size
        rows = firsts[:, None] + size * torch.arange(count, dtype=torch.int32, device=slots.device)
        cache.index_put_((rows.flatten(),), heads.flatten(0, 1))


@partial(jax.jit, static_argnames="rule")
def _plain_attention(
    query: Array,  # [num_tokens, num_heads * head_dim]
    cache: Array,  # [num_slots, 1 or 2, num_kv_heads, head_dim]
    sinks: Array | None,
    positions: Array,
    horizons: Array,
    block_table: Array,
    tile_seqs: Array,
    tile_tokens: Array,  # [max_tiles, tile_len] A short tile repeats its last token.
    num_tiles: Array,
    rule: Rule,
) -> Array:
    tile_len, num_heads, size = (
        tile_tokens.shape[1],
        query.shape[1] // rule.head_dim,
        rule.block_size,
    )
    empty = Sums.of(sinks_by_row(sinks, num_heads, tile_len, rule), rule)

    def attend_tile(index: Array, result: Array) -> Array:
        tokens, blocks = tile_tokens[index], block_table[tile_seqs[index]]
        tile = Tile.of(query[tokens], positions[tokens], horizons[tokens], rule)
        oldest, newest = tile.oldest[0, 0], tile.newest[-1, 0]

        def add_chunk(chunk: Array, sums: Sums) -> Sums:
            first = oldest + chunk * _CHUNK_LEN
            reads = jnp.minimum(first + jnp.arange(_CHUNK_LEN), newest)  # later ones may be NaN
            context = cache[blocks[reads // size] * size + reads % size].transpose(1, 2, 0, 3)
            return sums.add(tile, context[0], context[-1], first, rule)

        sums = lax.fori_loop(0, (newest - oldest) // _CHUNK_LEN + 1, add_chunk, empty)
        rows = (sums.values / sums.total).astype(query.dtype)
        return result.at[tokens].set(by_token(rows, tile_len))

    zeros = jnp.zeros((len(query), num_heads * rule.value_dim), query.dtype)
    return lax.fori_loop(0, num_tiles, attend_tile, zeros)
