"""What a graph is made of."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ..formats.weight import Weight
from ..specs import Spec


@dataclass(eq=False)
class Value:
    """A [num_rows, width] tensor that one node makes, or an input of the graph.

    Attributes:
        width: 0 for what is no matrix of floats: indices, a cache, or the `Batch`.
        rows: Whether it has a row for each token, or only for each of `Batch.logit_indices`.
    """

    width: int = 0
    rows: Literal["tokens", "logits"] = "tokens"


class Work(NamedTuple):
    """What an op of the model was, which stays known once a kernel has taken its weights.

    Attributes:
        kind: The op's class.
        name: Of its tensors in the checkpoint, if it has any.
        weight_bytes: What it held when it was loaded.
    """

    kind: str
    name: str
    spec: Spec
    formats: tuple[str, ...]
    weight_bytes: int

    @classmethod
    def of(cls, op: Any, name: str) -> "Work":
        fields = [
            x for part in op.modules() for x in (*vars(part).values(), *part.parameters(False))
        ]
        held = [x for x in fields if isinstance(x, Tensor | Weight)]
        formats = tuple(x.format for x in held if isinstance(x, Weight))
        return cls(type(op).__name__, name, op.spec, formats, sum(x.nbytes for x in held))


@dataclass(eq=False)
class Node:
    """One call of `op`, which returns a tuple if it has several `outputs`.

    Attributes:
        op: An op, or after lowering any callable.
        layer: The index of the model's layer that it is part of.
        work: The model's ops that it computes: one, or all that a kernel has taken.
        kernel: The name of what the backend runs, or None for the op's reference.
        refusal: Why the backend left the op to its reference, if it said.
    """

    op: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    name: str = ""
    layer: int | None = None
    work: tuple[Work, ...] = field(default=(), repr=False)
    kernel: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if not self.work and isinstance(self.op, nn.Module) and hasattr(self.op, "spec"):
            self.work = (Work.of(self.op, self.name),)

    @property
    def output(self) -> Value:
        (output,) = self.outputs
        return output

    def is_a(self, *kinds: type) -> bool:
        """A subclass may compute anything, so it does not count."""
        return type(self.op) in kinds
