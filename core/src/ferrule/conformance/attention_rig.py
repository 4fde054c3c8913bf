"""Drives a backend's `Attention` with no engine, and holds every output to dense attention.

The KV layout is the backend's secret, so the rig reaches the cache only through `attend`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ferrule.backend import (
    SPARE_BLOCK,
    AttentionSpec,
    Backend,
    Batch,
    Layout,
    SelfAttention,
    Shape,
    padded,
)
from ferrule.backend.layout import Ints

from .check import require
from .reference import dense_attention, rotary_angles, rotate
from .target import part_setup

# Outputs are averages of unit normal values. The narrow dtypes get eight times their epsilon.
_TOLERANCES = {torch.float32: 5e-5, torch.float16: 2**-7, torch.bfloat16: 2**-4}
_THETA = 10_000.0


@dataclass(eq=False)
class Context:
    qkv: list[Tensor]
    """For each layer, [num_tokens, width], tokens to come included."""
    blocks: Ints
    """[num_groups, num_blocks]"""
    num_computed: int = 0

    def __len__(self) -> int:
        return len(self.qkv[0])


Chunk = tuple[Context, int]


class AttentionRig:
    def __init__(
        self,
        backend: Backend,
        specs: Sequence[AttentionSpec],
        *,
        dtype: str | None = None,
        block_size: int | None = None,
        num_blocks: int = 256,
    ) -> None:
        groups = tuple(dict.fromkeys(spec.cache for spec in specs))
        self.setup = part_setup(backend, dtype=dtype, block_size=block_size, cache_groups=groups)
        self.block_size = self.setup.block_size
        self.max_len = self.setup.limits.max_seq_blocks * self.block_size
        self.attention = backend.attention(self.setup)
        self.buckets = backend.graphs(self.setup).buckets()
        self.caches = [self.attention.allocate(spec.cache, num_blocks + 1) for spec in specs]
        self.padding = 1.0
        """What the padding rows of `qkv` hold."""
        self.num_padded_steps = 0
        self._layers = [self._layer(spec, index) for index, spec in enumerate(specs)]
        self._random = np.random.default_rng(0)
        self._num_blocks = num_blocks
        self.free_all()

    def free_all(self) -> None:
        """Each group hands its blocks out in an order of its own."""
        ids = np.arange(1, self._num_blocks + 1, dtype=np.int32)
        self._free = np.stack([self._random.permutation(ids) for _ in self.setup.cache_groups])

    def context(
        self, num_tokens: int, *, prefix: Context | None = None, num_shared_blocks: int = 0
    ) -> Context:
        """A new sequence, which may begin with another's blocks."""
        count = -(-num_tokens // self.block_size) - num_shared_blocks
        blocks, self._free = self._free[:, :count], self._free[:, count:]
        assert blocks.shape[1] == count
        qkv = []
        for spec in (layer.spec for layer in self._layers):
            width = (spec.num_heads + 2 * spec.cache.num_kv_heads) * spec.cache.head_dim
            values = self._random.standard_normal((num_tokens, width), np.float32)
            qkv.append(torch.from_numpy(values).to(self.setup.dtype))
        num_shared = num_shared_blocks * self.block_size
        if prefix is not None:
            blocks = np.hstack((prefix.blocks[:, :num_shared_blocks], blocks))
            for mine, theirs in zip(qkv, prefix.qkv, strict=True):
                mine[:num_shared] = theirs[:num_shared]
        return Context(qkv, blocks, num_shared)

    def step(self, chunks: Sequence[Chunk], *, verify: bool = True) -> None:
        """Advance each context. Like the scheduler, it splits a step that has no bucket."""
        chunks = [(context, count) for context, count in chunks if count]
        if not chunks:
            return
        counts = [count for _, count in chunks]
        blocks = [-(-(c.num_computed + count) // self.block_size) for c, count in chunks]
        shape = Shape(sum(counts), len(chunks), max(counts), max(blocks), sum(blocks))
        limits = self.setup.limits
        fits = shape.num_tokens <= limits.max_num_tokens and shape.num_seqs <= limits.max_num_seqs
        if fits and (bucket := self.buckets.bucket(shape)):
            self._run(chunks, bucket, verify)
            return
        require(shape.num_tokens > 1, f"no bucket holds a step of {shape}")
        (context, count), half = chunks[0], len(chunks) // 2
        if not half:
            chunks, half = [(context, count // 2), (context, count - count // 2)], 1
        self.step(chunks[:half], verify=verify)
        self.step(chunks[half:], verify=verify)

    def _layer(self, spec: AttentionSpec, index: int) -> SelfAttention:
        cos_sin = None
        if spec.rotary:
            angles = rotary_angles(self.max_len, spec.rotary.dim, _THETA)
            cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1).to(self.setup.device)
        group, same = self.setup.cache_groups.index(spec.cache), nn.Identity()
        return SelfAttention(spec, same, same, cos_sin=cos_sin, index=index, group=group)

    def _run(self, chunks: list[Chunk], bucket: Shape, verify: bool) -> None:
        layout = self._layout(chunks, bucket)
        batch, num_tokens = self._batch(layout), len(layout.positions)
        self.num_padded_steps += num_tokens < bucket.num_tokens
        for layer in self._layers:
            rows = torch.cat([c.qkv[layer.index][c.num_computed :][:n] for c, n in chunks])
            padding = rows.new_full((bucket.num_tokens - num_tokens, rows.shape[1]), self.padding)
            qkv = torch.cat((rows, padding)).to(self.setup.device)
            output = self.attention.attend(qkv, layer, batch)
            wanted = (bucket.num_tokens, layer.spec.num_heads * layer.spec.cache.head_dim)
            require(
                (output.shape, output.dtype) == (wanted, self.setup.dtype),
                f"attend returned {output.dtype} {list(output.shape)}, "
                f"not {self.setup.dtype} {list(wanted)}",
            )
            if verify:
                on_host = torch.from_numpy(output[:num_tokens].float().numpy(force=True))
                parts = on_host.split([count for _, count in chunks])
                for (context, _), part in zip(chunks, parts, strict=True):
                    self._verify(layer, context, part, layout)
        for context, count in chunks:
            context.num_computed += count

    def _layout(self, chunks: list[Chunk], bucket: Shape) -> Layout:
        counts = [count for _, count in chunks]
        seq_lens = np.array([c.num_computed + count for c, count in chunks], np.int32)
        width = -(-int(seq_lens.max()) // self.block_size)
        tables = np.stack(
            [
                padded(c.blocks[:, :width], len(c.blocks), width, fill=SPARE_BLOCK)
                for c, _ in chunks
            ],
            axis=1,
        )
        positions = np.concatenate(
            [np.arange(n, dtype=np.int32) + c.num_computed for c, n in chunks]
        )
        seqs = np.repeat(np.arange(len(chunks)), counts)
        blocks = tables[:, seqs, positions // self.block_size]
        return Layout(
            bucket=bucket,
            block_size=self.block_size,
            query_starts=np.cumsum([0, *counts], dtype=np.int32),
            seq_lens=seq_lens,
            positions=positions,
            slots=blocks * self.block_size + positions % self.block_size,
            block_tables=tables,
        )

    def _batch(self, layout: Layout) -> Batch:
        def upload(array: Ints) -> Tensor:
            return torch.from_numpy(array.copy()).to(self.setup.device)

        bucket, plan = layout.bucket, self.attention.plan(layout)
        for name, array in plan.items():
            require(array.dtype == np.int32, f"plan[{name!r}] is {array.dtype}, not int32")
        return Batch(
            bucket=bucket,
            token_ids=upload(np.zeros(bucket.num_tokens, np.int32)),
            positions=upload(padded(layout.positions, bucket.num_tokens)),
            logit_indices=upload(padded(layout.query_starts[1:] - 1, bucket.num_seqs)),
            plan={name: upload(array) for name, array in plan.items()},
            caches=self.caches,
            attention=self.attention,
        )

    def _verify(self, layer: SelfAttention, context: Context, got: Tensor, layout: Layout) -> None:
        spec, start = layer.spec, context.num_computed
        qkv = context.qkv[layer.index][: start + len(got)].double()
        got = got.double().unflatten(1, (spec.num_heads, -1))
        tolerance = _TOLERANCES[self.setup.dtype]

        def errors(window: int | None, soft_cap: float | None) -> Tensor:
            expected = _expected(spec, qkv, len(got), window, soft_cap)
            return (got - expected).abs().nan_to_num(math.inf).amax(dim=2)

        window, soft_cap = spec.cache.window, spec.cache.soft_cap
        error = errors(window, soft_cap)
        if error.max() <= tolerance:
            return
        suspects: dict[str, tuple[int | None, float | None]] = {}
        if window:
            suspects["the window is ignored"] = (None, soft_cap)
            suspects["the window is one token too long"] = (window + 1, soft_cap)
            suspects["the window is one token too short"] = (window - 1, soft_cap)
        if soft_cap:
            suspects["the soft cap is ignored"] = (window, None)
        verdicts = [text for text, args in suspects.items() if errors(*args).max() <= tolerance]
        token, head = (error > tolerance).nonzero()[0].tolist()
        block, offset = divmod(start + token, self.block_size)
        symptom = "NaN" if got[token, head].isnan().any() else f"off by {error[token, head]:.2g}"
        raise AssertionError(
            f"attend is {symptom} (tolerance {tolerance:.2g}) at position {start + token} (block "
            f"{block}, offset {offset}), head {head}"
            + (f", as if {verdicts[0]}" if verdicts else "")
            + f"\n{int((error > tolerance).any(1).sum())} of this sequence's {len(got)} queries "
            f"are wrong\nlayer {layer.index}, group {layer.group}: {spec}, {self.setup.dtype}\n"
            f"step: queries {layout.query_lens.tolist()}, contexts {layout.seq_lens.tolist()}, "
            f"block size {self.block_size}\nbucket: {layout.bucket}"
        )


def _expected(
    spec: AttentionSpec, qkv: Tensor, num_queries: int, window: int | None, soft_cap: float | None
) -> Tensor:
    heads, num_kv_heads = qkv.unflatten(1, (-1, spec.cache.head_dim)), spec.cache.num_kv_heads
    query, key, value = heads.split([spec.num_heads, num_kv_heads, num_kv_heads], dim=1)
    if spec.rotary:
        angles = rotary_angles(len(qkv), spec.rotary.dim, _THETA)
        query, key = rotate(query, angles), rotate(key, angles)
    return dense_attention(
        query[-num_queries:], key, value, scale=spec.scale, window=window, soft_cap=soft_cap
    )
