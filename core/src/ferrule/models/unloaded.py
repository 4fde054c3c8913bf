"""The ops of a recorded graph that still stand for tensors in a checkpoint.

Passes cut and join them for nothing. `WeightLoader` then reads only what this rank holds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from ferrule.backend import (
    Attend,
    AttentionSpec,
    CausalConvSpec,
    ExpertMLPSpec,
    LatentAttentionSpec,
    Norm,
    NormSpec,
    RotarySpec,
    RouteSpec,
    ScanSpec,
)
from ferrule.weights.stored import Matrix

from .traced import Traced, error_at_line

Role = Literal["layer", "vocabulary", "guess", "exact"]
"""A layer's matrix is quantised, sharded and adapted. The embedding and the head are too, but keep
8 bits or more, unless the head only has to guess. An exact one, such as a router, is small and
stays whole and dense."""


@dataclass(frozen=True, eq=False)
class UnloadedEmbedding:
    matrix: Matrix
    role: Role
    scale: float = 1.0
    first_id: int | None = None


@dataclass(frozen=True, eq=False)
class UnloadedLinear:
    """One matmul of `matrices`, whose outputs lie side by side.

    Attributes:
        tied_to: For a head: the embedding, whose weight it takes if the two are equal.
        alias: For a head that the checkpoint leaves out: its name in an adapter.
    """

    matrices: Sequence[Matrix]
    role: Role
    input_padding: tuple[int, int] = (0, 0)
    tied_to: Matrix | None = None
    alias: str | None = None


class UnloadedNorm(Norm):
    """Its gain is the stored `weight` plus `offset`. Calling it records it."""

    def __init__(
        self, spec: NormSpec, weight: Tensor, bias: Tensor | None, *, offset: float, name: str
    ) -> None:
        super().__init__(spec, weight, bias)
        self.offset, self.name = offset, name

    def forward(self, x: Any) -> Any:
        if not isinstance(x, Traced):
            raise error_at_line(f"{self.name} takes a Traced, not {x!r}")
        if x.width % (size := self.spec.size):
            raise error_at_line(f"{self.name} takes {size} channels, not {x.width}")
        if (count := self.spec.num_groups) > 1 and not x.width == len(self.weight) == count * size:
            raise error_at_line(f"{self.name} has groups, so it must come from `norm_groups`")
        return x.apply(self, name=self.name)

    def groups(self, columns: range) -> "UnloadedNorm":
        """For only these columns, which are whole groups."""
        own = slice(columns.start, columns.stop)
        spec = replace(self.spec, num_groups=len(columns) // self.spec.size)
        bias = None if self.bias is None else self.bias[own]
        return UnloadedNorm(spec, self.weight[own], bias, offset=self.offset, name=self.name)


@dataclass(frozen=True, eq=False)
class UnloadedGain:
    weight: Tensor


class Angles(Protocol):
    """What `Rotary` works out from a config."""

    @property
    def spec(self) -> RotarySpec: ...

    def switch_within(self, num_positions: int) -> int | None: ...

    def cos_sin(self, num_positions: int) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class UnloadedRotary:
    angles: Angles


@dataclass(eq=False)
class UnloadedAttend:
    """An `Attend` that has sinks."""

    spec: AttentionSpec
    sinks: Tensor


@dataclass(eq=False)
class UnloadedLatentAttend:
    """A `LatentAttend`. The rows of `up` make each head's key, and then its value."""

    spec: LatentAttentionSpec
    up: Matrix


ATTENTION_OPS = Attend, UnloadedAttend, UnloadedLatentAttend


@dataclass(frozen=True, eq=False)
class UnloadedRoute:
    spec: RouteSpec
    bias: Tensor | None
    scales: Tensor | None = None


@dataclass(frozen=True, eq=False)
class UnloadedExperts:
    """The matrices of an `ExpertMLP`.

    Attributes:
        ups: For each expert in turn, the pieces of any gate and then of its up.
        first_expert, own_inner: What a rank has of the whole, where that is not all. The rest of
            its `inner_size` is padding.
    """

    spec: ExpertMLPSpec
    ups: Sequence[Matrix]
    downs: Sequence[Matrix]
    first_expert: int = 0
    own_inner: range | None = None


@dataclass(frozen=True, eq=False)
class UnloadedRecurrent:
    """The op `kind(spec, **tensors)`."""

    kind: type[nn.Module]
    spec: CausalConvSpec | ScanSpec
    tensors: Mapping[str, Tensor]

    def cut(self, indices: Tensor, **sizes: Any) -> "UnloadedRecurrent":
        """With only these of its channels or heads, and so with these `sizes` in its spec."""
        tensors = {name: tensor[..., indices] for name, tensor in self.tensors.items()}
        return UnloadedRecurrent(self.kind, replace(self.spec, **sizes), tensors)


@dataclass(frozen=True, eq=False)
class Deferred:
    """Any other op, which `make` builds from the `WeightLoader`."""

    make: Callable[[Any], nn.Module]
