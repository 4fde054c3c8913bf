"""Running a part of a trace again, for many tokens at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .trace import Call, Elements, Result, Stored, Trace

Values = dict[object, Tensor]


@dataclass(frozen=True, eq=False)
class _Read:
    """A tensor, from the values under `keys` laid end to end, through the index under `order`."""

    keys: Sequence[object]
    order: object | None
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self, values: Values) -> Tensor:
        first, *others = (values[key].reshape(-1).to(self.dtype) for key in self.keys)
        x = torch.cat((first, *others)) if others else first
        if self.order is not None:
            x = x.index_select(0, values[self.order])  # a static chip's compiler may lack `x[...]`
        return x.reshape(self.shape)


class Replay:
    """The ATen calls that lead to `output`, back to other ops and to what `is_given`.

    Attributes:
        inputs: What it takes, each as [num_tokens, size].
        weights: The checkpoint's tensors that it reads.
        constants: The other tensors that it reads, on the host.
    """

    def __init__(
        self, trace: Trace, output: Elements, is_given: Callable[[Result], bool] = lambda _: False
    ) -> None:
        self._trace = trace
        self.inputs: list[Result] = []
        self.weights: list[Result] = []
        self.constants: Values = {}
        self.calls: dict[Call, list[Result]] = {}
        for result in self._ancestors(output, is_given):
            if isinstance(op := result.call.op, Tensor):
                self.constants[result] = op
            elif isinstance(op, Stored):
                self.weights.append(result)
            elif result.call.is_aten and not is_given(result):
                self.calls.setdefault(result.call, []).append(result)
            else:
                self.inputs.append(result)
        self._arguments = [
            tree_map_only((Elements, Tensor), self._read, (call.args, call.kwargs))
            for call in self.calls
        ]
        self._output = self._read(output)

    def __call__(self, *inputs: Tensor, held: Values | None = None) -> Tensor:
        """`held` has the weights, and the constants on the inputs' device."""

        def for_one_token(*rows: Tensor) -> Tensor:
            values = (self.constants if held is None else held) | dict(
                zip(self.inputs, rows, strict=False)
            )

            def fetch(read: _Read) -> Tensor:
                return read(values)

            for (call, results), arguments in zip(self.calls.items(), self._arguments, strict=True):
                args, kwargs = tree_map_only(_Read, fetch, arguments)
                outputs = tree_leaves(call.op(*args, **kwargs))
                values |= {result: outputs[result.index] for result in results}
            return self._output(values).reshape(-1)

        return torch.vmap(for_one_token)(*inputs)

    def _ancestors(self, output: Elements, is_given: Callable[[Result], bool]) -> list[Result]:
        found: set[Result] = set()
        pending = [output]
        while pending:
            for result, _, _ in self._trace.sources(pending.pop().ids):
                if result not in found and result.call.is_aten and not is_given(result):
                    pending += result.call.operands
                found.add(result)
        return sorted(found, key=lambda result: result.start)

    def _read(self, x: Elements | Tensor) -> _Read:
        if isinstance(x, Tensor):
            return _Read([self._constant(x)], None, tuple(x.shape), x.dtype)
        order, keys, size = np.empty(x.ids.size, np.int64), [], 0
        for result, places, columns in self._trace.sources(x.ids):
            order[places] = size + columns
            keys.append(result)
            size += result.size
        if not keys:
            return self._read(torch.empty(x.ids.shape, dtype=x.dtype))
        is_in_order = np.array_equal(order, np.arange(size))
        key = None if is_in_order else self._constant(torch.from_numpy(order))
        return _Read(keys, key, x.ids.shape, x.dtype)

    def _constant(self, tensor: Tensor) -> object:
        self.constants[key := len(self.constants)] = tensor
        return key


class Replayed(nn.Module):
    """A `Replay` as the module of an `Opaque` op. It computes in float32, as it was traced."""

    def __init__(self, replay: Replay, held: Values, dtype: torch.dtype) -> None:
        super().__init__()
        self._replay, self._held, self._dtype = replay, held, dtype

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._replay(*inputs, held=self._held).to(self._dtype).contiguous()


def sample_positions(max_positions: int) -> Tensor:
    """From 0 to the last, ever farther apart."""
    return torch.from_numpy(np.unique(np.geomspace(1, max_positions, 24).round()) - 1).long()
