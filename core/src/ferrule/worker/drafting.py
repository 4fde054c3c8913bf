"""The side graphs of a worker that drafts, and what programs leave on the device for them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Batch, DraftOps, Graph, Setup, Shape, Transfers, padded
from ferrule.backend.buffers import HOST
from ferrule.backend.layout import Ints
from ferrule.models.model import Model

from .inputs import StepInputs
from .protocol import GraphName, Step, replay_bucket
from .threads import on_one_thread

_NONE = np.empty(0, np.int32)


class KeptRows:
    """A row of activations for each row of the sampler, and after those one for each token."""

    def __init__(
        self, setup: Setup, ops: DraftOps, width: int, dtype: torch.dtype, num_tokens: int = 0
    ) -> None:
        self._ops, self._first_token = ops, setup.limits.max_num_seqs + 1
        self.buffer = setup.buffers.zeros((self._first_token + num_tokens, width), dtype)
        self._given_dtype = setup.dtype

    def token_rows(self, num_tokens: int) -> Ints:
        return np.arange(self._first_token, self._first_token + num_tokens, dtype=np.int32)

    @on_one_thread()
    def put(self, rows: Tensor | None, x: Tensor) -> None:
        assert rows is not None
        self._given_dtype = x.dtype  # a backend may compute in float32, whatever its weights are
        self._ops.put_rows(self.buffer, rows, x)

    @on_one_thread()
    def take(self, rows: Tensor | None) -> Tensor:
        assert rows is not None
        return self._ops.take_rows(self.buffer, rows, self._given_dtype)


class SideGraphs:
    """Runs a model's graphs other than the first, inside the runner's programs."""

    def __init__(self, setup: Setup, model: Model, ops: DraftOps) -> None:
        self._setup, self._graphs, outputs = setup, model.side_graphs, model.graph.outputs
        self._model_graph, self._max_replay_len = model.graph, model.max_replay_len
        self.ops = ops
        self.state: dict[str, Tensor] = {}
        if kept := outputs.get("mixer_inputs"):  # exactly, as states are made of them
            self._mixer_inputs = KeptRows(setup, ops, kept.width, torch.float32)
            self.state["mixer_inputs"] = self._mixer_inputs.buffer
        if kept := outputs.get("hidden_states"):
            num_tokens = setup.limits.max_num_tokens
            self._hidden = KeptRows(setup, ops, kept.width, setup.dtype, num_tokens)
            self.state["hidden_states"] = self._hidden.buffer
        if model.draft_token_ids is not None:
            self.state["draft_columns"] = _columns(setup, model.draft_token_ids)

    def following(self, bucket: Shape) -> list[tuple[GraphName, Shape]]:
        """The programs that a bucket needs beside the model's."""
        programs: list[tuple[GraphName, Shape]] = []
        if "replay" in self._graphs and _may_hold_drafts(bucket):
            sizes = self._setup.limits, self._setup.block_size, self._max_replay_len
            programs.append(("replay", replay_bucket(bucket, *sizes)))
        if "drafter" in self._graphs:
            programs += ("drafter", bucket), ("drafter_cache", bucket), ("draft_head", bucket)
        return programs

    def model_graph(self, bucket: Shape) -> Graph:
        """A hybrid gathers its recurrent ops' inputs only where a replay may need them."""
        graph = self._model_graph
        return graph if _may_hold_drafts(bucket) else self._graphs.get("undrafted", graph)

    def indices(self, step: Step) -> tuple[Ints, Ints | None, Ints | None]:
        """`StepInputs.kept_rows`, `source_rows` and `next_token_ids`."""
        bucket, spare_row = step.layout.bucket, self._setup.limits.max_num_seqs
        kept = step.sample_rows if step.kept_rows is None else step.kept_rows
        sources, next_ids = step.source_rows, None
        if "drafter" in self._graphs:
            next_ids = _NONE if step.next_token_ids is None else step.next_token_ids
            if sources is None:  # the model puts its hidden states where the drafter takes them
                sources = self._hidden.token_rows(len(step.token_ids))
        return (
            padded(kept, bucket.num_seqs, fill=spare_row),
            None if sources is None else padded(sources, bucket.num_tokens, fill=spare_row),
            None if next_ids is None else padded(next_ids, bucket.num_tokens),
        )

    def keep(self, outputs: dict[str, Tensor], inputs: StepInputs[Tensor]) -> None:
        """Take out of the model's outputs what is meant for these graphs."""
        if (mixer_inputs := outputs.pop("mixer_inputs", None)) is not None:
            self._mixer_inputs.put(inputs.kept_rows, mixer_inputs)
        if (hidden := outputs.pop("hidden_states", None)) is not None:
            self._hidden.put(inputs.source_rows, hidden)

    def run(self, name: GraphName, batch: Batch, inputs: StepInputs[Tensor]) -> Tensor | None:
        """Returns the draft head's logits, for the target's whole vocabulary."""
        kept = self._mixer_inputs if name == "replay" else self._hidden
        outputs = self._graphs[name](replace(batch, embeddings=kept.take(inputs.source_rows)))
        if name == "drafter":
            kept.put(inputs.kept_rows, outputs["hidden_states"])
        logits = outputs.get("draft_logits")
        if logits is None or (columns := self.state.get("draft_columns")) is None:
            return logits
        with on_one_thread():
            return self.ops.spread_logits(logits, columns[0])


class SideTransfers:
    """Each launch between two steps of the model gets a `Transfers` of its own.

    A backend's may reuse its staging memory as soon as a few steps have been waited for, and nobody
    waits for these.
    """

    def __init__(self, make: Callable[[], Transfers]) -> None:
        self._make, self._num_taken = make, 0
        self._all: list[Transfers] = []

    def take(self) -> Transfers:
        if self._num_taken == len(self._all):
            self._all.append(self._make())
        self._num_taken += 1
        return self._all[self._num_taken - 1]

    def rewind(self) -> None:
        self._num_taken = 0


def _may_hold_drafts(bucket: Shape) -> bool:
    return bucket.max_query_len > 1 and bucket.num_seqs > 1


def drafter_graph(step: Step) -> GraphName:
    """What follows a step that has `next_token_ids`."""
    return "drafter" if step.prepares_guess else "drafter_cache"


def unsampled(step: Step) -> Step:
    """The same step, in which nobody samples."""
    kept_rows = step.sample_rows if step.kept_rows is None else step.kept_rows
    return replace(step, sample_rows=_NONE, targets=_NONE, num_logprobs=_NONE, kept_rows=kept_rows)


def _columns(setup: Setup, token_ids: Tensor) -> Tensor:
    """[1, vocab_size] Each id's place among a drafter's logits, or one past their end."""
    columns = torch.full((1, setup.vocab_size), len(token_ids), dtype=torch.int32, device=HOST)
    columns[0, token_ids] = torch.arange(len(token_ids), dtype=torch.int32, device=HOST)
    buffer = setup.buffers.zeros((1, setup.vocab_size), torch.int32)
    setup.buffers.write(buffer, np.zeros(1, np.int32), columns)
    return buffer
