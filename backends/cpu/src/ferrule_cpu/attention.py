"""The paged cache that the native kernels read, and attention for code that runs in Python."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ferrule.backend import (
    Attention,
    AttentionSpec,
    Batch,
    CacheSpec,
    LatentAttend,
    Layout,
    Norm,
    Plan,
    Rotary,
    Setup,
    Value,
    padded,
)

from . import _native
from .builder import Builder
from .memory import lazy_zeros
from .packer import floats, pack_norm


def add_attention(
    program: _native.Program,
    spec: AttentionSpec,
    cache_index: int,
    qkv: int,
    target: int,
    norms: Sequence[Norm] = (),
    rotary: Rotary | None = None,
    reads_rotary_rows: bool = False,
    sinks: Tensor | None = None,
) -> None:
    """It overwrites `qkv`."""
    query_norm, key_norm, value_norm, *_ = *map(pack_norm, norms), None, None, None
    program.attend(
        qkv,
        target,
        num_heads=spec.num_heads,
        num_kv_heads=spec.cache.num_kv_heads,
        head_dim=spec.cache.head_dim,
        window=spec.cache.window or 0,
        scale=spec.scale,
        soft_cap=spec.cache.soft_cap or 0.0,
        index=cache_index,
        group=spec.group,
        cos_sin=rotary.cos_sin.numpy() if rotary else None,
        reads_rotary_rows=reads_rotary_rows,
        query_norm=query_norm,
        key_norm=key_norm,
        value_norm=value_norm,
        latent_dim=spec.cache.latent_dim or 0,
        is_chunked=spec.cache.is_chunked,
        sees_ahead=spec.cache.sees_ahead,
        sinks=None if sinks is None else floats(sinks),
    )


def add_latent_attention(
    b: Builder, op: LatentAttend, cache_index: int, inputs: Sequence[Value], output: Value
) -> None:
    spec, program = op.spec, b.program
    query, rotary_query, latent, rotary_key = map(b.source, inputs)
    key_up, value_up = (b.packer.take(op, x, count=spec.num_heads) for x in ("key_up", "value_up"))
    key_start = spec.num_heads * spec.head_dim
    heads, mixed = b.scratch(key_start + spec.head_dim), b.scratch(spec.num_heads * spec.latent_dim)
    program.multiply_heads(key_up, query, heads, tails=rotary_query)
    program.copy(latent, 0, spec.latent_dim, heads, key_start)
    program.copy(rotary_key, 0, spec.rotary_dim, heads, key_start + spec.latent_dim)
    add_attention(program, spec, cache_index, heads, mixed)
    program.multiply_heads(value_up, mixed, b.target(output))


def native_plan(layout: Layout) -> Plan:
    bucket, num_groups, starts = layout.bucket, len(layout.slots), layout.query_starts
    return {
        "query_starts": padded(starts, bucket.num_seqs + 1, fill=starts[-1]),
        "seq_lens": padded(layout.seq_lens, bucket.num_seqs),
        "slots": padded(layout.slots, num_groups, bucket.num_tokens),
        "block_tables": padded(
            layout.block_tables, num_groups, bucket.num_seqs, bucket.max_seq_blocks
        ),
    }


class CpuAttention(Attention):
    overlays_caches = True

    def __init__(self, setup: Setup, machine: _native.Machine) -> None:
        super().__init__(setup)
        self._machine = machine
        self._tensors: Sequence[Tensor] = ()
        self._caches = _native.Caches(())
        self._states = _native.States(())

    def allocate(self, spec: CacheSpec, num_blocks: int) -> Tensor:
        return self.allocate_in_pages([(spec, 0)], self.bytes_per_block(spec), num_blocks)[0]

    def allocate_in_pages(
        self, places: Sequence[tuple[CacheSpec, int]], page_bytes: int, num_blocks: int
    ) -> list[Tensor]:
        pages = lazy_zeros((num_blocks, page_bytes), torch.uint8, huge_pages=True)
        size, num_tokens = self.setup.block_size, _native.PAGE_TOKENS
        return [
            pages.narrow(1, start, self.bytes_per_block(spec))
            .view(self.setup.dtype)
            .unflatten(1, (size // num_tokens, spec.num_kv_heads, -1, num_tokens * spec.head_dim))
            for spec, start in places
        ]

    def plan(self, layout: Layout) -> Plan:
        return native_plan(layout)

    def native_layout(self, batch: Batch) -> _native.Layout:
        if batch.caches is not self._tensors:
            self._unwrap(batch)
        plan = {name: tensor.numpy() for name, tensor in batch.plan.items()}
        if batch.horizons is not None:
            plan["horizons"] = batch.horizons.numpy()
        layout = _native.Layout(self._caches, batch.positions.numpy(), **plan)
        if batch.state_table is not None:
            layout.add_states(self._states, batch.state_table.numpy())
        return layout

    def _unwrap(self, batch: Batch) -> None:
        """Recurrent states come after the paged caches, and have fewer axes."""
        tensors = batch.caches
        count = len(tensors) if batch.state_table is None else sum(x.ndim == 5 for x in tensors)
        self._caches = _native.Caches(tensors[:count])
        self._states = _native.States([states.flatten(1) for states in tensors[count:]])
        self._tensors = tensors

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
        index = next(i for i, each in enumerate(batch.caches) if each is cache)
        program = _native.Program(self._machine, 1, 1)
        add_attention(program, spec, index, qkv=0, target=1, sinks=sinks)
        parts = (query, key) if spec.cache.latent_dim else (query, key, value)
        width = spec.num_heads * (spec.cache.latent_dim or spec.head_dim)
        output = torch.empty((len(query), width), dtype=torch.float32)
        buffers = [floats(torch.cat(parts, dim=1)), output.numpy()]
        program.run(buffers, len(query), layout=self.native_layout(batch))
        return output.to(query.dtype)
