"""Making ops of a checkpoint's tensors, in the device's buffers and in formats that it has."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import singledispatchmethod
from itertools import count, groupby
from typing import NamedTuple
from weakref import WeakValueDictionary, ref

import numpy as np
import torch
from torch import Tensor, nn

from ferrule.backend import (
    Attend,
    Backend,
    Buffers,
    Collectives,
    Embedding,
    EmbeddingSpec,
    ExpertMLP,
    Gain,
    JoinedLinear,
    LatentAttend,
    Linear,
    LinearSpec,
    Norm,
    Rotary,
    Route,
    Setup,
    Weight,
)
from ferrule.backend.buffers import HOST, NO_DATA, torch_device
from ferrule.backend.graph.lowering import lower_op
from ferrule.weights.convert import Converter, Stack
from ferrule.weights.stored import Matrix, block_width

from .partition import Partition
from .rotary import MRope, MRopeTable
from .unloaded import (
    Angles,
    Deferred,
    Role,
    UnloadedAttend,
    UnloadedEmbedding,
    UnloadedExperts,
    UnloadedGain,
    UnloadedLatentAttend,
    UnloadedLinear,
    UnloadedNorm,
    UnloadedRecurrent,
    UnloadedRotary,
    UnloadedRoute,
)


def staging_device(backend: Backend, setup: Setup) -> torch.device:
    """Where weights are joined and converted, before `Buffers.put` gets them."""
    return HOST if backend.loads_on_host else torch_device(setup.buffers)


def stack_key(matrices: Sequence[Matrix], format: str) -> Hashable:
    """Equal for stacks that can share a buffer."""
    return format, *(matrix.origin.key for matrix in matrices)


class Place(NamedTuple):
    """A buffer of weights. Those of ops that share it have the very same reference."""

    buffer: "ref[Tensor]"
    shape: tuple[int, ...]
    dtype: torch.dtype


class WeightLoader:
    """It hands `Buffers.put` one tensor at a time, and a matrix that ops share only once.

    Attributes:
        buffers: What it has put, by name, for as long as an op holds it.
        places: The checkpoint's buffers, each time that an op got one.
    """

    def __init__(
        self, backend: Backend, setup: Setup, partition: Partition, collectives: Collectives | None
    ) -> None:
        self.setup, self.partition, self.collectives = setup, partition, collectives
        self.num_positions = setup.limits.max_seq_blocks * setup.block_size
        self.buffers: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self.places: list[Place] = []
        self._backend = backend
        staging = replace(setup, buffers=Buffers(staging_device(backend, setup)))
        self.convert = Converter(staging, backend.weight_formats)
        self._weights: WeakValueDictionary[Hashable, Weight] = WeakValueDictionary()
        self._rotaries: dict[Angles, Rotary] = {}

    @singledispatchmethod
    def load(self, op: object, name: str) -> nn.Module:
        """The op that an unloaded one stands for. Any other is returned as it is."""
        assert isinstance(op, nn.Module)
        return op

    def mrope_table(self, angles: MRope) -> MRopeTable:
        """The table that ops with these angles get from now on."""
        buffers, size = self.setup.buffers, self.num_positions + self.setup.limits.max_num_tokens
        table = self.name("rotary.cos_sin", buffers.zeros((size, angles.spec.dim), torch.float32))
        rows = np.arange(self.num_positions, dtype=np.int32)
        buffers.write(table, rows, self._cos_sin(angles))
        self._rotaries[angles] = Rotary(angles.spec, table)
        return MRopeTable(angles, table)

    def lowered(self, op: object, name: str) -> nn.Module:
        """The backend's own version of an op, for code outside the graph."""
        return lower_op(self.load(op, name), lambda each: self._backend.lower(each, self.setup))

    @load.register
    def _(self, op: Deferred, name: str) -> nn.Module:
        return op.make(self)

    @load.register
    def _(self, op: UnloadedEmbedding, name: str) -> Embedding:
        table = op.matrix
        spec = EmbeddingSpec(
            vocab_size=table.num_rows, hidden_size=table.width, scale=op.scale, first_id=op.first_id
        )
        weight = self._weight(name, [table], self._format(table, op.role))
        return Embedding(spec, weight, self.setup.dtype)

    @load.register
    def _(self, op: UnloadedLinear, name: str) -> nn.Module:
        matrices = [self._untied(op)] if op.tied_to else op.matrices
        runs = self._runs(matrices, op.role)
        first, *others = (self._linear(name, *run, op.input_padding) for run in runs)
        if not others:
            return first
        size = sum(matrix.num_rows for matrix in matrices)
        return JoinedLinear(replace(first.spec, out_features=size), [first, *others])

    @load.register
    def _(self, op: UnloadedNorm, name: str) -> Norm:
        if op.offset:
            gain = self.tensor(f"{name}.weight", op.weight.float() + op.offset, dtype=torch.float32)
        else:
            gain = self.tensor(f"{name}.weight", op.weight)
        return Norm(
            op.spec, gain, None if op.bias is None else self.tensor(f"{name}.bias", op.bias)
        )

    @load.register
    def _(self, op: UnloadedGain, name: str) -> Gain:
        return Gain(self.tensor(name, op.weight, dtype=torch.float32))

    @load.register
    def _(self, op: UnloadedRotary, name: str) -> Rotary:
        if (angles := op.angles) not in self._rotaries:
            table = self.put("rotary.cos_sin", self._cos_sin(angles))
            self._rotaries[angles] = Rotary(angles.spec, table)
        return self._rotaries[angles]

    @load.register
    def _(self, op: UnloadedAttend, name: str) -> Attend:
        return Attend(op.spec, self.tensor(name, op.sinks, dtype=torch.float32))

    @load.register
    def _(self, op: UnloadedLatentAttend, name: str) -> LatentAttend:
        spec, up = op.spec, op.up.stored.dequantized(self.setup.dtype)
        keys, values = up.unflatten(0, (spec.num_heads, -1)).split(
            [spec.key_dim, spec.value_dim], 1
        )
        key_up = self.tensor(f"{name}.key_up", keys.mT.flatten(0, 1).contiguous())
        value_up = self.tensor(f"{name}.value_up", values.flatten(0, 1))
        return LatentAttend(spec, Weight(key_up), Weight(value_up))

    @load.register
    def _(self, op: UnloadedRoute, name: str) -> Route:
        bias, scales = (
            None if tensor is None else self.tensor(name, tensor, dtype=torch.float32)
            for tensor in (op.bias, op.scales)
        )
        return Route(op.spec, bias, scales)

    @load.register
    def _(self, op: UnloadedExperts, name: str) -> ExpertMLP:
        def stack(part: str, matrices: Sequence[Matrix]) -> Weight:
            return self._weight(f"{name}.{part}", matrices, self.convert.experts_format(matrices))

        weights = stack("up", op.ups), stack("down", op.downs)
        biases = self._bias(f"{name}.up", op.ups), self._bias(f"{name}.down", op.downs)
        return ExpertMLP(op.spec, *weights, *biases)

    @load.register
    def _(self, op: UnloadedRecurrent, name: str) -> nn.Module:
        tensors = {
            key: self.tensor(f"{name}.{key}", tensor.contiguous(), dtype=torch.float32)
            for key, tensor in op.tensors.items()
        }
        return op.kind(op.spec, **tensors)

    def tensor(self, name: str, *parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy of `parts`, joined along the first axis, by default in the model's dtype."""
        self._note(buffer := self.put(name, self.convert.tensor(*parts, dtype=dtype)))
        return buffer

    def put(self, name: str, tensor: Tensor) -> Tensor:
        name = self._unused(name)
        return self.name(name, self.setup.buffers.put(name, tensor))

    def name(self, name: str, buffer: Tensor) -> Tensor:
        """List a buffer among the graph's weights."""
        return self.buffers.setdefault(self._unused(name), buffer)

    def block_width(self, matrix: Matrix) -> int:
        """The columns of a layer's matrix that cannot be parted, as stored or as loaded."""
        stored = 1 if matrix.encoding else block_width(matrix.format)
        return max(stored, block_width(self.convert.layer_format(matrix)))

    def has_order(self, matrix: Matrix) -> bool:
        """Whether a layer's matmul with it would take its columns in another order."""
        format = self.convert.layer_format(matrix, may_reorder=True)
        return self.convert.order(matrix, format) is not None

    def check_room(self, name: str, ops: Iterable[object], free_bytes: Callable[[], int]) -> None:
        """Raise if the ops' matrices will outgrow the device, for want of a kernel."""
        stacks = {stack_key(*stack): stack for op in ops for stack in self._stacks_of(op)}
        total, added = self.convert.sizes(stacks.values())
        if added > 0 and total > (free := free_bytes()):
            raise ValueError(
                f"the weights of {name!r} would take {total / 2**20:,.1f} MiB, and "
                f"{max(free, 0) / 2**20:,.1f} MiB are free. They grow by {added / 2**20:,.1f} MiB "
                "as they load, since the backend has no kernel for how they are stored; use a "
                "copy in another format, a higher gpu_memory_utilization, or more ranks"
            )

    def _cos_sin(self, angles: Angles) -> Tensor:
        """A plan needs only the shape, and Llama 4 Scout's whole context takes gigabytes."""
        if torch_device(self.setup.buffers) != NO_DATA:
            return angles.cos_sin(self.num_positions)
        num_rows = self.num_positions + (angles.switch_within(self.num_positions) or 0)
        return torch.empty((num_rows, angles.spec.dim), dtype=torch.float32, device=NO_DATA)

    def _stacks_of(self, op: object) -> Iterator[Stack]:
        if isinstance(op, UnloadedEmbedding):
            yield [op.matrix], self._format(op.matrix, op.role)
        elif isinstance(op, UnloadedLinear):
            yield from self._runs([op.tied_to] if op.tied_to else op.matrices, op.role)
        elif isinstance(op, UnloadedExperts):
            yield from ((x, self.convert.experts_format(x)) for x in (op.ups, op.downs))

    def _runs(self, matrices: Sequence[Matrix], role: Role) -> Iterator[Stack]:
        runs = groupby(matrices, lambda matrix: self._format(matrix, role, may_reorder=True))
        return ((list(run), format) for format, run in runs)

    def _note(self, *buffers: Tensor | None) -> None:
        self.places += (Place(ref(x), x.shape, x.dtype) for x in buffers if x is not None)

    def _unused(self, name: str) -> str:
        names = (f"{name}.{index}" if index else name for index in count())
        return next(each for each in names if each not in self.buffers)

    def _format(self, matrix: Matrix, role: Role, *, may_reorder: bool = False) -> str:
        if role == "exact":
            return "dense"
        if role == "guess" and (smallest := self._backend.draft_head_format):
            return self.convert.guess_format(matrix, smallest)
        choose = self.convert.layer_format if role == "layer" else self.convert.vocabulary_format
        return choose(matrix, may_reorder=may_reorder)

    def _untied(self, op: UnloadedLinear) -> Matrix:
        assert op.tied_to
        (head,), table = op.matrices, op.tied_to
        is_alike = head.format == table.format and not (head.encoding or table.encoding)
        is_equal = is_alike and torch.equal(head.weight.data, table.weight.data)
        return table.with_bias(head.bias) if is_equal else head

    def _linear(
        self, name: str, matrices: Sequence[Matrix], format: str, padding: tuple[int, int]
    ) -> Linear:
        order = self.convert.order(matrices[0], format)
        spec = LinearSpec(
            in_features=matrices[0].width - sum(padding),
            out_features=sum(matrix.num_rows for matrix in matrices),
            input_padding=padding,
            has_order=order is not None,
        )
        bias = self._bias(name, matrices)
        if order is not None:
            order = self.tensor(f"{name}.order", order, dtype=torch.int32)
        return Linear(spec, self._weight(name, matrices, format), bias, order)

    def _bias(self, name: str, matrices: Sequence[Matrix]) -> Tensor | None:
        biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
        return self.tensor(f"{name}.bias", *biases) if biases else None

    def _weight(self, name: str, matrices: Sequence[Matrix], format: str) -> Weight:
        key = stack_key(matrices, format)
        if (weight := self._weights.get(key)) is None:
            made = self.convert.stack(matrices, format)
            scales = None if made.scales is None else self.put(f"{name}.weight_scale", made.scales)
            weight = Weight(self.put(f"{name}.weight", made.data), format, scales)
            self._weights[key] = weight
        self._note(weight.data, weight.scales)
        return weight
