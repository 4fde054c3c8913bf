"""Any decoder that transformers can build. Its parts are imported late, as that takes seconds."""

import logging
import re
from dataclasses import replace

import torch
from torch import nn

from ferrule.backend import DecoderSpec, Setup

from ..config import ModelConfig
from ..family import Family
from ..loader import Loader
from ..partition import Partition
from .lock import TRANSFORMERS_LOCK
from .refusal import Unfit, refusing

logger = logging.getLogger(__name__)

_BEYOND_FLOAT16 = r"gemma[2-9]|vaultgemma|glm4$|plamo2"


class Foreign(Family):
    leftovers = ".*"  # transformers reads the checkpoint, and `ModelCode` checks what it did

    def __init__(self, config: ModelConfig) -> None:
        with TRANSFORMERS_LOCK, refusing(config, "a trial of its code"):
            source = config.choices.source
            if source and source.gguf:
                raise Unfit("it is in GGUF; leave model_impl out, or use its safetensors")
            if config.get("quantization_config"):
                raise Unfit("its checkpoint is quantised; use an unquantised one")

            from .code import ModelCode
            from .survey import survey

            self._code = ModelCode(config)
            self._survey = found = survey(self._code)
        super().__init__(config)
        self.spec = DecoderSpec(vocab_size=found.vocab_size, hidden_size=found.hidden_size)
        self.attention, self.max_positions = found.attention, found.max_positions
        self.fits_float16 = not re.match(_BEYOND_FLOAT16, config.get("model_type"))
        self.can_be_captured = found.can_be_captured

    def build(self, load: Loader) -> nn.Module:
        from .paged import PagedLayer, PagedModel
        from .products import hand_over

        with refusing(self.config, "loading it"):
            self._check_setup(load.setup)
            model = self._load(load)
        hand_over(model, load, but=self._survey.pried_into)

        place = load.setup.options.placement
        ranks = [Partition(self, replace(place, tensor_rank=r)) for r in range(place.tensor_size)]
        layers = [
            PagedLayer(
                spec,
                load.self_attention(index, nn.Identity(), nn.Identity()),
                [rank.heads(spec) for rank in ranks],
                place.tensor_rank,
                load.collectives,
            )
            for index, spec in enumerate(self.attention)
        ]
        return PagedModel(model.to(load.setup.device), layers, ranks[place.tensor_rank].vocabulary)

    def _check_setup(self, setup: Setup) -> None:
        if setup.options.placement.num_stages > 1:
            raise Unfit("its code cannot be cut into stages; set pipeline_parallel_size to 1")
        if setup.options.num_adapter_slots:
            raise Unfit("its code has no slots for LoRA adapters; merge the adapter into it")
        if setup.options.deterministic:
            raise Unfit("PyTorch's sums there may depend on the batch; pass deterministic=False")
        if setup.device.type == "meta" and not self.can_be_captured:
            raise Unfit("its steps depend on its weights' values, so they cannot be planned")

    def _load(self, load: Loader) -> nn.Module:
        from .check import check

        setup = load.setup
        if setup.device.type == "meta":
            return self._code.skeleton(setup.dtype).to(setup.device)
        if self.config.choices.load_format == "dummy":
            model = self._code.random(setup.dtype, load.checkpoint)
        else:
            model = self._code.pretrained(setup.dtype)
        if setup.options.placement.tensor_size > 1:  # the whole of it may fit only on the host
            setup = replace(setup, device=torch.get_default_device())
        error = check(model.to(setup.device), self._survey, setup)
        logger.info(
            "Running %s's own code, which paging changes by %.0e of its logits' spread%s",
            type(model).__name__,
            error,
            "; it waits for values within a step, so no graph is captured"
            * (not self.can_be_captured),
        )
        return model
