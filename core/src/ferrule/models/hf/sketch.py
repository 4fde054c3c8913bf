"""Random weights for a model of any size, which take next to no memory and no time to multiply."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule.backend import ExpertMLPSpec
from ferrule.weights.checkpoint import ShapesOnly

from .code import PreTrained, fill
from .recognize import recognize_experts

aten = torch.ops.aten

_RANK, _NUM_OFFSETS = 16, 4096
_LARGEST_HELD = 2**16


class Matmul(NamedTuple):
    """A multiplication by a whole weight, stored as [num_rows, width] unless `is_transposed`."""

    name: str
    num_rows: int
    width: int
    is_transposed: bool = False


class Lookup(NamedTuple):
    """Taking rows of a whole weight."""

    name: str
    num_rows: int
    width: int


class Experts(NamedTuple):
    """The experts of the module of that name."""

    name: str
    spec: ExpertMLPSpec


class Sketch(ShapesOnly):
    """It fills a skeleton, and is the checkpoint of the same weights.

    A large matrix holds one row, repeated. As a factor or a table, any matrix stands for a random
    one of low rank, which its name and the `seed` determine.

    Attributes:
        weights: All that a checkpoint holds, each under its first name.
        taken: The names that `take` has been asked for.
    """

    def __init__(self, model: PreTrained) -> None:
        super().__init__()
        self.seed = 0
        self.taken: set[str] = set()
        longest = max(max(each.shape, default=1) for each in model.parameters())
        size = max(longest * _RANK, _LARGEST_HELD) + _NUM_OFFSETS
        self._noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
        for name, parameter in list(model.named_parameters()):
            fill(parameter, self._values(name, parameter.shape))
        self.weights: dict[str, Tensor] = {}
        self._names: dict[torch.UntypedStorage, str] = {}
        for name, tensor in model.state_dict().items():
            if self._names.setdefault(tensor.untyped_storage(), name) == name:
                self.weights[name] = tensor
        for name, module in list(model.named_modules()):
            if spec := recognize_experts(module):
                model.set_submodule(name, _SketchedExperts(self, Experts(name, spec)))

    def take(self, name: str, *shape: int) -> Tensor:
        self.taken.add(name)
        return self.weights[name] if name in self.weights else super().take(name, *shape)

    def name_of(self, tensor: Tensor) -> str | None:
        """Of the weight that it is a view of."""
        return self._names.get(tensor.untyped_storage())

    def parse(self, op: Any, args: Sequence[Any]) -> tuple[Matmul | Lookup, Tensor] | None:
        """What an ATen call does with a whole matrix, and its other operand."""
        if op is aten.embedding.default and (name := self._whole(args[0])):
            return Lookup(name, *args[0].shape), args[1]
        if op in (aten.mm.default, aten.bmm.default) and (name := self._whole(args[1])):
            width, num_rows = args[1].shape[-2:]
            is_transposed = self.weights[name].shape != (num_rows, width) or args[1].stride(-2) != 1
            return Matmul(name, num_rows, width, is_transposed), args[0]
        return None

    def compute(self, use: Matmul | Lookup, x: Tensor) -> Tensor:
        """Either gives values of about the size of a normalised input's."""
        name = use.name.removesuffix(".weight")
        rows = self.noise(f"{name}.rows", use.num_rows, _RANK)
        columns = self.noise(f"{name}.columns", use.width, _RANK)
        if isinstance(use, Lookup):
            return rows[x] @ columns.T / _RANK**0.5
        return x @ columns / (use.width * _RANK) ** 0.5 @ rows.T

    def mix(self, name: str, x: Tensor, shares: Tensor) -> Tensor:
        """Stands for the experts, each of which has a gain."""
        return x * (shares @ self.noise(name, shares.shape[1], 1))

    def noise(self, name: str, *shape: int) -> Tensor:
        start = zlib.crc32(name.encode(), self.seed) % _NUM_OFFSETS
        return self._noise[start : start + torch.Size(shape).numel()].view(shape)

    def _values(self, name: str, shape: torch.Size) -> Tensor:
        held = shape if shape.numel() <= _LARGEST_HELD else shape[-1:]
        return (0.25 * self.noise(name, *held) + name.endswith("weight")).expand(shape)

    def _whole(self, view: Tensor) -> str | None:
        name = self.name_of(view)
        is_whole = name and sorted(self.weights[name].shape) == sorted(view.shape[-2:])
        return name if is_whole else None


class _SketchedExperts(nn.Module):
    """Takes the place of experts that any kernel may compute, as transformers declares."""

    def __init__(self, sketch: Sketch, experts: Experts) -> None:
        super().__init__()
        self.mixer = Mixer(sketch, experts)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        name, spec = self.mixer.experts
        self.mixer.experts = Experts(name, replace(spec, num_active=top_k_index.shape[1]))
        shares = top_k_weights.new_zeros(len(hidden_states), spec.num_experts)
        return self.mixer(hidden_states, shares.scatter_add(1, top_k_index, top_k_weights))


class Mixer(nn.Module):
    """Stands for an `ExpertMLP`, and has its inputs."""

    def __init__(self, sketch: Sketch, experts: Experts) -> None:
        super().__init__()
        self._sketch, self.experts = sketch, experts

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        return self._sketch.mix(self.experts.name, x, shares)


class Sketching(TorchDispatchMode):
    """While it is on, the model computes with the sketch's matrices."""

    def __init__(self, sketch: Sketch) -> None:
        super().__init__()
        self.sketch = sketch

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op is aten.addmm.default and not kwargs:
            return self.call(
                aten.add.Tensor, (self.call(aten.mm.default, args[1:], {}), args[0]), {}
            )
        return self.call(op, args, kwargs or {})

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        parsed = self.sketch.parse(op, args)
        return self.sketch.compute(*parsed) if parsed else op(*args, **kwargs)
