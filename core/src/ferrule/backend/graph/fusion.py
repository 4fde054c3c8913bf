"""Giving a graph's ops to a backend's kernels, several at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import nn

from ..ops.adapt import Adapt
from ..ops.attention import Rotary
from ..ops.linear import JoinedLinear, Linear
from ..ops.movement import Concat, Split
from ..ops.norm import Norm
from ..ops.pointwise import Activation, ActivationName, Mul
from .coverage import Coverage
from .editor import Editor
from .graph import Graph
from .nodes import Node, Value


class Projection(NamedTuple):
    """A `Linear` or a `JoinedLinear`, and what follows it alone."""

    linear: Node
    adapt: Node | None
    activation: Node | None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self if node]

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The matmul's input and, with LoRA, the slots."""
        return self.adapt.inputs[1:] if self.adapt else self.linear.inputs

    @property
    def output(self) -> Value:
        return self.nodes[-1].output


class Gating(NamedTuple):
    """`nodes` make `activation(gates) * factors`."""

    nodes: list[Node]
    activation: ActivationName
    gates: Value
    factors: Value


class AttentionChain(NamedTuple):
    """An `Attend`, with the head norms and the rotation that lead to it.

    Attributes:
        qkv: The queries, keys and values side by side. No other node reads it.
        rotary_rows: The second input of `rotary`.
        norms: The queries' and the keys', whose specs differ at most in size; or none. If asked
            for, the values' may follow.
    """

    nodes: list[Node]
    qkv: Value
    norms: tuple[Norm, ...]
    rotary: Rotary | None
    rotary_rows: Value | None


class Fusion(Editor):
    """A graph in the course of lowering.

    An op is *open* while it is within the `coverage` and no kernel has taken it. The methods that
    find nodes find only open ones, so a rule never meets an op that its kernel cannot compute.
    What is still open at the end runs its reference.
    """

    def __init__(self, graph: Graph, coverage: Coverage) -> None:
        super().__init__(graph)
        for node in self.nodes:
            node.refusal = coverage.refusal(node.op)

    def graph(self) -> Graph:
        for node in self.nodes:
            if not node.kernel and not node.refusal:
                node.refusal = "its kernel runs only together with other ops"
        return super().graph()

    def open(self, *kinds: type[nn.Module]) -> Iterator[Node]:
        """Those of these kinds, in order. A node that is fused meanwhile is passed over."""
        return (node for node in list(self.nodes) if self._is_open(node, kinds))

    def before(self, value: Value, *kinds: type[nn.Module]) -> Node | None:
        """The node of these kinds that makes `value`, if that is read only once."""
        node, reader = self.producer(value), self.sole_reader(value)
        is_read_once = reader and reader.inputs.count(value) == 1
        return node if node and is_read_once and self._is_open(node, kinds) else None

    def after(self, value: Value, *kinds: type[nn.Module]) -> Node | None:
        """The node of these kinds that alone reads `value`."""
        node = self.sole_reader(value)
        return node if node and self._is_open(node, kinds) else None

    def following(self, node: Node, *kinds: type[nn.Module]) -> Node | None:
        """The very next node, if it is of these kinds."""
        later = self.nodes[self.nodes.index(node) + 1 :][:1]
        return later[0] if later and self._is_open(later[0], kinds) else None

    def fuse(
        self,
        name: str,
        kernel: Callable[..., Any],
        nodes: Sequence[Node],
        inputs: Sequence[Value] | None = None,
        outputs: Sequence[Value] | None = None,
    ) -> Node:
        """Let `kernel` run in place of the last of `nodes`, and for them all.

        By default it takes the first node's inputs, and gives the last one's outputs.
        """
        fused = Node(
            kernel,
            tuple(nodes[0].inputs if inputs is None else inputs),
            tuple(nodes[-1].outputs if outputs is None else outputs),
            name=next((node.name for node in nodes if node.name), ""),
            layer=nodes[0].layer,
            work=tuple(work for node in nodes for work in node.work),
            kernel=name,
        )
        self.replace(nodes, [fused])
        for node in nodes:
            node.kernel = name
        return fused

    def projection(self, linear: Node) -> Projection:
        adapt = self.after(linear.output, Adapt)
        return Projection(linear, adapt, self.after((adapt or linear).output, Activation))

    def projection_before(self, value: Value) -> Projection | None:
        """The one with no activation that makes `value`, if only one node reads that."""
        adapt = self.before(value, Adapt)
        linear = self.before(adapt.inputs[0] if adapt else value, Linear, JoinedLinear)
        return Projection(linear, adapt, None) if linear else None

    def gating(self, mul: Node) -> Gating | None:
        """If one factor is as wide as the product, and an activation makes it for this alone."""
        for gates, factors in (mul.inputs, mul.inputs[::-1]):
            activation = self.before(gates, Activation)
            if activation and not activation.op.spec.gated and gates.width == mul.output.width:
                name = activation.op.spec.activation
                return Gating([activation, mul], name, activation.inputs[0], factors)
        return None

    def gating_before(self, value: Value) -> Gating | None:
        """The one that makes `value` of equally wide inputs, if only one node reads that."""
        gating = self.gating(mul) if (mul := self.before(value, Mul)) else None
        return gating if gating and gating.factors.width == value.width else None

    def attention(
        self, attend: Node, *, norms_across_heads: bool = False, value_norm: bool = False
    ) -> AttentionChain:
        """Where queries, keys and values do not lie side by side, this adds a `Concat`.

        It takes norms of each head and, if asked, norms of all queries and of all keys, or a
        `value_norm` that is like those of the other heads and has no bias.
        """
        query, key, value, *_ = attend.inputs
        rotaries = self._twins(query, key, Rotary, lambda op: (op.spec, id(op.cos_sin)))
        if rotaries:
            query, key = (node.inputs[0] for node in rotaries)
        norms = self._twins(query, key, Norm, _all_but_size)
        sizes, head_dim = [node.op.spec.size for node in norms], attend.op.spec.head_dim
        is_across = norms_across_heads and sizes == [query.width, key.width]
        has_groups = any(node.op.spec.num_groups > 1 for node in norms)
        if has_groups or (sizes != [head_dim, head_dim] and not is_across):
            norms = []
        if norms:
            query, key = (node.inputs[0] for node in norms)
        if value_norm and norms and not is_across and (third := self.before(value, Norm)):
            biases = third.op.bias, norms[0].op.bias
            if third.op.spec == norms[0].op.spec and all(bias is None for bias in biases):
                norms, (value,) = [*norms, third], third.inputs

        nodes, parts = [*norms, *rotaries, attend], (query, key, value)
        if split := self._whole_split(parts):
            nodes, (qkv,) = [split, *nodes], split.inputs
        else:
            qkv = Value(sum(part.width for part in parts))
            self.insert_before(attend, Node(Concat(), parts, (qkv,), layer=attend.layer))
        rotary, rows = (rotaries[0].op, rotaries[0].inputs[1]) if rotaries else (None, None)
        return AttentionChain(nodes, qkv, tuple(node.op for node in norms), rotary, rows)

    def _twins(
        self, query: Value, key: Value, kind: type[nn.Module], traits: Callable[[Any], object]
    ) -> list[Node]:
        first, second = self.before(query, kind), self.before(key, kind)
        if not first or not second:
            return []
        is_alike = traits(first.op) == traits(second.op) and first.inputs[1:] == second.inputs[1:]
        return [first, second] if is_alike else []

    def _whole_split(self, parts: tuple[Value, ...]) -> Node | None:
        split = self.before(parts[0], Split)
        if not split or split.outputs != parts or not all(map(self.sole_reader, parts)):
            return None
        ends = list(accumulate((part.width for part in parts), initial=0))
        is_whole = (
            split.op.spec.columns == tuple(pairwise(ends)) and split.inputs[0].width == ends[-1]
        )
        return split if is_whole and self.sole_reader(split.inputs[0]) else None

    def _is_open(self, node: Node, kinds: Sequence[type[nn.Module]]) -> bool:
        return node.is_a(*kinds) and not node.kernel and not node.refusal


def _all_but_size(norm: Norm) -> object:
    return replace(norm.spec, size=0), norm.bias is None
