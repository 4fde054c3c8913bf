"""Lowers a graph, and steps sequences through it in shuffled blocks, with no engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import (
    SPARE_BLOCK,
    Backend,
    Batch,
    CacheSpec,
    Graph,
    Layout,
    Setup,
    Shape,
    padded,
)
from ferrule.backend.graph.lowering import lower_graph
from ferrule.backend.layout import (
    SPARE_SLOT,
    Ints,
    chunk_layout,
    idle_layout,
    own_state_slots,
    state_table,
)
from ferrule.worker.inputs import StepInputs
from ferrule.worker.pages import Pages

from .check import require
from .programs import Programs, padding_inputs


@dataclass(eq=False, kw_only=True)
class Context:
    """One sequence, with the tokens that it has yet to bring.

    Attributes:
        blocks: [num_groups, num_blocks]
    """

    num_tokens: int
    blocks: Ints
    num_computed: int = 0

    def __len__(self) -> int:
        return self.num_tokens


C = TypeVar("C", bound=Context)
Chunk = tuple[C, int]


class GraphRig(ABC, Generic[C]):
    """The KV layout is the backend's secret, so only the graph's steps reach the caches."""

    def __init__(
        self,
        backend: Backend,
        setup: Setup,
        graph: Graph,
        caches: Sequence[CacheSpec],
        *,
        num_blocks: int,
        is_lowered: bool = True,
        states: Sequence[Tensor] = (),
        shares_blocks: bool = False,
    ) -> None:
        """With `shares_blocks` the groups have one pool, as in the engine."""
        self.setup, self.block_size = setup, setup.block_size
        self.max_len = setup.limits.max_seq_blocks * setup.block_size
        self._description = repr((graph.key, is_lowered))
        self._weights = dict(graph.weights)  # some ops give theirs up as they are lowered
        lower = partial(backend.lower, setup=setup)
        self._graph = lower_graph(graph, lower) if is_lowered else graph
        self.attention = backend.attention(setup)
        self._programs = Programs(backend, setup)
        self._shares_blocks = shares_blocks
        if shares_blocks:
            self.caches = Pages(self.attention, caches).allocate(num_blocks + 1)
        else:
            self.caches = [self.attention.allocate(spec, num_blocks + 1) for spec in caches]
        self.caches += states
        self._state = dict(zip(graph.state, self.caches, strict=True))
        if rows := graph.inputs.get("embeddings"):
            shape = (setup.limits.max_num_tokens, rows.width)
            self._state["embeddings"] = setup.buffers.zeros(shape, setup.dtype)
        self._random = np.random.default_rng(0)
        self._num_blocks = num_blocks
        self.free_all()

    def free_all(self) -> None:
        """Each group hands its blocks out in an order of its own."""
        ids = np.arange(1, self._num_blocks + 1, dtype=np.int32)
        self._free = np.stack([self._random.permutation(ids) for _ in self.setup.cache_groups])
        if self._shares_blocks:
            self._free = self._free[0].reshape(len(self._free), -1)

    def step(self, chunks: Sequence[Chunk[C]], *, verify: bool = True) -> None:
        """Advance each context. Like the scheduler, it splits a step that has no bucket."""
        chunks = [(context, count) for context, count in chunks if count]
        if not chunks:
            return
        counts = [count for _, count in chunks]
        blocks = [-(-(c.num_computed + count) // self.block_size) for c, count in chunks]
        shape = Shape(sum(counts), len(chunks), max(counts), max(blocks), sum(blocks))
        limits = self.setup.limits
        fits = shape.num_tokens <= limits.max_num_tokens and shape.num_seqs <= limits.max_num_seqs
        if fits and (bucket := self._programs.buckets.bucket(shape)):
            self._run(chunks, self._layout(chunks, bucket), verify)
            for context, count in chunks:
                context.num_computed += count
            return
        require(shape.num_tokens > 1, f"no bucket holds a step of {shape}")
        (context, count), half = chunks[0], len(chunks) // 2
        if not half:
            chunks, half = [(context, count // 2), (context, count - count // 2)], 1
        self.step(chunks[:half], verify=verify)
        self.step(chunks[half:], verify=verify)

    @abstractmethod
    def _run(self, chunks: Sequence[Chunk[C]], layout: Layout, verify: bool) -> None:
        """Give the step's inputs to `_output`, and deal with the result."""

    def _take_blocks(self, num_tokens: int) -> Ints:
        count = -(-num_tokens // self.block_size)
        blocks, self._free = self._free[:, :count], self._free[:, count:]
        assert blocks.shape[1] == count
        return blocks

    def _output(
        self,
        layout: Layout,
        embeddings: Tensor | None,
        state_slots: Ints | None = None,
        **arrays: Ints,
    ) -> Tensor:
        """The graph's one output, in float32 on the host. `arrays` are fields of `Batch`."""
        bucket = layout.bucket
        if embeddings is not None:
            rows = np.arange(len(embeddings), dtype=np.int32)
            self.setup.buffers.write(
                self._state["embeddings"], rows, embeddings.to(self.setup.dtype)
            )

        def idle() -> StepInputs[Ints]:
            spare = idle_layout(bucket, self.block_size, len(self.setup.cache_groups))
            zeros = {name: 0 * array for name, array in arrays.items()}
            slots = None if state_slots is None else own_state_slots(spare, SPARE_SLOT)
            return self._inputs(spare, zeros, slots)

        ((name, output),) = self._programs.run(
            self._description,
            partial(self._forward, bucket),
            bucket,
            self._inputs(layout, arrays, state_slots),
            idle=idle,
            weights=self._weights,
            state=self._state,
        ).items()
        value = self._graph.outputs[name]
        wanted = (bucket.num_seqs if value.rows == "logits" else bucket.num_tokens, value.width)
        require(output.shape == wanted, f"the graph's {name} are {output.shape}, not {wanted}")
        return torch.from_numpy(output)

    def _forward(self, bucket: Shape, inputs: StepInputs[Tensor]) -> dict[str, Tensor]:
        fields, embeddings = inputs.batch_fields(), self._state.get("embeddings")
        batch = Batch(
            bucket=bucket,
            embeddings=None if embeddings is None else embeddings[: bucket.num_tokens],
            caches=self.caches,
            attention=self.attention,
            **fields,
        )
        outputs, dtypes = self._graph(batch), {self.setup.dtype, torch.float32}
        for name, x in outputs.items():
            require(x.dtype in dtypes, f"the graph's {name} are {x.dtype}, not {self.setup.dtype}")
        return {name: x.float() for name, x in outputs.items()}

    def _inputs(
        self, layout: Layout, arrays: dict[str, Ints], state_slots: Ints | None
    ) -> StepInputs[Ints]:
        bucket, plan = layout.bucket, self.attention.plan(layout)
        for name, array in plan.items():
            require(array.dtype == np.int32, f"plan[{name!r}] is {array.dtype}, not int32")
        by_token = {
            name: padded(array, bucket.num_tokens, fill=-(name == "adapter_slots"))
            for name, array in (arrays | {"positions": layout.positions}).items()
        }
        last_tokens = padded(layout.query_starts[1:] - 1, bucket.num_seqs)
        table = None if state_slots is None else state_table(layout, state_slots)
        return padding_inputs(
            bucket, **by_token, logit_indices=last_tokens, state_table=table, plan=plan
        )

    def _layout(self, chunks: Sequence[Chunk[C]], bucket: Shape) -> Layout:
        starts = np.array([context.num_computed for context, _ in chunks], np.int32)
        stops = starts + np.array([count for _, count in chunks], np.int32)
        width = -(-int(stops.max()) // self.block_size)
        tables = [
            padded(context.blocks[:, :width], len(context.blocks), width, fill=SPARE_BLOCK)
            for context, _ in chunks
        ]
        return chunk_layout(bucket, self.block_size, starts, stops, np.stack(tables, axis=1))
