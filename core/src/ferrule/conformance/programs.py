"""Running a step with no engine: one upload, the backend's program, and one download."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Backend, Program, Setup, Shape, StepFunction
from ferrule.backend.layout import Ints
from ferrule.backend.step import describe_setup
from ferrule.worker.inputs import StepInputs, layout_of, unpack

Function = Callable[[StepInputs[Tensor]], dict[str, Tensor]]


class Programs:
    """As in the engine, a listed bucket is compiled, and any other shape runs as it is."""

    def __init__(self, backend: Backend, setup: Setup) -> None:
        self._setting = f"{type(backend)}\n{describe_setup(setup)}"
        self.graphs, self.transfers = backend.graphs(setup), backend.transfers(setup)
        self.buckets = self.graphs.buckets()
        self._compiled: dict[Hashable, Program] = {}

    def run(
        self,
        description: str,
        function: Function,
        bucket: Shape,
        inputs: StepInputs[Ints],
        *,
        idle: Callable[[], StepInputs[Ints]],
        weights: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
    ) -> dict[str, NDArray[Any]]:
        """Calls with an equal `description` and bucket share a program.

        `idle` gives inputs that change only the spare block and row, to compile with.
        """
        if bucket not in self.buckets.shapes:
            return self._call(_unpacking(function, inputs), inputs)
        if (description, bucket) not in self._compiled:
            example = idle()
            step = StepFunction(
                function=_unpacking(function, example),
                upload_size=sum(array.size for array in example.flat()),
                weights=weights,
                state=state,
                describe=lambda: repr((self._setting, description, bucket, layout_of(example))),
            )
            if self.buckets.eager:  # the engine too builds kernels before it captures them
                self._call(step, example)
            packed = self.transfers.upload(example.flat())
            self._compiled[description, bucket] = self.graphs.compile(step, bucket, packed)
        return self._call(self._compiled[description, bucket], inputs)

    def reader(self, **buffers: Tensor) -> Callable[[], list[NDArray[Any]]]:
        """A program that gives the buffers' contents in float32, each time that it is called."""
        bucket = min(self.buckets.shapes, default=Shape(1, 1, 1, 1, 1))
        inputs, description = padding_inputs(bucket), f"read {list(buffers)}"

        def function(given: StepInputs[Tensor]) -> dict[str, Tensor]:
            return {name: x.float() + given.token_ids[0] for name, x in buffers.items()}

        how: dict[str, Any] = {"idle": lambda: inputs, "weights": {}, "state": buffers}
        return lambda: list(self.run(description, function, bucket, inputs, **how).values())

    def _call(self, program: Program, inputs: StepInputs[Ints]) -> dict[str, NDArray[Any]]:
        outputs = program(self.transfers.upload(inputs.flat()))
        arrays = self.transfers.download(list(outputs.values()))()
        return dict(zip(outputs, map(np.array, arrays), strict=True))


def padding_inputs(bucket: Shape, **arrays: Any) -> StepInputs[Ints]:
    """`arrays`, and zeros for the inputs that every step has."""
    tokens, rows = np.zeros(bucket.num_tokens, np.int32), np.zeros(bucket.num_seqs, np.int32)
    usual = {"token_ids": tokens, "positions": tokens, "logit_indices": rows, "plan": {}}
    return StepInputs._make(map((usual | arrays).get, StepInputs._fields))


def _unpacking(function: Function, inputs: StepInputs[Ints]) -> Program:
    layout = layout_of(inputs)
    return lambda packed: function(unpack(layout, packed))
