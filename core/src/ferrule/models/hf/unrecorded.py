"""Code that cannot be recorded runs whole, with the backend's attention and matmuls."""

import logging
from dataclasses import replace
from functools import partial

import torch

from ferrule.backend import AttentionSpec, Buffers, Handles, Opaque, OpaqueSpec, Setup
from ferrule.backend.buffers import HOST
from ferrule.weights.checkpoint import Checkpoint, ShapesOnly
from ferrule.weights.quantized.methods import find_settings

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from ..unloaded import Deferred
from ..weight_loader import WeightLoader
from .check import check
from .code import ModelCode, PreTrained
from .habits import find_habits
from .lengths import check_lengths
from .matmuls import hand_over
from .paged import PagedLayer, PagedModel
from .refusal import Unfit, refusing
from .survey import Survey

logger = logging.getLogger(__name__)


class Unrecorded:
    def __init__(self, config: ModelConfig, code: ModelCode, survey: Survey, reason: str) -> None:
        self._config, self._code, self._survey, self._reason = config, code, survey, reason
        if find_settings(config.fields, config.choices.source):
            raise self._unfit("its checkpoint must not be quantised")
        self.habits = find_habits(code)

    def check_setup(self, setup: Setup) -> None:
        if setup.options.placement.num_stages > 1:
            raise self._unfit("it cannot be cut into stages; set pipeline_parallel_size to 1")
        if setup.options.num_adapter_slots:
            raise self._unfit("it has no slots for LoRA adapters; merge the adapter into it")
        if setup.options.deterministic:
            raise self._unfit("its sums may depend on the batch; pass deterministic=False")
        if isinstance(setup.buffers, Handles):
            raise self._unfit("it needs a device that PyTorch computes on; use another device")
        check_lengths(self._code, max(self._survey.max_positions, setup.limits.max_num_tokens))

    def named(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Checkpoint:
        return checkpoint  # transformers reads the files itself

    def forward(self, load: Loader) -> Traced:
        recording, specs = load.recording, self._survey.attention
        uses = [layer.add_cache(specs[layer.index]) for layer in load.layers("", len(specs))]
        op = Deferred(partial(self._load, [use.spec for use in uses], load.checkpoint))
        logits = Traced(recording, recording.input("batch")).apply(
            op, width=self._survey.vocab_size
        )
        logits.value.rows = "logits"
        return logits

    def _load(
        self, specs: list[AttentionSpec], checkpoint: Checkpoint, weights: WeightLoader
    ) -> Opaque:
        with refusing(self._config, "loading it"):
            model = self._checked_model(checkpoint, weights.setup)
        hand_over(model, weights, but=self.habits.pried_into)
        partition, layers = weights.partition, []
        place = partition.placement
        for spec, (index, group) in zip(specs, partition.caches.indices.values(), strict=True):
            own = replace(partition.attention(spec), group=group)
            heads = [partition.heads(spec, rank) for rank in range(place.tensor_size)]
            layers.append(PagedLayer(own, index, heads, place.tensor_rank, weights.collectives))
        module = PagedModel(model.to(weights.setup.device), layers)
        return Opaque(OpaqueSpec(name=type(model).__name__, reason=self._reason), module)

    def _checked_model(self, checkpoint: Checkpoint, setup: Setup) -> PreTrained:
        if setup.device.type == "meta":
            return self._code.skeleton(setup.dtype).to(setup.device)
        if isinstance(checkpoint, ShapesOnly):
            model = self._code.random(setup.dtype, checkpoint)
        else:
            model = self._code.pretrained(setup.dtype)
        if setup.options.placement.tensor_size > 1:  # the whole of it may fit only on the host
            setup = replace(setup, buffers=Buffers(HOST))
        error = check(model.to(setup.device), self._survey, setup)
        logger.info(
            "Running %s's own code, which paging changes by %.0e of its logits' spread%s",
            type(model).__name__,
            error,
            "; it waits for values within a step, so no graph is captured"
            * (not self.habits.can_be_captured),
        )
        return model

    def _unfit(self, limit: str) -> Unfit:
        return Unfit(f"its code runs whole, because {self._reason}. So {limit}")
