"""The decoder, lowered: a layer is four products, and one small kernel after each."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ferrule.backend import (
    MLP,
    Batch,
    Block,
    Decoder,
    Embedding,
    Linear,
    MLPSpec,
    Norm,
    SelfAttention,
    Setup,
)

from . import tiles
from .chip import Launcher
from .kernels.activation import ACTIVATIONS, activate
from .kernels.fp8 import Rows, quantize
from .kernels.norm import add_and_normalise
from .kernels.product import ProductTile, multiply

_KNOWN_FIELDS: dict[type, tuple[str, ...]] = {
    Decoder: ("vocab_size", "hidden_size"),
    Embedding: ("vocab_size", "hidden_size"),
    Block: ("parallel_residual",),
    SelfAttention: ("num_heads", "scale", "cache", "rotary"),
    MLP: ("activation", "gated"),
    Linear: ("in_features", "out_features"),
    Norm: ("kind", "size", "eps"),
}

# With more rows than this, attention reads enough to push prefetched weights out of L2 again.
_MAX_ROWS_TO_PREFETCH_PAST_ATTENTION = 4


def can_fuse(module: nn.Module) -> bool:
    def is_known(part: Any) -> bool:
        fields = _KNOWN_FIELDS.get(type(part))
        if fields is None:
            return type(part) is nn.ModuleList
        is_computable = type(part) is not MLP or part.spec.activation in ACTIVATIONS
        return is_computable and part.spec.only_uses(*fields)

    return type(module) is Decoder and all(map(is_known, module.modules()))


class _Product:
    """A linear layer, on our kernel or the vendor's as the number of rows decides."""

    def __init__(
        self,
        linear: Linear,
        setup: Setup,
        launch: Launcher,
        *,
        activation: MLPSpec | None = None,
        may_split: bool = False,
    ) -> None:
        self.weights, self._bias = Rows(linear.weight.data, linear.weight.scales), linear.bias
        self.is_fp8 = linear.weight.format == "fp8"
        if self.is_fp8 and setup.dtype == torch.float32:
            raise ValueError("FP8 weights do not go with dtype='float32'; use bfloat16 or float16")
        self._setup, self._launch = setup, launch
        self._activation, self._may_split = activation, may_split
        if activation and activation.gated:
            for tensor in (*self.weights, self._bias):
                if tensor is not None:
                    _interleave_halves(tensor)

    def __call__(self, x: Tensor | Rows, then: "_Product | None" = None) -> Tensor:
        """[num_terms, num_rows, width]. There is one term unless `may_split`."""
        launch, activation = self._launch, self._activation
        if isinstance(x, Tensor):
            x = quantize(launch, x) if self.is_fp8 else Rows(x)
        if tile := self._tile(len(x.values)):
            upcoming = (then.weights.values, tiles.PREFETCH_BYTES) if then else None
            return multiply(
                launch, tile, x, self.weights, self._setup.dtype, self._bias, activation, upcoming
            )
        y = F.linear(x.values, self.weights.values, self._bias)
        return (activate(launch, y, activation) if activation else y)[None]

    def onto(self, stream: Tensor, x: Tensor, then: "_Product") -> Tensor | None:
        """Add the result to `stream` if that is free, or else return the terms still to add."""
        if self._bias is not None or self._tile(len(x)):
            return self(x, then)
        stream.addmm_(x, self.weights.values.T)
        return None

    def _tile(self, num_rows: int) -> ProductTile | None:
        return tiles.for_product(
            self._launch.chip,
            self.weights.values.dtype,
            num_rows,
            *self.weights.values.shape,
            may_split=self._may_split,
            has_activation=self._activation is not None,
            deterministic=self._setup.options.deterministic,
        )


def _interleave_halves(tensor: Tensor) -> None:
    rows = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    rows.copy_(torch.stack(rows.chunk(2), dim=1).flatten(0, 1))


class _Layer:
    def __init__(self, block: Any, setup: Setup, launch: Launcher) -> None:
        self.is_parallel: bool = block.spec.parallel_residual
        self.attention: SelfAttention = block.attention
        self.attention_norm: Norm = block.attention_norm
        self.mlp_norm: Norm = block.mlp_norm
        self.qkv = _Product(block.attention.qkv, setup, launch, may_split=True)
        self.out = _Product(block.attention.out, setup, launch, may_split=True)
        self.up = _Product(block.mlp.up, setup, launch, activation=block.mlp.spec)
        self.down = _Product(block.mlp.down, setup, launch, may_split=True)


class FusedDecoder(nn.Module):
    def __init__(self, decoder: Any, setup: Setup, launch: Launcher) -> None:
        super().__init__()
        self._launch = launch
        self._embedding, self._norm = decoder.embedding, decoder.norm
        self._layers = [_Layer(block, setup, launch) for block in decoder.blocks]
        self._head = _Product(decoder.head, setup, launch)
        self._successors = [*(layer.qkv for layer in self._layers[1:]), self._head]

    def forward(self, batch: Batch) -> Tensor:
        normalise = partial(add_and_normalise, self._launch)
        stream = self._embedding(batch.token_ids)
        terms = None  # what the last product has yet to add to the stream
        is_few = len(stream) <= _MAX_ROWS_TO_PREFETCH_PAST_ATTENTION
        for layer, successor in zip(self._layers, self._successors, strict=True):
            normed = normalise(stream, terms, layer.attention_norm, fp8=layer.qkv.is_fp8)
            qkv = layer.qkv(normed, layer.out if is_few else None)
            x = batch.attention.attend(qkv, layer.attention, batch)
            if successor is self._head:  # the cache is written, so only rows with logits go on
                x, stream = (each.index_select(0, batch.logit_indices) for each in (x, stream))
            if layer.is_parallel:
                terms = layer.out(x, layer.up)
            else:
                terms = layer.out.onto(stream, x, layer.up)
            normed = normalise(
                stream, terms, layer.mlp_norm, add_last=layer.is_parallel, fp8=layer.up.is_fp8
            )
            terms = layer.down.onto(stream, layer.up(normed, layer.down)[0], successor)
        return self._head(normalise(stream, terms, self._norm, fp8=self._head.is_fp8))[0]
