"""Multi-token prediction: one more layer in a model's checkpoint, trained to look a token ahead."""

from typing import NamedTuple

from ..drafter import Drafter, Target
from ..loader import Loader
from ..traced import Traced
from .llama import Llama


class Names(NamedTuple):
    """Of its parts, after the prefix that they share."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    final_norm: str


QWEN = Names("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm")
DEEPSEEK = Names("enorm", "hnorm", "eh_proj", "", "shared_head.norm")


class MTP(Drafter):
    """The first such layer makes every guess. It shares the model's embedding and head."""

    advice = "If it has no MTP layer, use the method 'suffix' in speculative_config"

    def __init__(self, family: Llama, scope: str, names: Names, like: int) -> None:
        """Its block is of the same kind as the family's layer with the index `like`."""
        self.prefix, self.source = f"{scope}.", family.config.choices.source
        self._family, self._scope, self._names, self._like = family, scope, names, like

    @classmethod
    def after_layers(cls, family: Llama) -> "MTP | None":
        """DeepSeek's and GLM's, which is saved as one more of the model's layers."""
        if not family.config.number("num_nextn_predict_layers", 1):
            return None
        return cls(family, f"model.layers.{family.num_layers}", DEEPSEEK, family.num_layers - 1)

    def read(self, load: Loader, target: Target) -> Traced:
        return target.last_hidden

    def forward(self, load: Loader, target: Target, token_ids: Traced, hidden: Traced) -> Traced:
        family, names, load = self._family, self._names, load.at(self._scope)
        load.index = self._like
        x = family.normalize(load, names.embedding_norm, load.embed(token_ids, target.embedding))
        x = x.concat(family.normalize(load, names.hidden_norm, hidden))
        x = load.linear(x, names.projection, hidden.width)
        x = family.block(load.at(names.block) if names.block else load, x)
        return family.normalize(load, names.final_norm, x)

    def head(self, load: Loader, target: Target, hidden: Traced) -> Traced:
        return target.head(hidden)
