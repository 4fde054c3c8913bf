"""Paged attention on the Triton kernels."""

import torch
from torch import Tensor

from ferrule.backend import Attention, AttentionSpec, Batch, CacheSpec, Layout, Plan, Setup

from . import tiles
from .chip import Launcher
from .kernels.attention import Outputs, attend, merge
from .kernels.fp8 import FP8
from .kernels.rotary import RotaryArgs, rotate_and_store
from .plan import WIDE_LANES, Planner

_MAX_HEAD_DIM = 256


class PagedAttention(Attention):
    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup)
        for spec in setup.cache_groups:
            if spec.head_dim > _MAX_HEAD_DIM:
                raise ValueError(
                    f"the model's heads have {spec.head_dim} channels, and the GPU kernels take up "
                    f"to {_MAX_HEAD_DIM}; use another device"
                )
        self._launch = launch
        self._planner = Planner(spare_tasks=tiles.spare_attention_tasks(launch.chip, setup))
        self._tiles = [tiles.for_attention(launch.chip, setup, spec) for spec in setup.cache_groups]
        self._crowd_tiles = [tiles.for_crowd(launch.chip, setup, s) for s in setup.cache_groups]
        self._gluon_tiles = [tiles.for_gluon(launch.chip, setup, s) for s in setup.cache_groups]
        self._cache_dtype = FP8 if setup.options.fp8_cache else setup.dtype
        self._scale_bytes = 4 * setup.options.fp8_cache

    def bytes_per_block(self, spec: CacheSpec) -> int:
        head_bytes = spec.head_dim * self._cache_dtype.itemsize + self._scale_bytes
        return self.setup.block_size * 2 * spec.num_kv_heads * head_bytes

    def allocate(self, spec: CacheSpec, num_blocks: int) -> Tensor:
        """[num_blocks, num_kv_heads, 2, block_size, head_dim], as one program reads a KV head.

        In FP8, a gap after each page of keys or values holds its tokens' scales.
        """
        size = self.setup.block_size
        shape = (num_blocks, spec.num_kv_heads, 2, size * (spec.head_dim + self._scale_bytes))
        pages = self.setup.buffers.zeros(shape, self._cache_dtype)
        return pages[..., : size * spec.head_dim].unflatten(3, (size, spec.head_dim))

    def plan(self, layout: Layout) -> Plan:
        return self._planner.plan(layout)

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
        qkv, rotary = torch.cat((query, key, value), dim=1), RotaryArgs(None, batch.positions)
        return self.attend_fused(qkv[None], rotary, cache, spec, batch, sinks)

    def attend_fused(
        self,
        partials: Tensor,
        rotary: RotaryArgs,
        cache: Tensor,
        spec: AttentionSpec,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """From the partial sums of `qkv`, before its norms and rotation. Padding gets anything."""
        launch, plan, bucket = self._launch, batch.plan, batch.bucket
        slots = plan["slots"][spec.group]
        query = rotate_and_store(
            launch, partials, spec.num_heads, rotary, slots, cache, self.setup.dtype
        )

        heads = (self._planner.max_parts(bucket), spec.num_heads)
        outputs = Outputs(
            torch.empty_like(query),
            query.new_empty((*heads, spec.cache.head_dim), dtype=torch.float32),
            query.new_empty(heads, dtype=torch.float32),
        )
        narrow, wide = self._tiles[spec.group]
        if bucket.num_seqs > tiles.CROWD:
            narrow = self._crowd_tiles[spec.group] or narrow
        if spec.cache.sees_ahead:
            assert batch.horizons is not None
            plan = {**plan, "horizons": batch.horizons}
        common = query, cache, outputs, spec, plan, spec.group, sinks
        if len(plan["wide"]):
            kernel = attend
            if bucket.num_tokens > tiles.CROWD and (tile := self._gluon_tiles[spec.group]):
                from .kernels.wide_attention import attend_wide

                kernel, wide = attend_wide, tile
            kernel(launch, wide, plan["wide"], min(bucket.num_tokens, WIDE_LANES), *common)
        attend(launch, narrow, plan["narrow"], 1, *common)
        if self._planner.spare_tasks:
            merge(launch, outputs, plan["lanes"], bucket.num_seqs)
        return outputs.final
