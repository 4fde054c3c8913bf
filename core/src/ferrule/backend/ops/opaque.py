"""Code that is outside the set of ops."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..specs import Spec


@dataclass(frozen=True, kw_only=True)
class OpaqueSpec(Spec):
    """What runs, for `ferrule explain`.

    Attributes:
        name: The code's class.
        reason: Why it could not be recorded as ops.
    """

    name: str
    reason: str


class Opaque(nn.Module):
    """Part of a model of transformers, run as it is. No backend has a kernel for it.

    It takes floats of any dtype. The ops inside it have been offered to `Backend.lower` already.
    """

    def __init__(self, spec: OpaqueSpec, module: nn.Module) -> None:
        super().__init__()
        self.spec, self.module = spec, module

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)
