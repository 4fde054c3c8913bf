"""A pooling model's steps: padded to a compiled bucket, or as they are if the backend allows."""

import logging
from collections.abc import Callable

import numpy as np
from torch import Tensor

from ferrule._progress import Progress
from ferrule.backend import (
    AheadOfTime,
    Attention,
    Backend,
    Batch,
    Buckets,
    Graph,
    Handles,
    Program,
    Setup,
    Shape,
    StepFunction,
    padded,
)
from ferrule.backend.graph.lowering import lower_graph
from ferrule.backend.layout import Ints
from ferrule.backend.step import describe_setup

from .inputs import StepInputs, layout_of, unpack
from .texts import Floats

logger = logging.getLogger(__name__)


class PoolingPrograms:
    """It takes `graph` apart. Its "embeddings", if it has that input, hold the largest step's."""

    def __init__(
        self, backend: Backend, setup: Setup, graph: Graph, embeddings: Tensor | None = None
    ) -> None:
        self._description = f"{describe_setup(setup)}\n{type(backend)}\n{graph.key}"
        self._graph = lower_graph(graph, lambda part: backend.lower(part, setup))
        self._attention, self._embeddings = Attention(setup), embeddings
        self.graphs, self._transfers = backend.graphs(setup), backend.transfers(setup)
        self.make_program: Callable[[StepFunction, Shape, Tensor], Program] = self.graphs.compile
        most, wanted = setup.limits.max_num_tokens, self.graphs.buckets()
        is_compiled = isinstance(setup.buffers, Handles) or isinstance(self.graphs, AheadOfTime)
        is_eager = not (is_compiled or backend.pads_pooling)
        shapes = [s for s in wanted.shapes if s.max_query_len > 1 and s.num_tokens <= most]
        if not is_eager:
            shapes.append(setup.limits.shape(most))  # a text cannot be split over steps
        elif not wanted.eager:  # its buckets were not asked for, and may be slow to compile
            shapes.clear()
        self.buckets = Buckets((Shape(*shape[:3], 0, 0) for shape in shapes), eager=is_eager)
        self._programs: dict[Shape, Program] = {}

    def step_function(self, bucket: Shape) -> StepFunction:
        layout = layout_of(idle := _idle(bucket))
        return StepFunction(
            function=lambda packed: self._forward(bucket, unpack(layout, packed)),
            upload_size=sum(array.size for array in idle.flat()),
            weights=self._graph.weights,
            state={},
            describe=lambda: f"{self._description}\n{bucket}",
        )

    def compile(self, bucket: Shape) -> None:
        example = self._transfers.upload(_idle(bucket).flat())
        self._programs[bucket] = self.make_program(self.step_function(bucket), bucket, example)

    def compile_all(self, *, show_progress: bool) -> None:
        """Where steps can run as they are, a failure only ends the compiling."""
        shapes = self.buckets.shapes[::-1]
        hidden = not (show_progress and shapes)
        try:
            for bucket in Progress(shapes, "Warming up", unit="bucket", disable=hidden):
                self.compile(bucket)
        except Exception as error:
            if not self.buckets.eager:
                raise
            logger.warning("Short steps will run uncompiled, and so slower: %r", error)
            self.buckets = Buckets(self._programs, eager=True)

    def run(self, shape: Shape, *arrays: Ints) -> Callable[[], Floats]:
        """`arrays` are those of `_inputs`. A bucket that has not been compiled yet is now."""
        bucket = self.buckets.bucket(shape)
        assert bucket
        if bucket not in self._programs and not self.buckets.eager:
            self.compile(bucket)
        inputs = _inputs(*arrays)
        if program := self._programs.get(bucket):
            outputs = program(self._transfers.upload(_padded(bucket, inputs).flat()))
        else:
            packed = self._transfers.upload(inputs.flat())
            outputs = self._forward(shape, unpack(layout_of(inputs), packed))
        wait = self._transfers.download([outputs["pooled"]])
        is_by_token = self._graph.outputs["pooled"].rows == "tokens"
        return lambda: wait()[0][: shape.num_tokens if is_by_token else shape.num_seqs].copy()

    def _forward(self, bucket: Shape, inputs: StepInputs[Tensor]) -> dict[str, Tensor]:
        fields = {name: x for name, x in inputs._asdict().items() if x is not None}
        if self._embeddings is not None:
            fields["embeddings"] = self._embeddings[: bucket.num_tokens]
        batch = Batch(bucket=bucket, caches=(), attention=self._attention, **fields)
        return {"pooled": self._graph(batch)["pooled"].float()}


def _inputs(
    token_ids: Ints,
    positions: Ints,
    logit_indices: Ints,
    query_starts: Ints,
    rotary_rows: Ints | None = None,
) -> StepInputs[Ints]:
    fields = {
        "token_ids": token_ids,
        "positions": positions,
        "logit_indices": logit_indices,
        "rotary_rows": rotary_rows,
        "plan": {"query_starts": query_starts},
    }
    return StepInputs._make(map(fields.get, StepInputs._fields))


def _padded(bucket: Shape, inputs: StepInputs[Ints]) -> StepInputs[Ints]:
    """Sequences of padding are empty, and tokens of padding belong to none."""
    size, starts, rotary_rows = bucket.num_tokens, inputs.plan["query_starts"], inputs.rotary_rows
    lens = np.diff(starts)
    return inputs._replace(
        token_ids=padded(inputs.token_ids, size),
        positions=padded(inputs.positions, size),
        logit_indices=padded(inputs.logit_indices, bucket.num_seqs),
        rotary_rows=padded(inputs.positions if rotary_rows is None else rotary_rows, size),
        plan={
            "query_starts": padded(starts, bucket.num_seqs + 1, fill=len(inputs.token_ids)),
            "sequence_ids": padded(np.arange(len(lens)).repeat(lens), size, fill=-1),
        },
    )


def _idle(bucket: Shape) -> StepInputs[Ints]:
    zero = np.zeros(1, np.int32)
    return _padded(bucket, _inputs(zero, zero, zero, np.arange(2, dtype=np.int32)))
