"""Runs a graph of `Split`, `Rotary` and `Attend`, and holds every output to dense attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import (
    Attend,
    AttentionSpec,
    Backend,
    Graph,
    Layout,
    Rotary,
    RotarySpec,
    Setup,
    Value,
)
from ferrule.models.recording import Recording
from ferrule.models.traced import Traced

from .graph_rig import Chunk, Context, GraphRig
from .reference import dense_attention, rotary_angles, rotate
from .target import part_setup

# Outputs are averages of unit normal values. The narrow dtypes get eight times their epsilon.
_TOLERANCES = {torch.float32: 5e-5, torch.float16: 2**-7, torch.bfloat16: 2**-4}
_THETA = 10_000.0


@dataclass(eq=False, kw_only=True)
class HeadsContext(Context):
    qkv: list[Tensor]
    """For each layer, [num_tokens, width] on the host."""


class AttentionRig(GraphRig[HeadsContext]):
    """Each of `specs` is a layer with inputs of its own.

    Attributes:
        padding: What the padding rows of the queries, keys and values hold.
    """

    def __init__(
        self,
        backend: Backend,
        specs: Sequence[AttentionSpec],
        *,
        rotary_dim: int = 0,
        dtype: str | None = None,
        block_size: int | None = None,
        num_blocks: int = 256,
        is_lowered: bool = True,
    ) -> None:
        caches = [spec.cache for spec in specs]
        groups = tuple(dict.fromkeys(caches))
        setup = part_setup(backend, dtype=dtype, block_size=block_size, cache_groups=groups)
        self._specs = [replace(spec, group=groups.index(spec.cache)) for spec in specs]
        self._rotary_dim, self.padding, self.num_padded_steps = rotary_dim, 1.0, 0
        graph = _graph(self._specs, rotary_dim, setup)
        super().__init__(
            backend, setup, graph, caches, num_blocks=num_blocks, is_lowered=is_lowered
        )

    def context(
        self, num_tokens: int, *, prefix: HeadsContext | None = None, num_shared_blocks: int = 0
    ) -> HeadsContext:
        """A new sequence, which may begin with another's blocks."""
        num_shared = num_shared_blocks * self.block_size
        blocks, qkv = self._take_blocks(num_tokens - num_shared), []
        for spec in self._specs:
            values = self._random.standard_normal((num_tokens, sum(_widths(spec))), np.float32)
            qkv.append(torch.from_numpy(values).to(self.setup.dtype))
        if prefix is not None:
            blocks = np.hstack((prefix.blocks[:, :num_shared_blocks], blocks))
            for mine, theirs in zip(qkv, prefix.qkv, strict=True):
                mine[:num_shared] = theirs[:num_shared]
        return HeadsContext(num_tokens=num_tokens, blocks=blocks, num_computed=num_shared, qkv=qkv)

    def _run(self, chunks: Sequence[Chunk[HeadsContext]], layout: Layout, verify: bool) -> None:
        rows = torch.cat(
            [torch.cat([x[c.num_computed :][:count] for x in c.qkv], 1) for c, count in chunks]
        )
        padding = rows.new_full((layout.bucket.num_tokens - len(rows), rows.shape[1]), self.padding)
        self.num_padded_steps += len(padding) > 0
        output = self._output(layout, torch.cat((rows, padding)))[: len(rows)]
        layers = output.split([_widths(spec)[0] for spec in self._specs], dim=1)
        for layer, heads in enumerate(layers if verify else ()):
            for (context, _), got in zip(chunks, heads.split([n for _, n in chunks]), strict=True):
                self._verify(layer, context, got, layout)

    def _verify(self, layer: int, context: HeadsContext, got: Tensor, layout: Layout) -> None:
        spec, start = self._specs[layer], context.num_computed
        qkv = context.qkv[layer][: start + len(got)].double().split(_widths(spec), dim=1)
        query, key, value, got = (x.unflatten(1, (-1, spec.cache.head_dim)) for x in (*qkv, got))
        if self._rotary_dim:
            angles = rotary_angles(len(key), self._rotary_dim, _THETA)
            query, key = rotate(query, angles), rotate(key, angles)
        tolerance = _TOLERANCES[self.setup.dtype]

        def errors(window: int | None, soft_cap: float | None) -> Tensor:
            expected = dense_attention(
                query[start:], key, value, scale=spec.scale, window=window, soft_cap=soft_cap
            )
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
            f"attention is {symptom} (tolerance {tolerance:.2g}) at position {start + token} "
            f"(block {block}, offset {offset}), head {head}"
            + (f", as if {verdicts[0]}" if verdicts else "")
            + f"\n{int((error > tolerance).any(1).sum())} of this sequence's {len(got)} queries "
            f"are wrong\nlayer {layer}, group {spec.group}: {spec}, {self._rotary_dim} rotary "
            f"channels, {self.setup.dtype}\nstep: queries {layout.query_lens.tolist()}, contexts "
            f"{layout.seq_lens.tolist()}, block size {self.block_size}\nbucket: {layout.bucket}"
        )


def _widths(spec: AttentionSpec) -> list[int]:
    counts = spec.num_heads, spec.cache.num_kv_heads, spec.cache.num_kv_heads
    return [count * spec.cache.head_dim for count in counts]


def _graph(specs: Sequence[AttentionSpec], rotary_dim: int, setup: Setup) -> Graph:
    """From "embeddings" to "hidden", each with all layers' side by side."""
    recording, widths = Recording("attention"), [sum(_widths(spec)) for spec in specs]
    rows = Traced(recording, recording.input("embeddings", sum(widths)))
    weights, caches, outputs = {}, {}, []
    if rotary_dim:
        angles = rotary_angles(setup.limits.max_seq_blocks * setup.block_size, rotary_dim, _THETA)
        table = torch.cat((angles.cos(), angles.sin()), dim=1)
        weights["cos_sin"] = setup.buffers.put("cos_sin", table)
    for layer, qkv in enumerate(rows.split(*widths) if len(specs) > 1 else [rows]):
        recording.layer, spec = layer, specs[layer]
        query, key, value = qkv.split(*_widths(spec))
        if rotary_dim:
            op = Rotary(
                RotarySpec(head_dim=spec.cache.head_dim, dim=rotary_dim), weights["cos_sin"]
            )
            query, key = (heads.apply(op, recording.input("positions")) for heads in (query, key))
        cache = caches[f"cache.{layer}"] = Value()
        outputs.append(query.apply(Attend(spec), key, value, cache, recording.input("batch")))
    recording.layer = None
    hidden = outputs[0].concat(*outputs[1:]) if len(specs) > 1 else outputs[0]
    return Graph(
        recording.nodes,
        inputs=recording.inputs,
        state=caches,
        outputs={"hidden": hidden.value},
        weights=weights,
    )
