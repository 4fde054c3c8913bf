"""A small network that guesses a model's next tokens from its hidden states."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from ferrule.backend import Node
from ferrule.weights.checkpoint import Checkpoint, map_files
from ferrule.weights.source import ModelSource
from ferrule.weights.stored import Matrix

from .loader import Loader
from .recording import DrafterRecording, Recording
from .traced import Traced
from .unloaded import UnloadedEmbedding, UnloadedLinear


class Target:
    """What a drafter may read of the recorded model, and the weights that it may share."""

    def __init__(self, recording: Recording) -> None:
        self.num_layers, self.vocab_size = recording.num_layers, recording.vocab_size
        self._recording, self._nodes = recording, list(recording.nodes)
        self._head = self._vocabulary_nodes(UnloadedLinear)[-1]

    @property
    def embedding(self) -> Matrix:
        return self._vocabulary_nodes(UnloadedEmbedding)[0].op.matrix

    @property
    def last_hidden(self) -> Traced:
        """What the head takes: the last layer's output, after the final norm."""
        return Traced(self._recording, self._head.inputs[0])

    def hidden_after(self, num_layers: int) -> Traced:
        """The residual stream: of all that later nodes read, the last value of its width."""
        nodes, width = self._nodes, self.last_hidden.width
        layers = [node.layer for node in nodes]
        if num_layers < self.num_layers:
            cut = layers.index(num_layers)
        else:
            cut = len(layers) - layers[::-1].index(num_layers - 1)
        read = {value for node in nodes[cut:] for value in node.inputs}
        crossing = [
            x for node in nodes[:cut] for x in node.outputs if x in read and x.width == width
        ]
        return Traced(self._recording, crossing[-1])

    def head(self, x: Traced) -> Traced:
        if x.width != self.last_hidden.width:
            raise ValueError(
                f"the drafter has {x.width} channels and no head of its own, and the head of "
                f"{self._recording.name!r} takes {self.last_hidden.width}; choose the model's own"
            )
        op = replace(self._head.op, role="guess")
        return x.apply(op, width=self.vocab_size, name=self._head.name)

    def _vocabulary_nodes(self, kind: type) -> list[Node]:
        nodes = [node for node in self._nodes if node.is_a(kind) and node.op.role == "vocabulary"]
        if not nodes:
            raise ValueError(
                f"{self._recording.name!r} has no plain embedding and head for a drafter to work "
                "with; use the method 'suffix' in speculative_config"
            )
        return nodes


class Drafter(ABC):
    """From the target's hidden states at a token, and the token after it, it guesses the next.

    For each further guess it takes its own hidden state and its last guess. Its methods are
    recorded as a family's `forward` is, and its attention gets a cache beside the target's.
    """

    prefix: str
    """That of the names of its own tensors."""
    source: ModelSource | None
    """The files that hold them."""
    advice: str
    """What to add to an error about them."""

    @abstractmethod
    def read(self, load: Loader, target: Target) -> Traced:
        """Its first hidden state. This becomes a part of the target's graph."""

    @abstractmethod
    def forward(self, load: Loader, target: Target, token_ids: Traced, hidden: Traced) -> Traced:
        """Its next hidden state."""

    @abstractmethod
    def head(self, load: Loader, target: Target, hidden: Traced) -> Traced:
        """The logits of a guess. They end in one matmul."""

    def checkpoint(self, targets: Checkpoint) -> Checkpoint:
        """Where to take its tensors, given where the target's are taken."""
        return targets

    def token_ids(self) -> Tensor | None:
        """The id that each of its logits stands for, if it has a vocabulary of its own."""
        return None

    def saved_tensors(self, load_format: str) -> dict[str, Tensor]:
        """Views of its files."""
        assert self.source
        tensors = map_files(self.source.weight_files(load_format))
        return {name: x for name, x in tensors.items() if name.startswith(self.prefix)}

    def record(self, model: Recording, targets: Checkpoint, dtype: torch.dtype) -> DrafterRecording:
        target, checkpoint = Target(model), self.checkpoint(targets)
        body = Recording(model.name, attention=model.attention, layer=model.num_layers - 1)
        head = Recording(model.name)
        loads = [Loader(each, checkpoint, dtype, has_windows=True) for each in (model, body, head)]
        try:
            first = self.read(loads[0], target)
            given = [Traced(each, each.input("embeddings", first.width)) for each in (body, head)]
            hidden = self.forward(loads[1], target, Traced(body, body.input("token_ids")), given[0])
            logits = self.head(loads[2], target, given[1])
            if checkpoint is not targets:
                checkpoint.check_all_taken(but="")
        except ValueError as error:
            raise ValueError(f"{error}. {self.advice}") from error
        return DrafterRecording(
            reads=first.value,
            body=body.graph({"hidden_states": hidden.value}),
            head=head.graph({"draft_logits": logits.value}),
            token_ids=self.token_ids(),
        )
