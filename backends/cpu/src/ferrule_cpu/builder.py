"""Writing supported modules out as a native program."""

import torch

from ferrule.backend import AdaptedEmbedding, AdaptedLinear, Experts, JoinedLinear

from . import _native
from ._native import INPUT, OUTPUT
from .attention import add_attention
from .packer import Packer, Part, floats, joined_bias, pack_norm


class Builder:
    """`source`, `target` and `residual` are the program's buffers."""

    def __init__(self, packer: Packer) -> None:
        self.program = _native.Program(packer.machine)
        self._packer = packer
        self._buffers: dict[tuple[str, int, bool], int] = {}
        self._is_selected = False  # whether only the rows that give logits are left

    def decoder(self, decoder: Part) -> None:
        """Its input is `Batch.embeddings`, if it reads them."""
        self._packer.own(decoder)
        spec = decoder.spec
        hidden = OUTPUT if spec.ends_midway else self._buffer("hidden", spec.hidden_size)
        x = INPUT if spec.starts_midway else self._embed(decoder, hidden)
        *blocks, last = decoder.blocks
        for block in blocks:
            self.block(block, x, hidden)
            x = hidden
        if spec.ends_midway:
            self.block(last, x, OUTPUT)
            return

        # Once the last keys and values are stored, the other tokens have no more to give.
        heads = self._attend(last, x)
        self._is_selected = True
        heads = self._select(heads, "heads", last.attention.out.spec.in_features)
        x = self._select(x, "hidden", spec.hidden_size)
        self._finish_block(last, heads, x, x)
        self._logits(decoder, x)

    def block(self, block: Part, source: int, target: int) -> None:
        self._finish_block(block, self._attend(block, source), source, target)

    def mlp(self, mlp: Part, source: int, target: int) -> None:
        self.linear(mlp.down, self._expand(mlp, source), target)

    def experts(self, experts: Part, source: int, target: int, norm: Part = None) -> None:
        spec = experts.spec
        source = self._normed(norm, source)
        scores = self._buffer("scores", spec.num_experts)
        self.linear(experts.router, source, scores)
        self.program.experts(
            self._packer.take(experts, "up", gated=True, count=spec.num_experts),
            self._packer.take(experts, "down", count=spec.num_experts),
            source,
            target,
            scores=scores,
            inner=self._buffer("wide", spec.num_active * spec.inner_size),
            terms=self._buffer("experts' terms", spec.num_active * spec.hidden_size),
            activation=_native.Activation[spec.activation],
            num_active=spec.num_active,
            routing=_native.Routing[spec.routing],
            jitter=spec.jitter,
        )

    def embedding(self, embedding: Part, target: int, *, by_position: bool = False) -> None:
        (table,), spec = self._packer.take(embedding), embedding.spec
        self.program.embed(table, target, by_position, spec.scale, spec.first_id)

    def norm(self, norm: Part, source: int, target: int) -> None:
        self.program.norm(pack_norm(norm), source, target)

    def linear(
        self,
        linear: Part,
        source: int,
        target: int,
        *,
        norm: Part = None,
        activation: str = "none",
        gated: bool = False,
        residual: int | None = None,
    ) -> None:
        if isinstance(linear, AdaptedLinear):
            assert activation == "none", "it comes after the adapter's term"
            source = self._normed(norm, source)
            self.linear(linear.base, source, target, residual=residual)
            self._adapt(linear, source, target)
            return
        if any(padding := linear.spec.input_padding):
            padded = self._buffer("padded", linear.spec.in_features + sum(padding))
            self.program.pad(self._normed(norm, source), padding[0], padded)
            source, norm = padded, None
        parts = list(linear.parts) if isinstance(linear, JoinedLinear) else [linear]
        self.program.product(
            [matrix for part in parts for matrix in self._packer.take(part, gated=gated)],
            source,
            target,
            bias=joined_bias(parts),
            norm=None if norm is None else pack_norm(norm),
            activation=_native.Activation[activation],
            residual=residual,
        )

    def _adapt(
        self, linear: AdaptedLinear, source: int, target: int, first_id: int | None = None
    ) -> None:
        widths = linear.spec.widths
        low = self._buffer("low rank", len(widths) * linear.spec.rank)
        self.program.adapt(
            linear.down, linear.up, widths, source, target, low, self._is_selected, first_id
        )

    def _embed(self, decoder: Part, target: int) -> int:
        table = getattr(decoder.embedding, "base", decoder.embedding)
        rows = self._buffer("term", table.spec.hidden_size) if decoder.project_in else target
        self.embedding(table, rows)
        if isinstance(adapted := decoder.embedding, AdaptedEmbedding):
            self._adapt(adapted, rows, rows, adapted.first_id)
        self._reduce(decoder.reduce, rows)
        if decoder.project_in:
            self.linear(decoder.project_in, rows, target)
        if decoder.spec.takes_embeddings:
            self.program.overlay(INPUT, target)
        if decoder.positions:
            rows = self._buffer("term", decoder.spec.hidden_size)
            self.embedding(decoder.positions, rows, by_position=True)
            self.program.add(rows, target, target)
        return target

    def _logits(self, decoder: Part, source: int) -> None:
        norm = decoder.norm if decoder.spec.has_final_norm else None
        if decoder.project_out:
            projected = self._buffer("term", decoder.project_out.spec.out_features)
            self.linear(decoder.project_out, source, projected, norm=norm)
            source, norm = projected, None
        self.linear(decoder.head, source, OUTPUT, norm=norm)
        if decoder.spec.soft_cap:
            self.program.soft_cap(decoder.spec.soft_cap, OUTPUT)

    def _attend(self, block: Part, source: int) -> int:
        layer = block.attention
        qkv = self._buffer("wide", layer.qkv.spec.out_features)
        heads = self._buffer("heads", layer.out.spec.in_features)
        norm = None if block.spec.norms == "after" else block.attention_norm
        self.linear(layer.qkv, source, qkv, norm=norm)
        add_attention(self.program, layer, qkv, heads, prepares_heads=True)
        return heads

    def _finish_block(self, block: Part, heads: int, source: int, target: int) -> None:
        attended = (block.attention.out, heads)
        if block.spec.norms == "after":
            self._add(block, *attended, source, target)
            self.norm(block.attention_norm, target, target)
            self._add(block, *self._start_mlp(block.mlp, target), target, target)
            self.norm(block.mlp_norm, target, target)
            return
        if block.spec.parallel_residual:  # read the input first, as the target may be the same
            started = self._start_mlp(block.mlp, source, block.mlp_norm)
        self._add(block, *attended, source, target, block.attention_out_norm)
        if not block.spec.parallel_residual:
            started = self._start_mlp(block.mlp, target, block.mlp_norm)
        self._add(block, *started, target, target, block.mlp_out_norm)

    def _start_mlp(self, mlp: Part, source: int, norm: Part = None) -> tuple[Part, int]:
        """The product that is left to do, if any, and its input."""
        if not isinstance(mlp, Experts):
            return mlp.down, self._expand(mlp, source, norm)
        mixed = self._buffer("mixed", mlp.spec.hidden_size)
        self.experts(mlp, source, mixed, norm)
        return None, mixed

    def _add(
        self, block: Part, linear: Part, source: int, residual: int, target: int, norm: Part = None
    ) -> None:
        """target = residual + norm(block.reduce(linear(source))), of those parts that exist."""
        if linear and not norm and not block.reduce:
            self.linear(linear, source, target, residual=residual)
            return
        term = self._buffer("term", linear.spec.out_features) if linear else source
        if linear:
            self.linear(linear, source, term)
        self._reduce(block.reduce, term)
        if norm:
            self.norm(norm, term, term)
        self.program.add(term, residual, target)

    def _expand(self, mlp: Part, source: int, norm: Part = None) -> int:
        inner, spec = self._buffer("wide", mlp.down.spec.in_features), mlp.spec
        # A panel holds only one format, and an adapter's term comes before the activation.
        if isinstance(mlp.up, AdaptedLinear) or (spec.gated and isinstance(mlp.up, JoinedLinear)):
            width = mlp.up.spec.out_features
            both = self._buffer("gates and values", width) if spec.gated else inner
            self.linear(mlp.up, source, both, norm=norm)
            self.program.gate(_native.Activation[spec.activation], both, inner)
        else:
            self.linear(
                mlp.up, source, inner, norm=norm, activation=spec.activation, gated=spec.gated
            )
        return inner

    def _normed(self, norm: Part, source: int) -> int:
        if not norm:
            return source
        target = self._buffer("normed", norm.spec.size)
        self.norm(norm, source, target)
        return target

    def _reduce(self, reduce: Part, target: int) -> None:
        if reduce:
            self.program.call(lambda rows: floats(reduce(torch.from_numpy(rows))), target)

    def _select(self, source: int, role: str, width: int) -> int:
        target = self._buffer(role, width)
        self.program.select(source, target)
        return target

    def _buffer(self, role: str, width: int) -> int:
        """All layers use the same few buffers."""
        key = (role, width, self._is_selected)
        if key not in self._buffers:
            self._buffers[key] = self.program.buffer(width, self._is_selected)
        return self._buffers[key]
