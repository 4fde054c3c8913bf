"""Linear layers, on our kernels or the vendor's as the number of rows decides."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ferrule.backend import Adapt, JoinedLinear, Linear, LinearSpec, MLPSpec, Setup, Weight

from . import tiles
from .chip import Launcher
from .kernels.activation import activate
from .kernels.adapters import expand, shrink
from .kernels.blocks import dequantize, multiply_blocks
from .kernels.fp8 import ScaledTensor, quantize
from .kernels.matmul import MatmulTile, multiply
from .packing import CODINGS, PackedWeight, repack

repacked = WeakTensorKeyDictionary()
"""For each buffer of blocks, the `PackedWeight` that has taken its place."""
interleaved = WeakTensorKeyDictionary()
"""For each buffer whose gates lie beside their values, the number of matrices in it."""


class Matmul(ABC):
    first_read: Tensor
    """The weights to prefetch."""

    def __init__(
        self,
        spec: LinearSpec,
        setup: Setup,
        launch: Launcher,
        activation: MLPSpec | None,
        may_split: bool,
    ) -> None:
        self._spec, self._setup, self._launch = spec, setup, launch
        self._activation, self._may_split = activation, may_split

    @abstractmethod
    def __call__(self, x: Tensor | ScaledTensor, then: "Matmul | None" = None) -> Tensor:
        """[num_partials, num_rows, width]. There is one partial sum unless `may_split`."""

    @abstractmethod
    def tile(self, num_rows: int) -> MatmulTile | None:
        """None if the vendor's library takes that many rows."""

    def under(self, slots: Tensor | None) -> "Matmul":
        """The matmul for rows with these LoRA slots."""
        return self

    def onto(self, stream: Tensor, x: Tensor, then: "Matmul | None") -> Tensor | None:
        """Add the result to `stream` if that is free, or else return its partial sums."""
        return self(x, then)

    def _padded(self, x: Tensor) -> Tensor:
        return F.pad(x, self._spec.input_padding) if any(self._spec.input_padding) else x

    def _activated(self, y: Tensor) -> Tensor:
        return (activate(self._launch, y, self._activation) if self._activation else y)[None]


def make_matmul(
    linear: Any,
    setup: Setup,
    launch: Launcher,
    *,
    adapt: Adapt | None = None,
    activation: MLPSpec | None = None,
    may_split: bool = False,
) -> Matmul:
    """It takes over the weights of a `Linear` or a `JoinedLinear`."""
    if adapt:
        base = make_matmul(linear, setup, launch, may_split=may_split)
        return _AdaptedMatmul(adapt, base, linear.spec, setup, launch, activation, may_split)
    parts: list[Any] = list(linear.parts) if isinstance(linear, JoinedLinear) else [linear]
    is_gated = activation is not None and activation.gated
    common = linear.spec, setup, launch, activation, may_split
    if len(parts) > 1 and (is_gated or any(p.weight.format not in CODINGS for p in parts)):
        return _SeparateMatmuls([make_matmul(part, setup, launch) for part in parts], *common)
    first = parts[0]
    if is_gated:
        interleave_gates(first.weight, first.bias)
    if first.weight.format in CODINGS:
        return _BlockMatmul(parts, *common)
    return _PlainMatmul(first, *common)


def packed_weight(weight: Weight) -> PackedWeight:
    """A tied weight is repacked once. Its blocks are freed, or a model would be held twice."""
    if weight.data not in repacked:
        repacked[weight.data] = repack(weight)
        weight.data.set_(weight.data.new_empty(0).untyped_storage())
    packed: PackedWeight = repacked[weight.data]
    return packed


def readable(weight: Weight) -> ScaledTensor | PackedWeight:
    return (
        packed_weight(weight)
        if weight.format in CODINGS
        else ScaledTensor(weight.data, weight.scales)
    )


def interleave_gates(weight: Weight, bias: Tensor | None = None, num_matrices: int = 1) -> None:
    """Put each gate's row beside its value's: in place, and once however many layers share it."""
    for tensor in (weight.data, weight.scales, bias):
        if tensor is not None and tensor not in interleaved:
            interleaved[tensor] = num_matrices
            rows = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            halves = rows.unflatten(0, (num_matrices, 2, -1)).unbind(1)
            rows.copy_(torch.stack(halves, dim=2).flatten(0, 2))


def upcoming(then: Matmul | None) -> tuple[Tensor, int] | None:
    return (then.first_read, tiles.PREFETCH_BYTES) if then else None


class _PlainMatmul(Matmul):
    """Dense, or FP8."""

    def __init__(self, linear: Linear, *common: Any) -> None:
        super().__init__(*common)
        self._weights, self._bias = (
            ScaledTensor(linear.weight.data, linear.weight.scales),
            linear.bias,
        )
        self.is_fp8, self.first_read = linear.weight.format == "fp8", linear.weight.data
        if self.is_fp8 and self._setup.dtype == torch.float32:
            raise ValueError("FP8 weights do not go with dtype='float32'; use bfloat16 or float16")

    def __call__(self, x: Tensor | ScaledTensor, then: Matmul | None = None) -> Tensor:
        launch, weights, bias = self._launch, self._weights, self._bias
        if isinstance(x, Tensor):
            x = quantize(launch, x) if self.is_fp8 else ScaledTensor(x)
        x = ScaledTensor(self._padded(x.values), x.scales)
        if tile := self.tile(len(x.values)):
            dtype, activation = self._setup.dtype, self._activation
            return multiply(launch, tile, x, weights, dtype, bias, activation, upcoming(then))
        return self._activated(F.linear(x.values, weights.values, bias))

    def onto(self, stream: Tensor, x: Tensor, then: Matmul | None) -> Tensor | None:
        if self._bias is not None or self.is_fp8 or self.tile(len(x)):
            return self(x, then)
        stream.addmm_(self._padded(x), self._weights.values.T)
        return None

    def tile(self, num_rows: int) -> MatmulTile | None:
        return tiles.for_matmul(
            self._launch.chip,
            self._weights.values.dtype,
            num_rows,
            *self._weights.values.shape,
            may_split=self._may_split,
            has_activation=self._activation is not None,
            deterministic=self._setup.options.deterministic,
        )


class _BlockMatmul(Matmul):
    """Parts in block formats, whose results lie side by side."""

    def __init__(self, parts: Sequence[Linear], *common: Any) -> None:
        super().__init__(*common)
        self._parts = [(packed_weight(part.weight), part.bias) for part in parts]
        self.first_read = self._parts[0][0].low.view(torch.uint8)
        self._order = parts[0].order

    def __call__(self, x: Tensor | ScaledTensor, then: Matmul | None = None) -> Tensor:
        x = self._padded(x if isinstance(x, Tensor) else x.values)
        if self._order is not None:
            x = x.index_select(1, self._order)
        launch, activation = self._launch, self._activation
        if not (tile := self.tile(len(x))):
            results = [F.linear(x, dequantize(launch, w, x.dtype), bias) for w, bias in self._parts]
            return self._activated(torch.cat(results, dim=1) if results[1:] else results[0])

        ratio = 2 if activation and activation.gated else 1
        widths = [weights.num_rows // ratio for weights, _ in self._parts]
        dtype = x.dtype if tile.num_partials == 1 else torch.float32
        out = x.new_empty((tile.num_partials, len(x), sum(widths)), dtype=dtype)
        for (weights, bias), columns in zip(self._parts, out.split(widths, dim=2), strict=True):
            ahead = upcoming(then if weights is self._parts[-1][0] else None)
            multiply_blocks(launch, tile, x, weights, columns, bias, activation, ahead)
        return out

    def tile(self, num_rows: int) -> MatmulTile | None:
        return tiles.for_blocks(
            self._launch.chip,
            self._setup.dtype,
            num_rows,
            self._spec.out_features,
            self._parts[0][0].width,
            format=self._parts[0][0].format,
            may_split=self._may_split,
            deterministic=self._setup.options.deterministic,
        )


class _SeparateMatmuls(Matmul):
    """Parts that no one kernel takes. Their results are copied side by side."""

    def __init__(self, parts: Sequence[Matmul], *common: Any) -> None:
        super().__init__(*common)
        self._parts, self.first_read = parts, parts[0].first_read

    def __call__(self, x: Tensor | ScaledTensor, then: Matmul | None = None) -> Tensor:
        pairs = zip(self._parts, (*self._parts[1:], then), strict=True)
        y = torch.cat([part(x, following)[0] for part, following in pairs], dim=1)
        if self._activation and self._activation.gated:
            y = torch.stack(y.chunk(2, dim=1), dim=2).flatten(1)
        return self._activated(y)

    def tile(self, num_rows: int) -> None:
        return None


class _AdaptedMatmul(Matmul):
    """A matmul of any kind, and then each row's LoRA change, with the activation after that."""

    _slots: Tensor

    def __init__(self, adapt: Adapt, base: Matmul, *common: Any) -> None:
        super().__init__(*common)
        self._base, self.first_read = base, base.first_read
        self._down, self._up, self._sizes = adapt.down, adapt.up, adapt.spec

    def under(self, slots: Tensor | None) -> Matmul:
        assert slots is not None
        bound = copy.copy(self)
        bound._slots = slots
        return bound

    def tile(self, num_rows: int) -> MatmulTile | None:
        return self._base.tile(num_rows)

    def __call__(self, x: Tensor | ScaledTensor, then: Matmul | None = None) -> Tensor:
        partials = self._adapted(x if isinstance(x, Tensor) else x.values, then)
        assert partials is not None
        return partials

    def onto(self, stream: Tensor, x: Tensor, then: Matmul | None) -> Tensor | None:
        return self._adapted(x, then, stream)

    def _adapted(
        self, x: Tensor, then: Matmul | None, stream: Tensor | None = None
    ) -> Tensor | None:
        """`shrink` runs beside a tiled matmul of ours, and before any other."""
        launch, slots, sizes, tile = self._launch, self._slots, self._sizes, self.tile(len(x))
        is_beside = tile is not None and tile.rows > 1
        first, second = tiles.for_adapters(
            launch.chip, x.dtype, sizes, len(x), deterministic=self._setup.options.deterministic
        )
        low = x.new_empty(len(x), len(sizes.widths) * sizes.rank)
        fill_low = partial(shrink, launch, first, x, slots, self._down, low, is_beside=is_beside)
        if not is_beside:
            fill_low()
        partials = self._base(x, then) if stream is None else self._base.onto(stream, x, then)
        if is_beside:
            fill_low()
        y = stream if partials is None else partials[0]
        assert y is not None
        y = expand(launch, second, low, slots, self._up, sizes.widths, y, self._activation)
        return y[None] if self._activation else partials
