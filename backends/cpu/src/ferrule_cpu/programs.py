"""What lowering returns: each run of native kernels is one call."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ferrule.backend import Batch, Graph, Node, Region, Setup, Value

from .attention import CpuAttention
from .builder import Builder, Kernel
from .memory import lazy_zeros
from .packer import Packer, floats
from .pooling import ragged_layout
from .rules import select_kernels


class NativeGraph(Graph):
    """Its nodes are the kernels. Its outputs last until the next step.

    Attributes:
        peak_bytes: What the largest step needs, or None if PyTorch runs some ops.
    """

    def __init__(self, graph: Graph, setup: Setup, packer: Packer) -> None:
        """`graph` is what `select_kernels` made."""
        super().__init__(graph.nodes, **graph.signature)
        inputs, results, calls = {"batch": Value()} | graph.inputs, set(graph.outputs.values()), []
        for region in graph.regions(lambda node: isinstance(node.op, Kernel) or node):
            if isinstance((first := region.nodes[0]).op, Kernel):
                program = _Program(region, setup, packer, results)
                calls.append(Node(program, (inputs["batch"], *region.inputs), region.outputs))
            else:
                op = first.op if first.kernel else partial(_in_dtype, first, setup.dtype)
                calls.append(Node(op, first.inputs, first.outputs))
        self._calls = Graph(calls, inputs=inputs, state=graph.state, outputs=graph.outputs)
        is_native = all(node.kernel for node in graph.nodes)
        self.peak_bytes = _peak_bytes(self._calls, setup) if is_native else None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self._calls(batch)

    def profile(self, batch: Batch) -> list[float]:
        programs = [node.op for node in self._calls.nodes if isinstance(node.op, _Program)]
        for program in programs:
            program.seconds = np.zeros(program.native.num_ops)
        seconds: list[float] = []
        for node, whole in zip(self._calls.nodes, self._calls.profile(batch), strict=True):
            seconds += node.op.take_seconds() if node.op in programs else [whole]
        return seconds


class _Program:
    def __init__(self, region: Region, setup: Setup, packer: Packer, results: set[Value]) -> None:
        builder, limits = Builder(region, packer), setup.limits
        self.native, self._spans, self._outputs = builder.program, builder.spans, region.outputs
        self.seconds: NDArray[np.float64] | None = None
        most = {"tokens": limits.max_num_tokens, "logits": limits.max_num_seqs}
        self.kept = {
            value: lazy_zeros(
                (most[value.rows], value.width), torch.float32, huge_pages=True
            ).numpy()
            for value in results.intersection(region.outputs)
        }
        self._lingers = any(value.rows == "logits" for value in self.kept)  # for the sampler

    def __call__(self, batch: Batch, *inputs: Tensor) -> Any:
        paged = batch.attention if isinstance(batch.attention, CpuAttention) else None
        num_rows = {"tokens": len(batch.token_ids), "logits": len(batch.logit_indices)}
        outputs = [
            self.kept[value][: num_rows[value.rows]]
            if value in self.kept
            else torch.empty(num_rows[value.rows], value.width, dtype=torch.float32).numpy()
            for value in self._outputs
        ]
        self.native.run(
            [*map(floats, inputs), *outputs],
            num_rows["tokens"],
            token_ids=batch.token_ids.numpy(),
            logit_indices=batch.logit_indices.numpy(),
            layout=paged.native_layout(batch) if paged else ragged_layout(batch),
            rotary_rows=_ints(batch.rotary_rows),
            is_embedded=_ints(batch.is_embedded),
            adapter_slots=_ints(batch.adapter_slots),
            linger=self._lingers,
            seconds=self.seconds,
        )
        results = tuple(map(torch.from_numpy, outputs))
        return results if len(results) > 1 else results[0]

    def take_seconds(self) -> list[float]:
        """Of each node in the last run."""
        seconds, self.seconds = self.seconds, None
        assert seconds is not None
        return [float(seconds[span].sum()) for span in self._spans]


class NativeLayer(nn.Module):
    """A matmul or a norm in code that PyTorch runs. Between calls the threads free the cores."""

    def __init__(self, op: nn.Module, widths: tuple[int, int], packer: Packer) -> None:
        super().__init__()
        x, y = map(Value, widths)
        graph = Graph([Node(op, (x,), (y,))], inputs={"x": x}, state={}, outputs={"y": y})
        self._program = Builder(Region(select_kernels(graph).nodes, [x], [y]), packer).program
        self._widths = widths

    def forward(self, x: Tensor) -> Tensor:
        in_width, out_width = self._widths
        rows = floats(x.unflatten(-1, (-1, in_width)).flatten(0, -2))
        output = torch.empty((len(rows), out_width), dtype=torch.float32)
        self._program.run([rows, output.numpy()], len(rows))
        return output.to(x.dtype).view(*x.shape[:-1], x.shape[-1] // in_width * out_width)


def _in_dtype(node: Node, dtype: torch.dtype, *inputs: Any) -> Any:
    """Native code works in float32, and a reference in the dtype of its weights."""
    pairs = zip(inputs, node.inputs, strict=True)
    return node.op(*(x.to(dtype) if value.width else x for x, value in pairs))


def _peak_bytes(calls: Graph, setup: Setup) -> int:
    limits, num_ranks = setup.limits, setup.options.placement.tensor_size
    programs = [node.op for node in calls.nodes if isinstance(node.op, _Program)]
    sizes = limits.max_num_tokens, limits.max_num_seqs
    kept = sum(array.nbytes for program in programs for array in program.kept.values())
    total = kept + max(program.native.workspace_bytes(*sizes) for program in programs)
    # What programs are given is copied. So are the ranks' partial sums or logits, a few times.
    given = max(sum(value.width for value in node.inputs) for node in calls.nodes)
    given_bytes = 4 * limits.max_num_tokens * given
    return total + ((num_ranks + 3) * max(given_bytes, kept) if num_ranks > 1 else given_bytes)


def _ints(tensor: Tensor | None) -> NDArray[np.int32] | None:
    return None if tensor is None else tensor.numpy()
