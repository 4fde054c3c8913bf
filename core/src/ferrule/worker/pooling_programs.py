"""A pooling model's steps for a backend that runs only compiled buckets."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ferrule.backend import (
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


def is_padded(backend: Backend, setup: Setup) -> bool:
    return backend.pads_pooling or isinstance(setup.buffers, Handles)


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
        most = setup.limits.max_num_tokens
        prompts = [shape for shape in self.graphs.buckets().shapes if shape.max_query_len > 1]
        listed = [s for s in prompts if s.num_tokens <= most]
        shapes = (*listed, setup.limits.shape(most))  # a text cannot be split over steps
        self.buckets = Buckets(Shape(*shape[:3], 0, 0) for shape in shapes)
        self._programs: dict[Shape, Program] = {}

    def step_function(self, bucket: Shape) -> StepFunction:
        layout = layout_of(idle := self._idle(bucket))
        return StepFunction(
            function=lambda packed: self._forward(bucket, unpack(layout, packed)),
            upload_size=sum(array.size for array in idle.flat()),
            weights=self._graph.weights,
            state={},
            describe=lambda: f"{self._description}\n{bucket}",
        )

    def compile(self, bucket: Shape) -> None:
        example = self._transfers.upload(self._idle(bucket).flat())
        self._programs[bucket] = self.make_program(self.step_function(bucket), bucket, example)

    def run(self, shape: Shape, *arrays: Ints) -> Callable[[], Floats]:
        """`arrays` are those of `_padded`. A bucket that has not been compiled yet is now."""
        bucket = self.buckets.bucket(shape)
        assert bucket
        if bucket not in self._programs:
            self.compile(bucket)
        packed = self._transfers.upload(self._padded(bucket, *arrays).flat())
        wait = self._transfers.download([self._programs[bucket](packed)["pooled"]])
        is_by_token = self._graph.outputs["pooled"].rows == "tokens"
        return lambda: wait()[0][: shape.num_tokens if is_by_token else shape.num_seqs].copy()

    def _idle(self, bucket: Shape) -> StepInputs[Ints]:
        zero = np.zeros(1, np.int32)
        return self._padded(bucket, zero, zero, zero, np.arange(2, dtype=np.int32), zero)

    def _padded(
        self,
        bucket: Shape,
        token_ids: Ints,
        positions: Ints,
        logit_indices: Ints,
        query_starts: Ints,
        rotary_rows: Ints | None = None,
    ) -> StepInputs[Ints]:
        """Sequences of padding are empty, and tokens of padding belong to none."""
        size, lens = bucket.num_tokens, np.diff(query_starts)
        plan = {
            "query_starts": padded(query_starts, bucket.num_seqs + 1, fill=len(token_ids)),
            "sequence_ids": padded(np.arange(len(lens)).repeat(lens), size, fill=-1),
        }
        fields = {
            "token_ids": padded(token_ids, size),
            "positions": padded(positions, size),
            "logit_indices": padded(logit_indices, bucket.num_seqs),
            "rotary_rows": padded(positions if rotary_rows is None else rotary_rows, size),
            "plan": plan,
        }
        return StepInputs._make(map(fields.get, StepInputs._fields))

    def _forward(self, bucket: Shape, inputs: StepInputs[Tensor]) -> dict[str, Tensor]:
        fields = {name: x for name, x in inputs._asdict().items() if x is not None}
        if self._embeddings is not None:
            fields["embeddings"] = self._embeddings[: bucket.num_tokens]
        batch = Batch(bucket=bucket, caches=(), attention=self._attention, **fields)
        return {"pooled": self._graph(batch)["pooled"].float()}
