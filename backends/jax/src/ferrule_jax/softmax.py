"""An online softmax over a tile of one sequence's queries, as both kinds of attention run it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_NO_SINK = -1e30  # not -inf, which makes NaN of a row that sees none of its first keys


class Rule(NamedTuple):
    """What a layer's spec says. A token's parts are its key and its value, or its latent alone."""

    block_size: int
    head_dim: int
    value_dim: int
    num_parts: int
    num_kv_heads: int
    scale: float
    cap: float | None
    window: int | None
    is_chunked: bool


class Tile(NamedTuple):
    """A row is one query head of one token.

    Attributes:
        queries: [num_kv_heads, num_rows, head_dim]
        oldest, newest: [num_rows, 1] The positions of the first and last keys that each row sees.
    """

    queries: Array
    oldest: Array
    newest: Array

    @classmethod
    def of(cls, query: Array, positions: Array, horizons: Array, rule: Rule) -> "Tile":
        heads = query.reshape(len(query), rule.num_kv_heads, -1, rule.head_dim).swapaxes(0, 1)
        own, newest = (x.repeat(heads.shape[2])[:, None] for x in (positions, horizons))
        oldest = jnp.zeros_like(own)
        if window := rule.window:
            oldest = own - own % window if rule.is_chunked else (own - window + 1).clip(0)
        return cls(heads.reshape(rule.num_kv_heads, -1, rule.head_dim), oldest, newest)


class Sums(NamedTuple):
    """Each is [num_kv_heads, num_rows, 1], but for the values' last axis."""

    peak: Array
    total: Array
    values: Array

    @classmethod
    def of(cls, sinks: Array, rule: Rule) -> "Sums":
        """Before any key: a sink is a score with no value."""
        values = jnp.zeros((*sinks.shape[:2], rule.value_dim), jnp.float32)
        return cls(sinks, jnp.ones_like(sinks), values)

    def add(self, tile: Tile, keys: Array, values: Array, first: Array, rule: Rule) -> "Sums":
        """`keys` and `values` are [num_kv_heads, num_keys, dim], from the position `first` on."""
        scores = _einsum("hqd,hkd->hqk", tile.queries, keys) * rule.scale
        if rule.cap:
            scores = rule.cap * jnp.tanh(scores / rule.cap)
        places = first + lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        scores = jnp.where((tile.oldest <= places) & (places <= tile.newest), scores, -jnp.inf)
        peak = jnp.maximum(self.peak, scores.max(2, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        mixed = _einsum("hqk,hkd->hqd", weights.astype(values.dtype), values[..., : rule.value_dim])
        total = self.total * decay + weights.sum(2, keepdims=True)
        return Sums(peak, total, self.values * decay + mixed)


def sinks_by_row(sinks: Array | None, num_heads: int, tile_len: int, rule: Rule) -> Array:
    sinks = jnp.full(num_heads, _NO_SINK, jnp.float32) if sinks is None else sinks
    return jnp.tile(sinks.reshape(rule.num_kv_heads, -1), tile_len)[..., None]


def by_token(rows: Array, tile_len: int) -> Array:
    """From [num_kv_heads, num_rows, value_dim] to [tile_len, num_heads * value_dim]."""
    return rows.reshape(len(rows), tile_len, -1).swapaxes(0, 1).reshape(tile_len, -1)


def _einsum(equation: str, x: Array, y: Array) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else "default"
    return jnp.einsum(equation, x, y, precision=precision, preferred_element_type=jnp.float32)
