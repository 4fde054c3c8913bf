"""Proving that a token's logits do not depend on how many tokens its step has.

The other checks run a few dozen tokens, and code may branch on a length of thousands. A pass that
long is nearly free on tensors with no data, and shows whether it calls other ops.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ferrule.backend.buffers import HOST

from . import calls
from .code import ModelCode, PreTrained
from .refusal import Unfit
from .sketch import Sketch, Sketching, aten

_SHORT = 16
_LONGEST_COMPUTED = 2**14


@torch.no_grad()
def check_lengths(code: ModelCode, longest: int) -> None:
    """Other ops may give the same logits, as a loop over chunks does, so those are computed."""
    short = min(_SHORT, longest)
    ops = partial(_list_ops, _sketched(code)[0])
    if ops(longest) == (known := ops(short)):  # first, so that any table that it keeps is made
        return
    logits = partial(_first_logits, *_sketched(code), short)
    length, expected = short, logits(short)
    while length < longest:
        shorter, length = length, min(2 * length, longest)
        if known == (known := ops(length)):
            continue
        if length > _LONGEST_COMPUTED or not torch.allclose(logits(length), expected, atol=1e-3):
            raise Unfit(
                f"it branches on the number of tokens, between {shorter} and {length}, and a step "
                "packs many sequences' tokens together"
            )


def _sketched(code: ModelCode) -> tuple[PreTrained, Sketch]:
    model = code.skeleton(torch.float32)
    calls.use(model, calls.UNMASKED)
    return model, Sketch(model)


def _first_logits(model: PreTrained, sketch: Sketch, count: int, length: int) -> Tensor:
    tokens = torch.arange(length, dtype=torch.int32) % count
    with Sketching(sketch):
        return calls.run(model, calls.own_values, tokens, tokens, tokens[:count])


def _list_ops(model: PreTrained, length: int) -> list[object]:
    """Up to the first that cannot do without data, if there is one."""
    tokens = torch.empty(length, dtype=torch.int32, device="meta")
    with suppress(Exception), _Listing() as listing:  # the model's code may raise anything
        calls.run(model, calls.no_values, tokens, tokens, tokens[:1])
    return listing.ops


class _Listing(TorchDispatchMode):
    """Notes each op, and the numbers in its arithmetic. Any value that is read back is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[object] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        operands = tree_leaves((args, kwargs)) if torch.Tag.pointwise in op.tags else []
        self.ops.append((op, [x for x in operands if isinstance(x, int | float)]))
        if op is aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is aten.nonzero.default:
            return args[0].new_empty((0, args[0].ndim), dtype=torch.int64)
        result = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if op is aten._to_copy.default and kwargs.get("device") == HOST:
            return torch.zeros((), dtype=result.dtype).expand(result.shape)
        return result
