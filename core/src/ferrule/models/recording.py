"""A model's graph as its `forward` describes it: whole, and with no weight read yet."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ferrule.backend import AttentionSpec, Graph, Node, Value


class AttentionUse(NamedTuple):
    spec: AttentionSpec
    layer: int
    cache: Value


class StateUse(NamedTuple):
    layer: int
    states: Value


class DrafterRecording(NamedTuple):
    """`reads` is a value of the model's graph. `token_ids` is `Drafter.token_ids`."""

    reads: Value
    body: Graph
    head: Graph
    token_ids: Tensor | None


@dataclass(eq=False)
class Recording:
    """A graph in the making.

    Attributes:
        layer: The one that is being recorded.
        max_positions: Where the context must end, if windows were dropped.
    """

    name: str
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, Value] = field(default_factory=dict)
    logits: Value = field(default_factory=Value)
    attention: list[AttentionUse] = field(default_factory=list)
    states: list[StateUse] = field(default_factory=list)
    num_layers: int = 0
    layer: int | None = None
    max_positions: int | None = None
    drafter: DrafterRecording | None = None

    @property
    def vocab_size(self) -> int:
        return self.logits.width

    @property
    def caches(self) -> dict[Value, AttentionSpec]:
        """Each once, with the spec of a layer that uses it."""
        return {use.cache: use.spec for use in self.attention}

    def input(self, name: str, width: int = 0) -> Value:
        """The field of `Batch` of that name."""
        return self.inputs.setdefault(name, Value(width))

    def add(self, op: object, inputs: list[Value], *widths: int, name: str = "") -> list[Value]:
        """Append a node, and return its outputs."""
        outputs = [Value(width) for width in widths]
        self.nodes.append(Node(op, tuple(inputs), tuple(outputs), name, self.layer))
        return outputs

    def graph(self, outputs: dict[str, Value] | None = None) -> Graph:
        """By default it gives the logits, and what a drafter reads."""
        if outputs is None:
            outputs = {"logits": self.logits}
            outputs |= {"hidden_states": self.drafter.reads} if self.drafter else {}
        state = {f"cache.{index}": cache for index, cache in enumerate(self.caches)}
        state |= {f"state.{index}": use.states for index, use in enumerate(self.states)}
        return Graph(self.nodes, inputs=self.inputs, state=state, outputs=outputs)
