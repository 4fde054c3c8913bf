"""What one program of a drafting worker leaves on the device for another."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ferrule.backend import Batch, Setup, Shape, Transfers
from ferrule.models.model import Model

from .inputs import StepInputs
from .protocol import GraphName, replay_bucket


class KeptRows:
    """A row of activations for each row of the sampler, in a dtype that holds them exactly."""

    def __init__(self, setup: Setup, width: int) -> None:
        self.buffer = setup.buffers.zeros((setup.limits.max_num_seqs + 1, width), torch.float32)
        self._dtype = setup.dtype

    def put(self, rows: Tensor | None, x: Tensor) -> None:
        assert rows is not None
        self._dtype = x.dtype  # a backend may compute in float32, whatever its weights are
        self.buffer.index_copy_(0, rows.long(), x.to(self.buffer.dtype))

    def take(self, rows: Tensor | None) -> Tensor:
        assert rows is not None
        return self.buffer.index_select(0, rows).to(self._dtype)


class SideGraphs:
    """Runs a model's graphs other than the first, inside the runner's programs."""

    def __init__(self, setup: Setup, model: Model) -> None:
        self._setup, self._graphs = setup, model.side_graphs
        self._kept = {
            name: KeptRows(setup, value.width)
            for name, value in model.graph.outputs.items()
            if name == "mixer_inputs"
        }

    @property
    def state(self) -> dict[str, Tensor]:
        return {name: rows.buffer for name, rows in self._kept.items()}

    def following(self, bucket: Shape) -> list[tuple[GraphName, Shape]]:
        """The programs that a step of the model in this bucket may need."""
        if "replay" in self._graphs and _may_hold_drafts(bucket):
            return [("replay", replay_bucket(bucket, self._setup.limits, self._setup.block_size))]
        return []

    def keep(self, outputs: dict[str, Tensor], bucket: Shape, inputs: StepInputs[Tensor]) -> None:
        """Take out of the model's outputs what is meant for these graphs."""
        mixer_inputs = outputs.pop("mixer_inputs", None)
        if mixer_inputs is not None and _may_hold_drafts(bucket):
            self._kept["mixer_inputs"].put(inputs.kept_rows, mixer_inputs)

    def run(self, name: GraphName, batch: Batch, inputs: StepInputs[Tensor]) -> None:
        embeddings = self._kept["mixer_inputs"].take(inputs.source_rows)
        self._graphs[name](replace(batch, embeddings=embeddings))


class SideTransfers:
    """A backend's `Transfers` is made for one step at a time, so each launch between two steps of
    the model has its own.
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
