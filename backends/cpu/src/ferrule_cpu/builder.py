"""Writing supported modules out as a native program. Each weight is dropped once it is packed."""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import JoinedLinear, Weight

from . import _native
from .attention import add_attention

# `support.is_supported` has proved the type of each part, which `nn.Module` cannot express.
Part = Any

_TRIM_BYTES = 64 << 20
_LARGE_BYTES = 64 << 20


class Packer:
    """Packs each weight once, however many modules share it."""

    def __init__(self, machine: _native.Machine) -> None:
        self.machine = machine
        self._matrices: dict[bool, WeakKeyDictionary[Weight, _native.Matrix]] = {
            gated: WeakKeyDictionary() for gated in (False, True)
        }
        self._untrimmed_bytes = 0
        self._disposable: WeakSet[Weight] = WeakSet()

    def own(self, decoder: Part) -> None:
        """Nothing will read its weights again, so its largest may be freed as they are packed.

        Otherwise the embedding would be in memory twice, beside all the other weights.
        """
        held = (getattr(module, "weight", None) for module in decoder.modules())
        weights = {weight for weight in held if isinstance(weight, Weight)}
        owners = Counter(weight.data.untyped_storage().data_ptr() for weight in weights)
        for weight in weights & {decoder.embedding.weight, getattr(decoder.head, "weight", None)}:
            storage = weight.data.untyped_storage()
            is_private = storage.resizable() and owners[storage.data_ptr()] == 1  # not borrowed
            if is_private and weight.data.nbytes >= _LARGE_BYTES:
                self._disposable.add(weight)

    def take(self, module: Part, *, gated: bool = False) -> _native.Matrix:
        if self._untrimmed_bytes > _TRIM_BYTES:  # or the allocator keeps the dropped originals
            _native.trim_heap()
            self._untrimmed_bytes = 0
        weight, matrices = module.weight, self._matrices[gated]
        del module.weight
        if weight not in matrices:
            blocks = None if weight.format == "dense" else _native.BlockFormat[weight.format]
            consume = weight in self._disposable and not gated
            matrices[weight] = _native.Matrix(self.machine, weight.data, gated, blocks, consume)
            self._untrimmed_bytes += weight.data.nbytes
        return matrices[weight]


class Builder:
    """`source`, `target` and `residual` are the program's buffers."""

    def __init__(self, packer: Packer) -> None:
        self.program = _native.Program(packer.machine)
        self._packer = packer
        self._buffers: dict[tuple[str, int, bool], int] = {}
        self._is_selected = False  # whether only the rows that give logits are left

    def decoder(self, decoder: Part) -> None:
        self._packer.own(decoder)
        x = self._buffer("hidden", decoder.spec.hidden_size)
        self.embedding(decoder.embedding, x)
        *blocks, last = decoder.blocks
        for block in blocks:
            self.block(block, x, x)

        # Once the last keys and values are stored, the other tokens have no more to give.
        heads = self._attend(last, x)
        self._is_selected = True
        heads = self._select(heads, "heads", last.attention.out.spec.in_features)
        x = self._select(x, "hidden", decoder.spec.hidden_size)
        self._finish_block(last, heads, x, x)
        self.linear(decoder.head, x, _native.OUTPUT, norm=decoder.norm)

    def block(self, block: Part, source: int, target: int) -> None:
        self._finish_block(block, self._attend(block, source), source, target)

    def mlp(self, mlp: Part, source: int, target: int) -> None:
        self.linear(mlp.down, self._expand(mlp, source), target)

    def embedding(self, embedding: Part, target: int) -> None:
        self.program.embed(self._packer.take(embedding), target)

    def norm(self, norm: Part, source: int, target: int) -> None:
        self.program.norm(_norm(norm), source, target)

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
        parts = list(linear.parts) if isinstance(linear, JoinedLinear) else [linear]
        self.program.product(
            [self._packer.take(part, gated=gated) for part in parts],
            source,
            target,
            bias=_joined_bias(parts),
            norm=None if norm is None else _norm(norm),
            activation=_native.Activation[activation],
            residual=residual,
        )

    def _attend(self, block: Part, source: int) -> int:
        layer = block.attention
        qkv = self._buffer("wide", layer.qkv.spec.out_features)
        heads = self._buffer("heads", layer.out.spec.in_features)
        self.linear(layer.qkv, source, qkv, norm=block.attention_norm)
        add_attention(self.program, layer, qkv, heads)
        return heads

    def _finish_block(self, block: Part, heads: int, source: int, target: int) -> None:
        if block.spec.parallel_residual:  # read the input first, as the target may be the same
            inner = self._expand(block.mlp, source, block.mlp_norm)
        self.linear(block.attention.out, heads, target, residual=source)
        if not block.spec.parallel_residual:
            inner = self._expand(block.mlp, target, block.mlp_norm)
        self.linear(block.mlp.down, inner, target, residual=target)

    def _expand(self, mlp: Part, source: int, norm: Part = None) -> int:
        inner, spec = self._buffer("wide", mlp.down.spec.in_features), mlp.spec
        if spec.gated and isinstance(mlp.up, JoinedLinear):  # a panel holds only one format
            both = self._buffer("gates and values", mlp.up.spec.out_features)
            self.linear(mlp.up, source, both, norm=norm)
            self.program.gate(_native.Activation[spec.activation], both, inner)
        else:
            self.linear(
                mlp.up, source, inner, norm=norm, activation=spec.activation, gated=spec.gated
            )
        return inner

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


def _norm(norm: Part) -> _native.Norm:
    bias = None if norm.bias is None else _floats(norm.bias)
    return _native.Norm(_floats(norm.weight), bias, norm.spec.eps, norm.spec.kind == "layer")


def _joined_bias(parts: list[Part]) -> NDArray[np.float32] | None:
    if all(part.bias is None for part in parts):
        return None
    return np.concatenate(
        [
            np.zeros(part.spec.out_features, np.float32)
            if part.bias is None
            else _floats(part.bias)
            for part in parts
        ]
    )


def _floats(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().contiguous().numpy()
