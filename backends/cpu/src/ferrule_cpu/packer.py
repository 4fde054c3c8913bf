"""Turning weights into what the native code reads. Each matrix is dropped once it is packed."""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ferrule.backend import WEIGHT_FORMATS, Weight

from . import _native
from .memory import HeapTrimmer

_LARGE_BYTES = 64 << 20

NATIVE_FORMATS = {
    name: _native.BlockFormat[kernel]
    for name in WEIGHT_FORMATS
    if (kernel := "table" if name.startswith("table_") else name) in _native.BlockFormat.__members__
}


class Packer:
    """Packs each weight once, however many modules share it."""

    def __init__(self, machine: _native.Machine) -> None:
        self.machine = machine
        self._matrices: WeakKeyDictionary[Weight, dict[tuple[bool, int], list[_native.Matrix]]]
        self._matrices = WeakKeyDictionary()
        self._taken: WeakKeyDictionary[Any, dict[str, list[_native.Matrix]]] = WeakKeyDictionary()
        self._trimmer = HeapTrimmer()
        self._disposable: WeakSet[Weight] = WeakSet()

    def own(self, ops: Iterable[nn.Module]) -> None:
        """Only native code will read these ops' weights, so the largest may go as they are packed.

        Otherwise the embedding, or a layer's experts, would be in memory twice.
        """
        weights = _weights(*(part for op in ops for part in op.modules()))
        owners = Counter(weight.data.untyped_storage().data_ptr() for weight in weights)
        for weight in weights:
            storage = weight.data.untyped_storage()
            is_private = storage.resizable() and owners[storage.data_ptr()] == 1  # not borrowed
            if is_private and weight.data.nbytes >= _LARGE_BYTES:
                self._disposable.add(weight)

    def take(
        self, module: Any, name: str = "weight", *, gated: bool = False, count: int = 1
    ) -> list[_native.Matrix]:
        """The `count` matrices that are stacked in the module's weight of that name."""
        taken = self._taken.setdefault(module, {})  # for a module that several layers share
        if name not in taken:
            num_bytes = getattr(module, name).nbytes
            taken[name] = self._pack(getattr(module, name), gated, count)
            delattr(module, name)
            self._trimmer.count(num_bytes)
        return taken[name]

    def _pack(self, weight: Weight, gated: bool, count: int) -> list[_native.Matrix]:
        packed = self._matrices.setdefault(weight, {})
        if (gated, count) not in packed:
            blocks, consume = NATIVE_FORMATS.get(weight.format), weight in self._disposable
            table = () if weight.format == "dense" else WEIGHT_FORMATS[weight.format].table
            packed[gated, count] = [
                _native.Matrix(self.machine, data, gated, blocks, consume, table)
                for data in weight.data.unflatten(0, (count, -1))
            ]
        return packed[gated, count]


def pack_norm(norm: Any) -> _native.Norm:
    bias = floats_or_none(norm.bias)
    return _native.Norm(floats(norm.weight), bias, norm.spec.eps, norm.spec.kind == "layer")


def joined_bias(parts: list[Any]) -> NDArray[np.float32] | None:
    if all(part.bias is None for part in parts):
        return None
    return np.concatenate(
        [
            np.zeros(part.spec.out_features, np.float32) if part.bias is None else floats(part.bias)
            for part in parts
        ]
    )


def floats(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().contiguous().numpy()


def floats_or_none(tensor: Tensor | None) -> NDArray[np.float32] | None:
    return None if tensor is None else floats(tensor)


def _weights(*modules: Any) -> set[Weight]:
    return {held for each in modules for held in vars(each).values() if isinstance(held, Weight)}
