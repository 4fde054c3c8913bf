"""Paged attention on the Triton kernels."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ferrule.backend import (
    Attention,
    AttentionSpec,
    Batch,
    CacheSpec,
    LatentAttend,
    Layout,
    Plan,
    Setup,
)

from . import tiles
from .chip import Launcher
from .kernels.attention import AttentionTile, Outputs, attend, merge
from .kernels.fp8 import FP8
from .kernels.latent import expand_latents, store_latent
from .kernels.rotary import RotaryArgs, rotate_and_store
from .plan import CROWD, POD_LANES, WIDE_LANES, Planner

_MAX_HEAD_DIM = 512


class PagedAttention(Attention):
    overlays_caches = overlays_states = True
    plans_every_graph = False

    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup)
        for spec in setup.cache_groups:
            if (size := spec.latent_dim or spec.head_dim) > _MAX_HEAD_DIM:
                raise ValueError(
                    f"the model's heads have {size} channels, and the GPU kernels take up "
                    f"to {_MAX_HEAD_DIM}; use another device"
                )
            if spec.latent_dim and setup.options.fp8_cache:
                raise ValueError("a latent cache cannot be in FP8; use kv_cache_dtype='auto'")
        self._launch = launch
        self._planner = Planner(
            spare_tasks=tiles.spare_attention_tasks(launch.chip, setup),
            expanded_blocks=tiles.expanded_blocks(launch.chip, setup),
            has_one_group=len(setup.cache_groups) == 1,
        )
        self._tiles = [tiles.for_attention(launch.chip, setup, spec) for spec in setup.cache_groups]
        self._crowd_tiles = [tiles.for_crowd(launch.chip, setup, s) for s in setup.cache_groups]
        self._gluon_tiles = [tiles.for_gluon(launch.chip, setup, s) for s in setup.cache_groups]
        self._cache_dtype = FP8 if setup.options.fp8_cache else setup.dtype
        self._scale_bytes = 4 * setup.options.fp8_cache

    def bytes_per_block(self, spec: CacheSpec) -> int:
        head_bytes = spec.head_dim * self._cache_dtype.itemsize + self._scale_bytes
        return self.setup.block_size * spec.token_width // spec.head_dim * head_bytes

    def allocate(self, spec: CacheSpec, num_blocks: int) -> Tensor:
        """[num_blocks, num_kv_heads, 2, block_size, head_dim], as one program reads a KV head.

        In FP8, a gap after each page of keys or values holds its tokens' scales. A latent cache
        has 1 in place of the 2.
        """
        return self.allocate_in_pages([(spec, 0)], self.bytes_per_block(spec), num_blocks)[0]

    def allocate_in_pages(
        self, places: Sequence[tuple[CacheSpec, int]], page_bytes: int, num_blocks: int
    ) -> list[Tensor]:
        size, itemsize = self.setup.block_size, self._cache_dtype.itemsize
        pages = self.setup.buffers.zeros((num_blocks, page_bytes // itemsize), self._cache_dtype)

        def view(spec: CacheSpec, start: int) -> Tensor:
            count, half = 1 if spec.latent_dim else 2, size * (spec.head_dim + self._scale_bytes)
            shape = (num_blocks, spec.num_kv_heads, count, size, spec.head_dim)
            strides = (pages.shape[1], count * half, half, spec.head_dim, 1)
            return pages.as_strided(shape, strides, start // itemsize)

        return [view(spec, start) for spec, start in places]

    def plan(self, layout: Layout) -> Plan:
        return self._planner.plan(layout)

    def position_cells(self, plan: Plan, layout: Layout) -> Plan:
        """Kernels cut a task short at its lanes' positions, and a part may end up empty."""
        lanes = plan["lanes"]
        return {"lanes": lanes[: len(layout.positions), 0].argsort() * lanes.shape[1] + 1}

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
        if size := spec.cache.latent_dim:
            slots, key = batch.plan["slots"][spec.group], key.contiguous()
            store_latent(self._launch, key[:, :size], key[:, size:], slots, cache)
            return self.attend_stored(query.contiguous(), cache, spec, batch, sinks)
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
        query = self.store(partials, rotary, cache, spec, batch)
        return self.attend_stored(query, cache, spec, batch, sinks)

    def store(
        self, partials: Tensor, rotary: RotaryArgs, cache: Tensor, spec: AttentionSpec, batch: Batch
    ) -> Tensor:
        """Returns the queries."""
        slots = batch.plan["slots"][spec.group]
        return rotate_and_store(
            self._launch, partials, spec.num_heads, rotary, slots, cache, self.setup.dtype
        )

    def attend_stored(
        self,
        query: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: Batch,
        sinks: Tensor | None = None,
        *,
        leaves_long: bool = False,
    ) -> Tensor:
        """`query` is contiguous, and this step's keys and values are in the cache.

        If it `leaves_long` tasks to `attend_expanded`, their tokens get anything.
        """
        launch, plan, bucket = self._launch, batch.plan, batch.bucket
        value_dim = spec.cache.latent_dim or spec.head_dim
        heads = (self._planner.max_parts(bucket), spec.num_heads)
        outputs = Outputs(
            query.new_empty((len(query), spec.num_heads * value_dim)),
            query.new_empty((*heads, value_dim), dtype=torch.float32),
            query.new_empty(heads, dtype=torch.float32),
        )
        narrow, wide = self._tiles[spec.group]
        if bucket.num_seqs > CROWD:
            narrow = self._crowd_tiles[spec.group] or narrow
        if spec.cache.latent_dim:  # all of a decode's heads read the one latent
            narrow = narrow if spec.num_heads <= narrow.rows else wide
        if spec.cache.sees_ahead:
            assert batch.horizons is not None
            plan = {**plan, "horizons": batch.horizons}
        common = query, cache, outputs, spec, plan, spec.group, sinks
        if len(plan["wide"]):
            suits_gluon = bucket.num_tokens > CROWD and cache.stride(0) == cache.shape[1:].numel()
            kernel = self._for_wide(wide, self._gluon_tiles[spec.group] if suits_gluon else None)
            kernel(plan["wide"], min(bucket.num_tokens, WIDE_LANES), *common)
        if len(plan["long"]) and not leaves_long:
            own = {**plan, "tables": plan["long_table"]}
            attend(launch, wide, plan["long"], WIDE_LANES, *common[:4], own, spec.group, sinks)
        if len(plan["pods"]):
            attend(launch, narrow, plan["pods"], POD_LANES, *common)
        attend(launch, narrow, plan["narrow"], 1, *common)
        if self._planner.spare_tasks:
            merge(launch, outputs, plan["lanes"], bucket.num_seqs)
        return outputs.final

    def attend_expanded(
        self, op: LatentAttend, query: Tensor, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """The long tasks, against each head's own keys and values, which is half the arithmetic.

        `query` and `out` are [num_tokens, num_heads, key_dim + rotary_dim].
        """
        launch, plan, (_, num_heads, size) = self._launch, batch.plan, query.shape
        heads = CacheSpec(num_kv_heads=num_heads, head_dim=size)
        expanded = expand_latents(launch, op, cache, plan["long_table"][:, op.spec.group])
        in_order = torch.arange(len(expanded), dtype=torch.int32, device=query.device)
        own = {"lanes": plan["lanes"], "tables": in_order, "slots": plan["slots"][:1]}
        spec = AttentionSpec(num_heads=num_heads, scale=op.spec.scale, cache=heads)
        no_parts = query.new_empty(1, dtype=torch.float32)
        _, wide = tiles.for_attention(launch.chip, self.setup, heads)
        kernel = self._for_wide(wide, tiles.for_gluon(launch.chip, self.setup, heads))
        outputs = Outputs(out, no_parts, no_parts)
        kernel(plan["long"], WIDE_LANES, query, expanded, outputs, spec, own, 0)

    def _for_wide(self, tile: AttentionTile, gluon_tile: AttentionTile | None) -> partial[None]:
        if not gluon_tile:
            return partial(attend, self._launch, tile)
        from .kernels.wide_attention import attend_wide

        return partial(attend_wide, self._launch, gluon_tile)
