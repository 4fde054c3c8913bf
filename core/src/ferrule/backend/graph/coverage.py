"""Saying which ops a backend's kernels compute."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from ..ops.linear import JoinedLinear
from ..ops.opaque import Opaque


class Fields:
    """What kernels handle of one kind of op, as the arguments of `Spec.only_uses`."""

    def __init__(self, *known: str, **choices: Collection[object]) -> None:
        self.known, self.choices = known, choices


class Coverage:
    """A subclass of an op may compute anything, so only the very classes are covered."""

    def __init__(self, fields: Mapping[type[nn.Module], Fields]) -> None:
        self._fields = fields

    def refusal(self, op: Any) -> str | None:
        """Why no kernel may take `op`, or None if one may."""
        if isinstance(op, Opaque):
            return op.spec.reason
        if not (fields := self._fields.get(type(op))):
            return "the backend has no kernel for it"
        if unknown := op.spec.unknown_use(*fields.known, **fields.choices):
            return f"no kernel takes {unknown}"
        parts = op.parts if isinstance(op, JoinedLinear) else ()
        return next(filter(None, map(self.refusal, parts)), None)
