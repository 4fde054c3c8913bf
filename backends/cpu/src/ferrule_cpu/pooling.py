"""The rules for the ops of pooling models."""

from functools import partial

import numpy as np

from ferrule.backend import AttentionChain, Batch, Fields, Fusion, Node, Pool, RaggedAttend

from . import _native
from .builder import Builder, Kernel
from .packer import floats, pack_norm

FIELDS = {
    Pool: Fields(mode=_native.PoolMode.__members__),
    RaggedAttend: Fields(
        *("num_heads", "num_kv_heads", "head_dim", "scale"),
        *("is_causal", "window", "soft_cap", "has_bias"),
    ),
}


def fuse_pooling(fusion: Fusion) -> None:
    for node in fusion.open(RaggedAttend):
        chain = fusion.attention(node)
        reads_rotary_rows = chain.rotary_rows is fusion.inputs.get("rotary_rows", False)
        kernel = Kernel(partial(_attend, node.op, chain, reads_rotary_rows))
        fusion.fuse("attention", kernel, chain.nodes, [chain.qkv])
    for node in fusion.open(Pool):
        fusion.fuse("pool", Kernel(partial(_pool, node.op)), [node], node.inputs[:1])


def ragged_layout(batch: Batch) -> _native.Layout:
    """Of a step with whole sequences and no cache."""
    positions, starts = batch.positions.numpy(), batch.plan["query_starts"].numpy()
    slots, tables = np.empty((0, len(positions)), np.int32), np.empty((0, 0, 0), np.int32)
    return _native.Layout(_native.Caches(()), positions, starts, np.diff(starts), slots, tables)


def _attend(
    op: RaggedAttend, chain: AttentionChain, reads_rotary_rows: bool, b: Builder, node: Node
) -> None:
    spec = op.spec
    query_norm, key_norm = map(pack_norm, chain.norms) if chain.norms else (None, None)
    b.program.attend_ragged(
        b.writable(chain.qkv),
        b.target(node.output),
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_dim=spec.head_dim,
        window=spec.window or 0,
        scale=spec.scale,
        soft_cap=spec.soft_cap or 0.0,
        is_causal=spec.is_causal,
        bias=None if op.bias is None else floats(op.bias),
        cos_sin=chain.rotary.cos_sin.numpy() if chain.rotary else None,
        reads_rotary_rows=reads_rotary_rows,
        query_norm=query_norm,
        key_norm=key_norm,
    )


def _pool(op: Pool, b: Builder, node: Node) -> None:
    b.program.pool(_native.PoolMode[op.spec.mode], b.source(node.inputs[0]), b.target(node.output))
