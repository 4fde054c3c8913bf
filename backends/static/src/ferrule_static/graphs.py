"""A short warm-up list, and programs that run only what they were compiled for."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from ferrule.backend import Buckets, Graphs, Program, Setup, Shape, StepFunction

from .tracer import Trace, Tracer


class Compiler:
    """What the backend's parts know together: whether work may reach the device just now."""

    def __init__(self) -> None:
        self.num_compilations = 0
        self._is_in_program = False

    @contextmanager
    def program(self, expected: Trace | None = None) -> Iterator[Trace]:
        self.num_compilations += expected is None
        self._is_in_program = True
        try:
            with Tracer(expected) as tracer:
                yield tracer.trace
        finally:
            self._is_in_program = False

    def check_step(self, num_tokens: int) -> None:
        """Only memory profiling, which comes before the first compilation, may run uncompiled."""
        if self.num_compilations and not self._is_in_program:
            raise RuntimeError(
                f"a step of {num_tokens} tokens is outside the warm-up list: "
                "it did not go through a compiled program"
            )


class StrictGraphs(Graphs):
    def __init__(self, setup: Setup, compiler: Compiler) -> None:
        super().__init__(setup)
        self._compiler = compiler

    def buckets(self) -> Buckets:
        """Decode buckets and one-prompt buckets, as on chips where the two cannot share a step."""
        limits = self.setup.limits
        contexts = _ladder(4, limits.max_seq_blocks, 8)
        decodes = [(size, size, 1) for size in _ladder(1, limits.max_num_seqs, 8)]
        prompts = [(size, 1, size) for size in _ladder(32, limits.max_num_tokens, 4)]
        mixed = [(32, 32, 32)]  # also lets a step score many prompt tokens
        return Buckets(
            limits.shape(*sizes, blocks)
            for sizes in decodes + prompts + mixed
            for blocks in contexts
        )

    def compile(self, step: StepFunction, bucket: Shape, example: Tensor) -> Program:
        with self._compiler.program() as trace:
            step(example)

        def program(packed: Tensor) -> dict[str, Tensor]:
            if packed.shape != example.shape:
                raise RuntimeError(
                    f"an upload of {len(packed)} values is outside the warm-up list: "
                    f"the bucket of {bucket} takes {len(example)}"
                )
            with self._compiler.program(trace):
                return step(packed)

        return program

    def num_compilations(self) -> int:
        return self._compiler.num_compilations


def _ladder(first: int, last: int, ratio: int) -> list[int]:
    return [last] if first >= last else [first, *_ladder(first * ratio, last, ratio)]
