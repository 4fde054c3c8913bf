"""The paged cache that the native kernels read, and attention for layers that run in Python."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ferrule.backend import (
    Attention,
    Batch,
    CacheSpec,
    Layout,
    Plan,
    SelfAttention,
    Setup,
    padded,
)

from . import _native
from .memory import lazy_zeros
from .packer import pack_norm


def add_attention(
    program: _native.Program,
    layer: SelfAttention,
    source: int,
    target: int,
    *,
    prepares_heads: bool,
) -> None:
    """With `prepares_heads` it does the layer's `head_norm` and `long_rotary` too."""
    spec = layer.spec
    is_long = prepares_heads and layer.long_cos_sin is not None
    has_norms = prepares_heads and spec.head_norm is not None
    cos_sin = layer.long_cos_sin if is_long else layer.cos_sin
    program.attend(
        source,
        target,
        num_heads=spec.num_heads,
        num_kv_heads=spec.cache.num_kv_heads,
        head_dim=spec.cache.head_dim,
        window=spec.cache.window or 0,
        scale=spec.scale,
        soft_cap=spec.cache.soft_cap or 0.0,
        index=layer.index,
        group=layer.group,
        cos_sin=None if cos_sin is None else cos_sin.numpy(),
        reads_rotary_rows=is_long,
        query_norm=pack_norm(layer.query_norm) if has_norms else None,
        key_norm=pack_norm(layer.key_norm) if has_norms else None,
    )


class CpuAttention(Attention):
    def __init__(self, setup: Setup, machine: _native.Machine) -> None:
        super().__init__(setup)
        self._machine = machine
        self._programs: WeakKeyDictionary[SelfAttention, _native.Program] = WeakKeyDictionary()
        self._tensors: Sequence[Tensor] = ()
        self._caches = _native.Caches(())

    def allocate(self, spec: CacheSpec, num_blocks: int) -> Tensor:
        page = _native.PAGE_TOKENS
        block = (self.setup.block_size // page, spec.num_kv_heads, 2, page * spec.head_dim)
        return lazy_zeros((num_blocks, *block), self.setup.dtype, huge_pages=True)

    def plan(self, layout: Layout) -> Plan:
        bucket, num_groups, starts = layout.bucket, len(layout.slots), layout.query_starts
        return {
            "query_starts": padded(starts, bucket.num_seqs + 1, fill=starts[-1]),
            "seq_lens": padded(layout.seq_lens, bucket.num_seqs),
            "slots": padded(layout.slots, num_groups, bucket.num_tokens),
            "block_tables": padded(
                layout.block_tables, num_groups, bucket.num_seqs, bucket.max_seq_blocks
            ),
        }

    def native_layout(self, batch: Batch) -> _native.Layout:
        if batch.caches is not self._tensors:
            self._caches, self._tensors = _native.Caches(batch.caches), batch.caches
        plan = {name: tensor.numpy() for name, tensor in batch.plan.items()}
        return _native.Layout(self._caches, batch.positions.numpy(), **plan)

    def attend(self, qkv: Tensor, layer: SelfAttention, batch: Batch) -> Tensor:
        if layer not in self._programs:
            program = self._programs[layer] = _native.Program(self._machine)
            add_attention(program, layer, _native.INPUT, _native.OUTPUT, prepares_heads=False)
        width = layer.spec.num_heads * layer.spec.cache.head_dim
        output = torch.empty((len(qkv), width), dtype=torch.float32)
        self._programs[layer].run(
            output.numpy(), qkv.float().contiguous().numpy(), layout=self.native_layout(batch)
        )
        return output.to(qkv.dtype)
