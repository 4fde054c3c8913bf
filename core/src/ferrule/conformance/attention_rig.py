"""Runs a graph of `Split`, `Rotary` and attention, and holds every output to dense attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import (
    Attend,
    AttentionSpec,
    Backend,
    Graph,
    LatentAttend,
    LatentAttentionSpec,
    Layout,
    Rotary,
    RotarySpec,
    Setup,
    Value,
    Weight,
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
        **options: Any,
    ) -> None:
        caches = [spec.cache for spec in specs]
        groups = tuple(dict.fromkeys(caches))
        setup = part_setup(backend, dtype=dtype, block_size=block_size, cache_groups=groups)
        self._specs = [replace(spec, group=groups.index(spec.cache)) for spec in specs]
        self._rotary_dim, self.padding, self.num_padded_steps = rotary_dim, 1.0, 0
        graph = _graph(self._specs, rotary_dim, setup)
        super().__init__(backend, setup, graph, caches, num_blocks=num_blocks, **options)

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
        arrays = {}
        if any(spec.cache.sees_ahead for spec in self._specs):
            spans = (_horizons(context.num_computed, count) for context, count in chunks)
            arrays["horizons"] = torch.cat(list(spans)).numpy()
        output = self._output(layout, torch.cat((rows, padding)), **arrays)[: len(rows)]
        layers = output.split([spec.num_heads * spec.output_dim for spec in self._specs], dim=1)
        for layer, heads in enumerate(layers if verify else ()):
            for (context, _), got in zip(chunks, heads.split([n for _, n in chunks]), strict=True):
                self._verify(layer, context, got, layout)

    def _verify(self, layer: int, context: HeadsContext, got: Tensor, layout: Layout) -> None:
        spec, start = self._specs[layer], context.num_computed
        qkv = context.qkv[layer][: start + len(got)].double().split(_widths(spec), dim=1)
        query, key, value = self._heads(spec, *qkv)
        got, tolerance = got.unflatten(1, (spec.num_heads, -1)), _TOLERANCES[self.setup.dtype]
        options = {name: getattr(spec.cache, name) for name in ("window", "soft_cap", "is_chunked")}
        options |= {"scale": spec.scale, "sinks": _sinks(spec).double() if spec.has_sinks else None}
        options["horizons"] = _horizons(start, len(got)) if spec.cache.sees_ahead else None

        def errors(**changes: Any) -> Tensor:
            expected = dense_attention(query[start:], key, value, **options | changes)
            return (got - expected).abs().nan_to_num(math.inf).amax(dim=2)

        if (error := errors()).max() <= tolerance:
            return
        suspects = _suspects(spec).items()
        verdicts = [text for text, changes in suspects if errors(**changes).max() <= tolerance]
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

    def _heads(self, spec: AttentionSpec, *inputs: Tensor) -> list[Tensor]:
        """Queries, keys and values. Those of latent attention are made in full."""

        def rotated(x: Tensor, head_dim: int) -> Tensor:
            heads, dim = x.unflatten(1, (-1, head_dim)), self._rotary_dim
            return rotate(heads, rotary_angles(len(x), dim, _THETA)) if dim else heads

        if not isinstance(spec, LatentAttentionSpec):
            *turning, value = inputs
            value = value.unflatten(1, (-1, spec.head_dim))
            return [*(rotated(x, spec.head_dim) for x in turning), value]
        query, rotary_query, latent, rotary_key = inputs
        ups = (up.to(self.setup.dtype).double() for up in _ups(spec))
        key, value = (torch.einsum("tl,hdl->thd", latent, up) for up in ups)
        query = query.unflatten(1, (spec.num_heads, -1))
        rotary_key = rotated(rotary_key, spec.rotary_dim).expand(-1, spec.num_heads, -1)
        query = torch.cat((query, rotated(rotary_query, spec.rotary_dim)), dim=2)
        return [query, torch.cat((key, rotary_key), dim=2), value]


def _suspects(spec: AttentionSpec) -> dict[str, dict[str, Any]]:
    """Usual mistakes, and the arguments with which dense attention would make them too."""
    suspects: dict[str, dict[str, Any]] = {}
    if window := spec.cache.window:
        suspects["the window is ignored"] = {"window": None}
        suspects["the window is one token too long"] = {"window": window + 1}
        suspects["the window is one token too short"] = {"window": window - 1}
    if spec.cache.is_chunked:
        suspects["the chunks slide like a window"] = {"is_chunked": False}
    if spec.cache.soft_cap:
        suspects["the soft cap is ignored"] = {"soft_cap": None}
    if spec.cache.sees_ahead:
        suspects["the horizons are ignored"] = {"horizons": None}
    if spec.has_sinks:
        suspects["the sinks are ignored"] = {"sinks": None}
        suspects["the sinks are scaled like scores"] = {"sinks": _sinks(spec).double() * spec.scale}
    return suspects


def _horizons(start: int, count: int) -> Tensor:
    """Of a chunk. Of every 50 tokens the last 40 are an image, as far as the chunk holds it."""
    positions = torch.arange(start, start + count)
    ends = (positions // 50 * 50 + 49).clamp(max=start + count - 1)
    return torch.where(positions % 50 < 10, positions, ends)


def _sinks(spec: AttentionSpec) -> Tensor:
    """From one that takes most of a long context's weight, to one that hardly counts."""
    return torch.linspace(7, -1, spec.num_heads)


def _ups(spec: LatentAttentionSpec) -> list[Tensor]:
    """What makes keys, and values, of unit size: [num_heads, key_dim or value_dim, latent_dim]."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(spec.num_heads, dim, spec.latent_dim) for dim in (spec.key_dim, spec.value_dim)]
    return [torch.randn(shape, generator=generator) / spec.latent_dim**0.5 for shape in shapes]


def _widths(spec: AttentionSpec) -> list[int]:
    if isinstance(spec, LatentAttentionSpec):
        queries = [spec.num_heads * dim for dim in (spec.key_dim, spec.rotary_dim)]
        return [*queries, spec.latent_dim, spec.rotary_dim]
    counts = spec.num_heads, spec.cache.num_kv_heads, spec.cache.num_kv_heads
    return [count * spec.cache.head_dim for count in counts]


def _graph(specs: Sequence[AttentionSpec], rotary_dim: int, setup: Setup) -> Graph:
    """From "embeddings" to "hidden", each with all layers' side by side."""
    recording, widths = Recording("attention"), [sum(_widths(spec)) for spec in specs]
    rows = Traced(recording, recording.input("embeddings", sum(widths)))
    weights, caches, outputs = {}, {}, []

    def put(name: str, tensor: Tensor) -> Tensor:
        weights[name] = setup.buffers.put(name, tensor)
        return weights[name]

    if rotary_dim:
        angles = rotary_angles(setup.limits.max_seq_blocks * setup.block_size, rotary_dim, _THETA)
        table = put("cos_sin", torch.cat((angles.cos(), angles.sin()), dim=1))
    for layer, qkv in enumerate(rows.split(*widths) if len(specs) > 1 else [rows]):
        recording.layer, spec = layer, specs[layer]
        op: Attend | LatentAttend
        if isinstance(spec, LatentAttentionSpec):
            keys, values = (up.to(setup.dtype) for up in _ups(spec))
            key_up = Weight(put(f"key_up.{layer}", keys.mT.flatten(0, 1).contiguous()))
            op = LatentAttend(spec, key_up, Weight(put(f"value_up.{layer}", values.flatten(0, 1))))
            turning, head_dim = (1, 3), spec.rotary_dim
        else:
            op = Attend(spec, put(f"sinks.{layer}", _sinks(spec)) if spec.has_sinks else None)
            turning, head_dim = (0, 1), spec.head_dim
        inputs = qkv.split(*_widths(spec))
        if rotary_dim:
            rotary = Rotary(RotarySpec(head_dim=head_dim, dim=rotary_dim), table)
            for index in turning:
                inputs[index] = inputs[index].apply(rotary, recording.input("positions"))
        cache = caches[f"cache.{layer}"] = Value()
        others: list[Traced | Value] = [*inputs[1:], cache, recording.input("batch")]
        outputs.append(inputs[0].apply(op, *others, width=spec.num_heads * spec.output_dim))
    recording.layer = None
    hidden = outputs[0].concat(*outputs[1:]) if len(specs) > 1 else outputs[0]
    return Graph(
        recording.nodes,
        inputs=recording.inputs,
        state=caches,
        outputs={"hidden": hidden.value},
        weights=weights,
    )
