"""Any decoder that transformers can build. Its parts are imported late, as that takes seconds."""

import re

import torch

from ferrule.backend import Setup
from ferrule.weights.checkpoint import Checkpoint

from ..config import ModelConfig
from ..family import Family, ModelSpec
from ..loader import Loader
from ..recording import Recording
from ..traced import Traced
from .lock import TRANSFORMERS_LOCK
from .refusal import Unfit, refusing

_BEYOND_FLOAT16 = r"gemma[2-9]|vaultgemma|glm4$|plamo2"


class Transformers(Family):
    leftovers = ".*"  # `names` knows which tensors transformers would leave

    def __init__(self, config: ModelConfig) -> None:
        with TRANSFORMERS_LOCK, refusing(config, "a trial of its code"), torch.no_grad():
            source = config.choices.source
            if source and source.gguf:
                raise Unfit("it is in GGUF; leave model_impl out, or use its safetensors")
            super().__init__(config)

            from .code import ModelCode
            from .lengths import check_lengths
            from .names import WeightNames
            from .recorded import Recorded
            from .sketch import Sketch
            from .survey import survey
            from .trace import Untraceable
            from .unrecorded import Unrecorded

            code = ModelCode(config)
            model = code.skeleton(torch.float32)
            names, found = WeightNames(code, model), survey(code, model, Sketch(model))
            model = code.skeleton(torch.float32)  # what a first call caches must be traced too
            self._decoder: Recorded | Unrecorded
            try:
                self._decoder = Recorded(names, model, Sketch(model), found)
                check_lengths(code, found.max_positions)
            except Untraceable as error:
                self._decoder = Unrecorded(config, code, found, str(error))
                self.can_be_captured = self._decoder.habits.can_be_captured
        self.spec = ModelSpec(vocab_size=found.vocab_size, hidden_size=found.hidden_size)
        self.max_positions = found.max_positions
        text_type = code.settings.get_text_config().model_type
        self.fits_float16 = not re.match(_BEYOND_FLOAT16, text_type)

    def check_setup(self, setup: Setup) -> None:
        with refusing(self.config, "loading it"):
            self._decoder.check_setup(setup)

    def record(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Recording:
        with refusing(self.config, "loading it"):
            checkpoint = self._decoder.named(checkpoint, dtype)
        return super().record(checkpoint, dtype)

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        return self._decoder.forward(load)
