"""Gemma 3: Gemma 2 with norms on the heads, and a rotary table for each type of layer."""

from ..config import ModelConfig
from ..rotary import Rotary
from .gemma2 import Gemma2
from .windows import FULL, SLIDING, layer_types


class Gemma3(Gemma2):
    defaults = Gemma2.defaults | {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    has_head_norms = True

    def __init__(self, config: ModelConfig) -> None:
        config.require(attn_logit_softcapping=None)  # transformers ignores it, and others obey
        super().__init__(config)
        # The published length is the scaled one already, and the sliding layers are not scaled.
        self.max_positions = self.config.size("max_position_embeddings")

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.size("sliding_window_pattern", 6) != 0

    def read_rotaries(self, num_layers: int, head_dim: int) -> list[Rotary]:
        config, given = self.config, self.config.get("rope_parameters", {})
        is_by_type = isinstance(given, dict) and given.keys() <= {FULL, SLIDING}
        by_type = given if is_by_type else {FULL: given}
        fields = {
            FULL: {},
            SLIDING: {
                "rope_theta": config.number("rope_local_base_freq", 10_000),
                "rope_scaling": None,
            },
        }
        rotaries = {
            kind: Rotary.from_config(
                config.replace(**fields[kind], rope_parameters=by_type.get(kind)), head_dim
            )
            for kind in (FULL, SLIDING)
        }
        if any(rotary.switch for rotary in rotaries.values()):
            raise config.error("rope_type='longrope', which this family lacks")
        return [rotaries[kind] for kind in layer_types(config, num_layers, self.slides)]


class Gemma3WithoutTower(Gemma3):
    """The text model of a checkpoint that could also see. It takes no images."""

    prefixes = ("language_model.model.", "model.language_model.", "model.language_model.model.")
    head_names = ("language_model.lm_head", "lm_head")
    leftovers = rf"{Gemma3.leftovers}|(model\.)?(vision_tower|multi_modal_projector)\..*"

    def __init__(self, config: ModelConfig) -> None:
        text = config.nested("text_config")
        text.require(final_logit_softcapping=None)  # which transformers ignores in this layout
        super().__init__(text)
