"""The decoder, lowered: a layer is four products, and one small kernel after each."""

from typing import Any

from torch import Tensor, nn

from ferrule.backend import AdaptedEmbedding, Batch, Decoder, Experts, Norm, Setup

from .attention import PagedAttention
from .chip import Launcher
from .kernels.activation import soft_cap
from .kernels.fp8 import Rows
from .kernels.norm import add_and_normalise, add_terms
from .kernels.rotary import Turn
from .parts import BlockEmbedding, GroupedExperts, KernelLinear
from .planes import CODINGS
from .products import Product, product

# With more rows than this, attention reads enough to push prefetched weights out of L2 again.
_MAX_ROWS_TO_PREFETCH_PAST_ATTENTION = 4


class _Stream:
    """The residual stream. A branch's terms wait to be added by the kernel of the next norm."""

    def __init__(self, values: Tensor, launch: Launcher) -> None:
        self.values, self._launch = values, launch
        self._terms: Tensor | None = None
        self._terms_norm: Norm | None = None

    def add(self, terms: Tensor | None, norm: Norm | None = None) -> None:
        self._terms, self._terms_norm = terms, norm

    def normalised(self, norm: Norm, *, fp8: bool = False, add_last: bool = False) -> Rows:
        terms, terms_norm = self._terms, self._terms_norm
        self.add(None)
        return add_and_normalise(
            self._launch,
            self.values,
            terms,
            norm,
            terms_norm=terms_norm,
            add_last=add_last,
            fp8=fp8,
        )

    def settled(self, any_norm: Norm) -> Tensor:
        """The kernel that adds also normalises, which here is of no use."""
        if self._terms is not None:
            self.normalised(any_norm)
        return self.values


class _Layer:
    def __init__(self, block: Any, setup: Setup, launch: Launcher) -> None:
        self.block, self._launch = block, launch
        self.qkv = product(block.attention.qkv, setup, launch, may_split=True)
        self._out = product(block.attention.out, setup, launch, may_split=True)
        self._experts = None
        if isinstance(block.mlp, Experts):
            self._experts = GroupedExperts(block.mlp, setup, launch)
            self._up = self._experts.router
        else:
            self._up = product(block.mlp.up, setup, launch, activation=block.mlp.spec)
            self._down = product(block.mlp.down, setup, launch, may_split=True)

    def __call__(
        self, stream: _Stream, batch: Batch, then: Product | None, kept: Tensor | None
    ) -> None:
        """Once the cache is written, only the rows `kept` go on."""
        block = self.block
        is_after, slots = block.spec.norms == "after", batch.adapter_slots
        is_parallel = block.spec.parallel_residual and not is_after
        if is_after:
            x = self._attend(stream.settled(block.attention_norm), batch)
        else:
            x = self._attend(stream.normalised(block.attention_norm, fp8=self.qkv.is_fp8), batch)
        if kept is not None:
            x, stream.values = (each.index_select(0, kept) for each in (x, stream.values))
            slots = None if slots is None else slots.index_select(0, kept)
        out = self._out.under(slots)
        if is_parallel:
            self._add(stream, out(x, self._up), block.attention_out_norm)
        else:
            self._finish(stream, out, x, self._up, block.attention_out_norm)

        if is_after:
            stream.values = stream.normalised(block.attention_norm).values
            self._feed_forward(stream, stream.values, batch, slots, then, kept)
            stream.values = stream.normalised(block.mlp_norm).values
        else:
            fp8 = self._up.is_fp8 and not self._experts
            normed = stream.normalised(block.mlp_norm, add_last=is_parallel, fp8=fp8)
            self._feed_forward(stream, normed if fp8 else normed.values, batch, slots, then, kept)

    def _attend(self, x: Tensor | Rows, batch: Batch) -> Tensor:
        layer, is_few = (
            self.block.attention,
            len(batch.positions) <= _MAX_ROWS_TO_PREFETCH_PAST_ATTENTION,
        )
        turn = Turn(layer.cos_sin, batch.positions, layer.query_norm, layer.key_norm)
        if layer.long_cos_sin is not None:
            assert batch.rotary_rows is not None
            turn = turn._replace(cos_sin=layer.long_cos_sin, rows=batch.rotary_rows)
        assert isinstance(batch.attention, PagedAttention)
        qkv = self.qkv.under(batch.adapter_slots)(x, self._out if is_few else None)
        return batch.attention.attend_turned(qkv, turn, layer, batch)

    def _feed_forward(
        self,
        stream: _Stream,
        x: Tensor | Rows,
        batch: Batch,
        slots: Tensor | None,
        then: Product | None,
        kept: Tensor | None,
    ) -> None:
        norm = self.block.mlp_out_norm
        if not self._experts:
            up, down = self._up.under(slots), self._down.under(slots)
            self._finish(stream, down, up(x, down)[0], then, norm)
            return
        assert isinstance(x, Tensor)
        places = batch.plan["slots"][self.block.attention.group]
        places = places if kept is None else places.index_select(0, kept)
        self._add(stream, self._experts.terms(x, places, then), norm)

    def _finish(
        self, stream: _Stream, last: Product, x: Tensor, then: Product | None, norm: Norm | None
    ) -> None:
        """The last product of a branch."""
        if norm or self.block.reduce:
            self._add(stream, last(x, then), norm)
        else:
            stream.add(last.onto(stream.values, x, then))

    def _add(self, stream: _Stream, terms: Tensor, norm: Norm | None) -> None:
        if reduce := self.block.reduce:
            terms = reduce(add_terms(self._launch, terms, stream.values.dtype))[None]
        stream.add(terms, norm)


class FusedDecoder(nn.Module):
    def __init__(self, decoder: Any, setup: Setup, launch: Launcher) -> None:
        super().__init__()
        self._spec, self._launch = decoder.spec, launch
        self._embed = _entrance(decoder, setup, launch).embed
        self._layers = [_Layer(block, setup, launch) for block in decoder.blocks]
        self._norm = decoder.norm if isinstance(decoder.norm, Norm) else None
        last = () if self._spec.ends_midway else (decoder.project_out, decoder.head)
        self._exits = [product(linear, setup, launch) for linear in last if linear]

    def forward(self, batch: Batch) -> Tensor:
        x, (*layers, last), exits = self._embed(batch), self._layers, self._exits
        stream = _Stream(x.clone() if x is batch.embeddings else x, self._launch)
        for layer, successor in zip(layers, self._layers[1:], strict=True):
            layer(stream, batch, successor.qkv, None)
        if self._spec.ends_midway:
            last(stream, batch, None, None)
            return stream.settled(last.block.mlp_norm)

        last(stream, batch, exits[0], batch.logit_indices)
        if (slots := batch.adapter_slots) is not None:
            exits = [each.under(slots.index_select(0, batch.logit_indices)) for each in exits]
        if self._norm:
            (x,) = exits[0](stream.normalised(self._norm, fp8=exits[0].is_fp8))
        else:
            (x,) = exits[0](stream.settled(last.block.mlp_norm))
        for head in exits[1:]:
            (x,) = head(x)
        return soft_cap(self._launch, x, cap) if (cap := self._spec.soft_cap) else x


def _entrance(decoder: Any, setup: Setup, launch: Launcher) -> Decoder:
    """A decoder with only what `embed` needs."""

    def table(part: Any) -> Any:
        if isinstance(part, AdaptedEmbedding):
            part.base = table(part.base)
        has_blocks = hasattr(part, "weight") and part.weight.format in CODINGS
        return BlockEmbedding(part, setup, launch) if has_blocks else part

    return Decoder(
        decoder.spec,
        embedding=table(decoder.embedding),
        positions=table(decoder.positions),
        project_in=decoder.project_in and KernelLinear(decoder.project_in, setup, launch),
        reduce=decoder.reduce,
        blocks=(),
        norm=nn.Identity(),
        head=nn.Identity(),
    )
