"""Paged attention as a Pallas kernel. Off a TPU it runs in Pallas' interpreter."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .softmax import Rule, Sums, Tile, by_token, sinks_by_row


@partial(jax.jit, static_argnames="rule")
def pallas_attention(
    query: Array,
    cache: Array,  # [num_blocks * (1 or 2) * num_kv_heads * block_size, head_dim]
    sinks: Array | None,
    positions: Array,
    horizons: Array,
    block_table: Array,
    tile_seqs: Array,
    tile_tokens: Array,
    num_tiles: Array,
    rule: Rule,
) -> Array:
    (max_tiles, tile_len), num_heads = tile_tokens.shape, query.shape[1] // rule.head_dim
    tiles = jax.vmap(partial(Tile.of, rule=rule))(
        *(x[tile_tokens] for x in (query, positions, horizons))
    )
    is_used = jnp.arange(max_tiles) < num_tiles
    stops = jnp.where(is_used, tiles.newest[:, -1, 0] + 1, 0)
    scalars = block_table.ravel(), tile_seqs * block_table.shape[1], tiles.oldest[:, 0, 0], stops
    page = rule.num_parts * rule.num_kv_heads, rule.block_size, rule.head_dim
    inputs = tiles, sinks_by_row(sinks, num_heads, tile_len, rule), cache.reshape(-1, *page)
    rows = jax.ShapeDtypeStruct((*tiles.queries.shape[:3], rule.value_dim), query.dtype)

    def one_tile(x: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda tile, *_: (tile, *[0] * (x.ndim - 1)))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=len(scalars),
        grid=(max_tiles,),
        in_specs=[jax.tree.map(one_tile, tiles), pl.BlockSpec(), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=one_tile(rows),
        scratch_shapes=[pltpu.VMEM((2, *page), cache.dtype), pltpu.SemaphoreType.DMA((2,))],
    )
    call = partial(pl.pallas_call, partial(_kernel, rule), rows, grid_spec=grid)
    outputs = lax.platform_dependent(*scalars, *inputs, tpu=call(), default=call(interpret=True))
    outputs = jax.vmap(partial(by_token, tile_len=tile_len))(outputs)
    targets = jnp.where(is_used[:, None], tile_tokens, len(query))
    result = jnp.zeros((len(query), outputs.shape[2]), query.dtype)
    return result.at[targets].set(outputs, mode="drop")


def _kernel(rule: Rule, *refs: Any) -> None:
    """One tile meets its context a block at a time, while the next block is on its way."""
    block_table, table_starts, starts, stops, own, sinks, cache, output, pages, arrivals = refs
    index, size, num_kv_heads = pl.program_id(0), rule.block_size, rule.num_kv_heads
    tile, start, stop = Tile(*(ref[...] for ref in own)), starts[index], stops[index]
    first, end = lax.div(start, size), lax.div(stop + size - 1, size)

    def fetch(block: Array) -> Any:
        source, side = cache.at[block_table[table_starts[index] + block]], block & 1
        return pltpu.make_async_copy(source, pages.at[side], arrivals.at[side])

    def add_block(block: Array, sums: Sums) -> Sums:
        pl.when(block + 1 < end)(lambda: fetch(block + 1).start())
        fetch(block).wait()
        keys, values = pages[block & 1, :num_kv_heads], pages[block & 1, -num_kv_heads:]
        places = block * size + lax.broadcasted_iota(jnp.int32, values.shape, 1)
        is_read = (start <= places) & (places < stop)  # a slot that no query sees may hold NaN
        values = jnp.where(is_read, values.astype(jnp.float32), 0).astype(values.dtype)
        return sums.add(tile, keys, values, block * size, rule)

    pl.when(first < end)(lambda: fetch(first).start())
    sums = lax.fori_loop(first, end, add_block, Sums.of(sinks[...], rule))
    output[...] = (sums.values / sums.total).astype(output.dtype)
