"""A model as a list of nodes in single assignment, which runs by itself."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ..batch import Batch
from ..buffers import HOST
from ..ops.opaque import Opaque
from .nodes import Node, Value


class Region(nn.Module):
    """Some consecutive nodes, as a function from its `inputs` to its `outputs`, both by position.

    What `Backend.lower` is offered is one layer of the model. Its cache is among its inputs.
    """

    def __init__(
        self, nodes: Iterable[Node], inputs: Iterable[Value], outputs: Iterable[Value]
    ) -> None:
        super().__init__()
        self.nodes, self.inputs, self.outputs = tuple(nodes), tuple(inputs), tuple(outputs)
        made = [value for node in self.nodes for value in node.outputs]
        slots = {value: slot for slot, value in enumerate((*self.inputs, *made))}
        last_uses = {value: node for node in self.nodes for value in node.outputs + node.inputs}
        self._steps = tuple(
            (
                node,
                tuple(slots[value] for value in node.inputs),
                len(node.outputs) == 1,
                tuple(
                    slots[value]
                    for value in dict.fromkeys(node.inputs + node.outputs)
                    if last_uses[value] is node and value not in self.outputs
                ),
            )
            for node in self.nodes
        )
        self._results = tuple(slots[value] for value in self.outputs)

    @property
    def key(self) -> Hashable:
        """Equal for regions that differ only in their weights' values, so one build serves all."""
        steps = tuple(
            (tuple((w.kind, w.spec, w.formats, w.weight_bytes) for w in node.work), reads)
            for node, reads, _, _ in self._steps
        )
        return steps, tuple((value.width, value.rows) for value in self.inputs), self._results

    def forward(self, *inputs: Any) -> Any:
        """The output, or a tuple of several."""
        results = self.run(list(inputs))
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, values: list[Any], after_each: Callable[[], None] | None = None) -> list[Any]:
        """The outputs, given the inputs. Each value is dropped once its last reader has run."""
        for node, reads, has_one_output, frees in self._steps:
            if has_one_output:
                values.append(node.op(*[values[slot] for slot in reads]))
            else:
                values.extend(node.op(*[values[slot] for slot in reads]))
            for slot in frees:
                values[slot] = None
            if after_each:
                after_each()
        return [values[slot] for slot in self._results]

    def lower_ops(self, lower: Callable[[Any], nn.Module]) -> None:
        """Replace each op, in place, by what `lower` makes of it: a module that acts alike."""
        lowered: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()  # nodes may share
        for node in self.nodes:
            if (kernel := lowered.get(node.op) or lower(node.op)) is not node.op:
                lowered[node.op] = kernel
                node.op, node.kernel = kernel, type(kernel).__name__


class Graph(nn.Module):
    """One rank's model: from a `Batch` to the named outputs.

    Attributes:
        inputs: By the name of their field of `Batch`.
        state: What `Attend` and the recurrent ops write in place, in the order of `Batch.caches`.
        outputs: "logits", [num_seqs, this rank's share of the vocabulary] in the model's dtype or
            float32; or in an earlier stage of a pipeline "hidden", which the next one receives.
            With `Options.routed_experts`, also each `Route`'s output. A worker that drafts has
            further outputs, and further graphs, which take those as their "embeddings". The
            output "stored" is an attention's that nobody reads: only its cache must be written.
        weights: The buffers that its ops hold, LoRA's slots among them.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        *,
        inputs: Mapping[str, Value],
        state: Mapping[str, Value],
        outputs: Mapping[str, Value],
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.nodes = tuple(nodes)
        self.inputs, self.state, self.outputs = dict(inputs), dict(state), dict(outputs)
        self.weights = {} if weights is None else weights
        given = (*self.inputs.values(), *state.values())
        self._whole = Region(self.nodes, given, outputs.values())

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        """The same function, computed by other nodes."""
        return Graph(nodes, **self.signature)

    @property
    def signature(self) -> dict[str, Any]:
        """The keyword arguments that made it."""
        return {name: getattr(self, name) for name in ("inputs", "state", "outputs", "weights")}

    @property
    def key(self) -> Hashable:
        """Before lowering: equal for graphs that differ only in their weights' values."""
        names = *self.inputs, *self.state, *self.outputs, *(node.name for node in self.nodes)
        is_known = not any(isinstance(node.op, Opaque) for node in self.nodes)
        return self._whole.key, names, is_known or uuid4()

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return dict(zip(self.outputs, self._whole.run(self._arguments(batch)), strict=True))

    def profile(self, batch: Batch) -> list[float]:
        """The seconds that each node takes. A graph for an asynchronous device overrides it."""
        if (device := batch.positions.device) != HOST:
            raise NotImplementedError(f"kernels cannot be timed one by one on {device.type}")
        times = [time.perf_counter()]
        self.run(batch, lambda: times.append(time.perf_counter()))
        return [stop - start for start, stop in pairwise(times)]

    def run(self, batch: Batch, after_each: Callable[[], None]) -> None:
        """Run it for the sake of `after_each`, which is called after each node."""
        self._whole.run(self._arguments(batch), after_each)

    def check_deterministic(self) -> None:
        """Raise if an op is left to PyTorch, whose order of summation may follow the batch."""
        if node := next((node for node in self.nodes if not node.kernel), None):
            raise ValueError(
                f"deterministic=True needs a kernel for every op, and {node.work[0].kind} runs in "
                f"PyTorch ({node.refusal}); pass deterministic=False, or use another device"
            )

    def regions(self, key: Callable[[Node], Any] = lambda node: node.layer) -> Iterator[Region]:
        """All nodes, cut wherever `key` changes: by default into layers and what surrounds them."""
        last_reads = {value: i for i, node in enumerate(self.nodes) for value in node.inputs}
        last_reads |= dict.fromkeys(self.outputs.values(), len(self.nodes))
        stop = 0
        for _, run in groupby(self.nodes, key):
            nodes = list(run)
            stop += len(nodes)
            made = dict.fromkeys(value for node in nodes for value in node.outputs)
            read = dict.fromkeys(value for node in nodes for value in node.inputs)
            yield Region(
                nodes,
                [value for value in read if value not in made],
                [value for value in made if last_reads.get(value, 0) >= stop],
            )

    def __str__(self) -> str:
        """A listing, with a line for each node."""
        named = {**self.inputs, **self.state, **self.outputs}
        names = {value: name for name, value in named.items()}

        def listed(values: Sequence[Value]) -> str:
            return ", ".join(
                names.setdefault(value, f"%{len(names) - len(named)}") for value in values
            )

        lines = []
        for node in self.nodes:
            call = f"{node.kernel or type(node.op).__name__}({listed(node.inputs)})"
            notes = (node.name, *(str(work.spec) for work in node.work))
            lines.append("  ".join((f"{listed(node.outputs)} = {call}", *filter(None, notes))))
        return "\n".join(lines)

    def _arguments(self, batch: Batch) -> list[Any]:
        inputs = [batch if name == "batch" else getattr(batch, name) for name in self.inputs]
        return [*inputs, *batch.caches]
