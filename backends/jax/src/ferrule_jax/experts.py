"""Experts in a loop, which runs only the tiles in use and copies no weights."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from ferrule.backend import TiledExperts, Weight

from .weights import decode

torch.library.define(
    "ferrule_jax::grouped_matmul",
    "(Tensor tiles, Tensor matrices, Tensor experts, Tensor count, str format) -> Tensor",
)
torch.library.register_fake(
    "ferrule_jax::grouped_matmul",
    lambda tiles, matrices, *_: tiles.new_empty(*tiles.shape[:2], matrices.shape[1]),
)


class JaxExperts(TiledExperts):
    def matmul(self, tiles: Tensor, weight: Weight, experts: Tensor, count: Tensor) -> Tensor:
        matrices = weight.data.unflatten(0, (self.op.spec.num_experts, -1))
        return torch.ops.ferrule_jax.grouped_matmul(tiles, matrices, experts, count, weight.format)


@partial(jax.jit, static_argnames="format")
def grouped_matmul(
    tiles: Array, matrices: Array, experts: Array, count: Array, format: str
) -> Array:
    dtype = getattr(torch, tiles.dtype.name)

    def multiply(tile: Array, results: Array) -> Array:
        x, matrix = tiles[tile], decode(matrices[experts[tile]], format, dtype)
        y = jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=jnp.float32)
        return results.at[tile].set(y.astype(results.dtype))

    zeros = jnp.zeros((*tiles.shape[:2], matrices.shape[1]), tiles.dtype)
    return lax.fori_loop(0, count, multiply, zeros)
