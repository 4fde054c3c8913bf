"""Writing a region's kernels out as a native program, in as few buffers as will do."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

from ferrule.backend import Node, Region, Value

from . import _native
from .packer import Packer


class Builder:
    """Each node's op is a `Kernel`, which adds to `program` what computes the node.

    A buffer is a number. A value keeps its buffer until its last reader has run.

    Attributes:
        spans: For each node, its operations in the program.
    """

    def __init__(self, region: Region, packer: Packer) -> None:
        self.packer = packer
        self.program = _native.Program(packer.machine, len(region.inputs), len(region.outputs))
        self._external = {x: index for index, x in enumerate(region.inputs + region.outputs)}
        self._buffers: dict[Value, int] = {}
        self._free: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._last_readers = {value: node for node in region.nodes for value in node.inputs}

        ends = [0]
        for self._node in region.nodes:
            self._node.op.emit(self, self._node)
            for value in [x for x in self._buffers if self._is_spent(x)]:
                self._free[value.width, value.rows].append(self._buffers.pop(value))
            ends.append(self.program.num_ops)
        self.spans = [slice(*span) for span in pairwise(ends)]

    def source(self, value: Value) -> int:
        return self._external[value] if value in self._external else self._buffers[value]

    def target(self, value: Value, over: Value | None = None) -> int:
        """The buffer for an output. It is that of the input `over`, if nothing needs that later."""
        if value in self._external:
            return self._external[value]
        if over in self._buffers and self._is_spent(over) and over.width == value.width:
            self._buffers[value] = self._buffers.pop(over)
        elif free := self._free[value.width, value.rows]:
            self._buffers[value] = free.pop()
        else:
            self._buffers[value] = self.program.buffer(value.width, value.rows == "logits")
        return self._buffers[value]

    def scratch(self, width: int) -> int:
        """A buffer for the current node alone."""
        return self.target(Value(width, self._node.outputs[0].rows))

    def writable(self, value: Value) -> int:
        """A buffer that holds an input, and that the current node may overwrite."""
        if value in self._buffers and self._is_spent(value):
            return self._buffers[value]
        self.program.copy(self.source(value), 0, value.width, copy := self.scratch(value.width), 0)
        return copy

    def _is_spent(self, value: Value) -> bool:
        return self._last_readers.get(value, self._node) is self._node


class Kernel:
    """The op of a node that is part of a native program."""

    def __init__(self, emit: Callable[[Builder, Node], None]) -> None:
        self.emit = emit

    def __call__(self, *_: object) -> None:
        raise NotImplementedError("a kernel runs only inside its program")
