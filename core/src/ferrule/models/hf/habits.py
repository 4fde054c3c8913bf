"""What a model's code does that limits how it can run whole, found by trials with no weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import calls
from .code import ModelCode, PreTrained, fill
from .matmuls import matrices

_NUM_TOKENS = 5


class Habits(NamedTuple):
    """What the trials found.

    Attributes:
        pried_into: The linear layers whose weights it reads, besides calling them.
        can_be_captured: Whether a step never waits for a value.
    """

    pried_into: frozenset[str]
    can_be_captured: bool


@torch.no_grad()
def find_habits(code: ModelCode) -> Habits:
    model, tokens = code.skeleton(torch.float32), torch.arange(_NUM_TOKENS, dtype=torch.int32)
    stubs = _hollow_out(model)
    calls.use(model, calls.UNMASKED)
    calls.run(model, calls.own_values, tokens, tokens, tokens)
    pried_into = frozenset(name for name, stub in stubs.items() if stub.is_pried_into)
    return Habits(pried_into, _can_be_captured(model))


def _hollow_out(model: PreTrained) -> dict[str, "_Stub"]:
    """Every weight becomes zeros that take no memory, and no matmul is computed."""
    for parameter in list(model.parameters()):
        fill(parameter, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
    stubs = {name: _Stub(model.get_submodule(name), m.num_rows) for name, m in matrices(model)}
    for name, stub in stubs.items():
        model.set_submodule(name, stub)
    return stubs


class _Stub(nn.Module):
    def __init__(self, linear: nn.Module, num_rows: int) -> None:
        super().__init__()
        self.linear, self._num_rows, self.is_pried_into = linear, num_rows, False

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros((*x.shape[:-1], self._num_rows))

    def __getattr__(self, name: str) -> Any:
        linear = super().__getattr__("linear")
        if name == "linear":
            return linear
        found = getattr(linear, name)
        self.is_pried_into = True
        return found


def _can_be_captured(model: PreTrained) -> bool:
    """A pass that needs no tensor's value also runs on tensors that have none."""
    tokens = torch.empty(_NUM_TOKENS, dtype=torch.int32, device="meta")
    model.to("meta")
    try:
        with _NoUploads():
            calls.run(model, calls.no_values, tokens, tokens, tokens)
    except Exception:
        return False
    return True


class _NoUploads(TorchFunctionMode):
    """A copy from the host waits for the device, too."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        is_copy = function in (torch.tensor, torch.as_tensor, Tensor.to)
        if is_copy and result.is_meta and not getattr(args[0], "is_meta", False):
            raise RuntimeError("a copy from the host")
        return result
