"""Watching PyTorch for whatever a static-shape chip would recompile for, or get wrong."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# These may take or make int64, but only as indices: they do no arithmetic on it.
_INDEXING = {aten._to_copy, aten.argmax, aten.gather, aten.index_copy_, aten.topk}
_READING_BACK = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}

Trace = list[list[Any]]


class Tracer(TorchDispatchMode):
    """Records each operation with its shapes and constants, and holds it to an earlier run's."""

    def __init__(self, expected: Trace | None = None) -> None:
        super().__init__()
        self.trace: Trace = []
        self._expected = expected

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # hiding from torch.compile means importing it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket in _READING_BACK:
            raise RuntimeError(f"{op} makes the host wait for a value inside a step")
        result = op(*args, **kwargs)
        entry = [op]
        _describe((*args, *kwargs.items(), result), entry)

        index = len(self.trace)
        if self._expected is None:
            _check_dtypes(op, entry)
        elif index == len(self._expected) or self._expected[index] != entry:
            raise RuntimeError(f"operation {index} is outside the warm-up list: {entry}")
        self.trace.append(entry)
        return result

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(error_type, error, traceback)
        if error is None and self._expected and len(self.trace) < len(self._expected):
            raise RuntimeError(
                f"a step of {len(self.trace)} operations is outside the warm-up list: "
                f"its program has {len(self._expected)}"
            )


def _describe(values: Iterable[Any], entry: list[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor):
            entry += value.shape, value.dtype
        elif isinstance(value, (list, tuple)):
            _describe(value, entry)
        elif not isinstance(value, torch.ScriptObject):  # a collective's group, or its handle
            entry.append(value)


def _check_dtypes(op: Any, entry: list[Any]) -> None:
    """Not a TypeError, which an operator such as `+` would swallow."""
    if torch.float64 in entry or torch.complex128 in entry:
        raise RuntimeError(f"{op} uses float64, which this device lacks")
    is_wide = torch.int64 in entry or torch.uint64 in entry
    if is_wide and not op.is_view and op.overloadpacket not in _INDEXING:
        raise RuntimeError(f"{op} computes in int64, which this device narrows")
