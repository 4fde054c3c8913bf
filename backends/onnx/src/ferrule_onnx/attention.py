"""Paged attention whose work follows the step's contexts, so that buckets need not bound them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.onnx.ops import symbolic

from ferrule.backend import SPARE_BLOCK, Attention, AttentionSpec, Batch, Layout, Plan, padded

_MAX_RUN_TOKENS = 2048  # of context, so that what a run gathers stays in the processor's cache


class OnnxAttention(Attention):
    def plan(self, layout: Layout) -> Plan:
        bucket, size, lens = layout.bucket, layout.block_size, layout.seq_lens[:, None]
        runs, num_tokens = _runs(layout), bucket.num_tokens
        plan = {"runs": padded(np.array(runs), bucket.num_seqs, 6)}
        for group, spec in enumerate(self.setup.cache_groups):
            # A slot that no query sees may hold NaN, so one that is seen is read in its place.
            oldest = lens - layout.query_lens[:, None] - spec.window + 1 if spec.window else 0
            places = np.arange(lens.max()).clip(oldest, lens - 1)
            blocks = np.take_along_axis(layout.block_tables[group], places // size, axis=1)
            slots = blocks * size + places % size
            plan[f"reads{group}"] = padded(slots, bucket.num_seqs, bucket.max_seq_blocks * size)
            plan[f"writes{group}"] = padded(layout.slots[group], num_tokens, fill=SPARE_BLOCK)
        return plan | {"num_runs": np.array(len(runs), np.int32)}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        spec: AttentionSpec,
        batch: Batch,
    ) -> Tensor:
        plan, reads = batch.plan, batch.plan[f"reads{spec.group}"]
        stored = torch.cat((key, value), dim=1).view(-1, *cache.shape[1:])
        cache.index_put_((plan[f"writes{spec.group}"],), stored)
        if query.is_meta:  # the memory profile is to count a run's keys, values, mask and scores
            width = 2 * (key.shape[1] + len(query) * spec.num_heads)
            query.new_empty(max(reads.shape[1], _MAX_RUN_TOKENS), width)
            return torch.empty_like(query)  # `symbolic` would answer on the host
        name = "ferrule::OneToken" if len(query) == 1 else "ferrule::PagedAttention"
        # The heads that share keys count as tokens, so that each key is read once.
        kv_heads, size = spec.cache.num_kv_heads, query.shape[1] // key.shape[1]
        rows = query.view(len(query), kv_heads, size, -1).transpose(1, 2).reshape(-1, key.shape[1])
        positions = batch.positions[:, None].expand(-1, size).flatten()
        inputs = rows, cache, positions, reads, plan["runs"], plan["num_runs"]
        attributes: Any = {
            "heads": kv_heads,
            "group": size,
            "row_shape": [-1, key.shape[1]],
            "scale": float(spec.scale),
            "cap": float(spec.cache.soft_cap or 0),
            "window": spec.cache.window or reads.shape[1],
        }
        rows = symbolic(name, inputs, attributes, dtype=rows.dtype, shape=rows.shape, version=1)
        return rows.view(len(query), size, kv_heads, -1).transpose(1, 2).flatten(1)


def _runs(layout: Layout) -> list[tuple[int, ...]]:
    """Neighbours with queries of one length attend together."""
    starts, lens, query_lens = layout.query_starts, layout.seq_lens.tolist(), layout.query_lens
    runs, first = list[tuple[int, ...]](), 0
    for stop in range(1, len(lens) + 1):
        is_alike = stop < len(lens) and query_lens[stop] == query_lens[first]
        if not is_alike or (stop + 1 - first) * max(lens[first : stop + 1]) > _MAX_RUN_TOKENS:
            runs.append((first, 0, stop, max(lens[first:stop]), starts[first], starts[stop]))
            first = stop
    return runs
