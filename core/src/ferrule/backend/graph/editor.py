"""Rewriting a graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .graph import Graph
from .nodes import Node, Value


class Editor:
    """A graph's nodes, with each value's producer and readers kept up to date as they change."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.inputs, self.state = dict(graph.inputs), dict(graph.state)
        self.outputs, self.weights = dict(graph.outputs), graph.weights
        self._producers: dict[Value, Node] = {}
        self._readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self._link(node)

    def graph(self) -> Graph:
        return Graph(
            self.nodes,
            inputs=self.inputs,
            state=self.state,
            outputs=self.outputs,
            weights=self.weights,
        )

    def input(self, name: str) -> Value:
        """The graph's input of that name, which is added if need be."""
        return self.inputs.setdefault(name, Value())

    def producer(self, value: Value) -> Node | None:
        return self._producers.get(value)

    def readers(self, value: Value) -> list[Node]:
        """Each once."""
        return list(dict.fromkeys(self._readers[value]))

    def sole_reader(self, value: Value) -> Node | None:
        """The one node that reads it, unless it is an output too."""
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and value not in self.outputs.values() else None

    def is_dead_after(self, value: Value, node: Node) -> bool:
        """Whether `node` may overwrite it: a node made it, and nothing reads it later."""
        if value not in self._producers or value in self.outputs.values():
            return False
        at = self.nodes.index(node)
        return all(self.nodes.index(reader) <= at for reader in self._readers[value])

    def replace(self, old: Sequence[Node], new: Iterable[Node], *, at: Node | None = None) -> None:
        """Put `new` where `at` stands, by default the last of `old`, and take `old` out."""
        index = self.nodes.index(at) if at else max(map(self.nodes.index, old))
        self.nodes[index:index] = new = list(new)
        for node in old:
            self.nodes.remove(node)
            self._unlink(node)
        for node in new:
            self._link(node)

    def insert_before(self, node: Node, *new: Node) -> None:
        self.replace([], new, at=node)

    def insert_after(self, node: Node, *new: Node) -> None:
        index = self.nodes.index(node) + 1
        self.nodes[index:index] = new
        for each in new:
            self._link(each)

    def append_to(self, node: Node, op: object, *inputs: Value) -> Node:
        """Pass `node`'s output through `op`, with more `inputs`, before any reader gets it."""
        output = node.output
        between = Value(output.width, output.rows)
        self.rewire(node, outputs=(between,))
        added = Node(op, (between, *inputs), (output,), layer=node.layer)
        self.insert_after(node, added)
        return added

    def rewire(
        self,
        node: Node,
        *,
        inputs: Iterable[Value] | None = None,
        outputs: Iterable[Value] | None = None,
    ) -> None:
        self._unlink(node)
        node.inputs = node.inputs if inputs is None else tuple(inputs)
        node.outputs = node.outputs if outputs is None else tuple(outputs)
        self._link(node)

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """`nodes`, and all that they depend on."""
        found = set(nodes)
        for node in reversed(self.nodes):
            if node in found:
                found.update(filter(None, map(self.producer, node.inputs)))
        return found

    def drop_unread(self) -> None:
        """Take out the nodes that no output depends on."""
        needed = self.ancestors(filter(None, map(self.producer, self.outputs.values())))
        for node in self.nodes:
            if node not in needed:
                self._unlink(node)
        self.nodes = [node for node in self.nodes if node in needed]

    def _link(self, node: Node) -> None:
        self._producers.update(dict.fromkeys(node.outputs, node))
        for value in node.inputs:
            self._readers[value].append(node)

    def _unlink(self, node: Node) -> None:
        for value in node.outputs:
            del self._producers[value]
        for value in node.inputs:
            self._readers[value].remove(node)
