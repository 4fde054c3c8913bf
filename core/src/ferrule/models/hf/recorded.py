"""A model whose code has become a graph of ops."""

import torch

from ferrule.backend import Setup
from ferrule.weights.checkpoint import Checkpoint, ShapesOnly

from ..loader import Loader
from ..traced import Traced
from .code import PreTrained
from .gate import check_translation
from .names import WeightNames
from .sketch import Sketch
from .survey import Survey
from .trace import Untraceable
from .tracer import trace_model
from .translate import translate


class Recorded:
    def __init__(
        self, names: WeightNames, model: PreTrained, sketch: Sketch, survey: Survey
    ) -> None:
        """Raises `Untraceable`, unless the graph gives the logits of a plain forward pass."""
        self._names, self._survey = names, survey
        try:
            self._trace = trace_model(model, sketch, survey)
            check_translation(model, sketch, survey, self.forward)
        except Untraceable:
            raise
        except Exception as error:  # the model's code may raise anything
            raise Untraceable(f"tracing it failed ({type(error).__name__}: {error})") from error
        self._needed = sketch.taken

    def check_setup(self, setup: Setup) -> None:
        pass

    def named(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Checkpoint:
        """The same tensors, under the names that the model's code gives them."""
        is_any_name_good = isinstance(checkpoint, ShapesOnly)
        return checkpoint if is_any_name_good else self._names.view(checkpoint, dtype, self._needed)

    def forward(self, load: Loader) -> Traced:
        return translate(self._trace, self._survey, load)
