"""Captured graphs for the steps that are short enough for launches to matter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import Buckets, Graphs, Program, Setup, Shape, StepFunction

from .chip import Launcher, cdiv, power_of_two
from .plan import MAX_CAPTURED_TOKENS
from .tiles import ROW_TILES

_FEW_SEQS = 16


class EagerSteps(Graphs):
    """No graphs: warm-up only builds the kernels."""

    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup)
        self._launch = launch

    def eager_warm_up(self) -> list[Shape]:
        return kernel_shapes(self.setup)

    def num_compilations(self) -> int:
        return self._launch.num_variants


class ReplayedGraphs(EagerSteps, ABC):
    """Kernels read lengths from the upload, so one graph serves every length of context."""

    _num_graphs = 0

    @abstractmethod
    def capture(self, step: Program, example: Tensor) -> tuple[Any, dict[str, Tensor]]:
        """The vendor's graph of `step(example)`, and the outputs that its `replay()` writes."""

    def buckets(self) -> Buckets:
        return Buckets([] if self.setup.options.enforce_eager else shapes(self.setup), eager=True)

    def compile(self, step: StepFunction, bucket: Shape, example: Tensor) -> Program:
        graph, outputs = self.capture(step, example)
        self._num_graphs += 1

        def replay(packed: Tensor) -> dict[str, Tensor]:
            if packed.data_ptr() != example.data_ptr():
                example[: len(packed)].copy_(packed)
            graph.replay()
            return outputs

        return replay

    def num_compilations(self) -> int:
        return self._num_graphs + super().num_compilations()


class CapturedGraphs(ReplayedGraphs):
    """The graphs of `torch.cuda`."""

    retains_logits, needs_first_run = True, False

    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup, launch)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(setup.device)

    def build_ahead(self, dummy_run: Callable[[Shape], None]) -> None:
        def work() -> None:
            for num_tokens in (ROW_TILES[-1] + 1, *ROW_TILES, 1):
                dummy_run(self.setup.limits.shape(num_tokens))

        self._launch.build(work)

    def capture(self, step: Program, example: Tensor) -> tuple[Any, dict[str, Tensor]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # `torch.cuda.graph` would also collect garbage and empty the allocator, each time.
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                outputs = step(example)
            finally:
                graph.capture_end()
        return graph, {name: _borrowed(x) if name == "logits" else x for name, x in outputs.items()}


def _borrowed(tensor: Tensor) -> Tensor:
    """The pool keeps the memory. A reference would keep it from the graphs that follow."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(
        borrowed, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def shapes(setup: Setup) -> list[Shape]:
    """Steps of decodes alone, and steps with prompts, for few rows of logits and for many."""
    limits = setup.limits
    decodes = [limits.shape(n, n, 1) for n in _ladder(1, limits.max_num_seqs, steps=4)]
    return decodes + [
        limits.shape(num_tokens, num_seqs)
        for num_tokens in _ladder(16, min(MAX_CAPTURED_TOKENS, limits.max_num_tokens), steps=2)
        for num_seqs in (_FEW_SEQS, max(num_tokens // 2, ROW_TILES[-1]))
    ]


def kernel_shapes(setup: Setup) -> list[Shape]:
    """Steps that between them use every variant. The largest leads, to shape the allocator."""
    limits = setup.limits
    sizes = [limits.max_num_tokens, ROW_TILES[-1] + 1, *reversed(ROW_TILES), 1]
    return list(dict.fromkeys(map(limits.shape, sizes)))


def _ladder(first: int, last: int, *, steps: int) -> list[int]:
    """Powers of two up to 16, then multiples of 16 that double in so many steps."""
    sizes = [first]
    while (size := sizes[-1]) < last:
        stride = max(power_of_two(size + 1) // (2 * steps), 16)
        sizes.append(2 * size if size < 16 else cdiv(size + 1, stride) * stride)
    return [min(size, last) for size in sizes]
