"""Mistral: Llama with a window, in every layer unless the config lists their types.

Ministral 3 sharpens its attention as the context grows. Mistral 3 is either, behind a tower.
"""

from ..config import ModelConfig
from ..loader import Loader
from ..rotary import Rotary, SharpenedAngles
from ..traced import Traced
from ..vision import pixtral
from ..vision.loader import TowerLoader
from .llama import WRAPPED_HEAD_NAMES, WRAPPED_PREFIXES, Llama
from .windows import layer_windows

_MINISTRAL = {
    "max_position_embeddings": 262_144,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


class Mistral(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def __init__(self, config: ModelConfig) -> None:
        self.whole_config = config
        if can_see := config.get("model_type") == "mistral3":
            self.prefixes, self.head_names = WRAPPED_PREFIXES, WRAPPED_HEAD_NAMES
            config = config.with_defaults({"tie_word_embeddings": True}).nested("text_config")
        is_ministral = config.get("model_type") == "ministral3"
        super().__init__(config.with_defaults(_MINISTRAL) if is_ministral else config)
        self.query_angles = _sharpened(self.rotaries[0]) if is_ministral else None
        if can_see:
            self.expect_images(pixtral.TENSORS)

    def rotate(self, layer: Loader, query: Traced, key: Traced) -> tuple[Traced, Traced]:
        if not (angles := self.query_angles):
            return super().rotate(layer, query, key)
        return layer.rotate(query, angles), layer.rotate(key, self.rotaries[0])

    def read_windows(self, num_layers: int) -> list[int | None]:
        return layer_windows(self.config, num_layers, lambda _: True)

    def build_image_encoder(self, load: TowerLoader) -> pixtral.Encoder:
        return pixtral.Encoder(load, self.whole_config, self.norm)


def _sharpened(rotary: Rotary) -> SharpenedAngles:
    rope = rotary.parameters
    if rotary.switch:
        raise rope.error("rope_type='longrope', which this family lacks")
    period = rope.size("original_max_position_embeddings")
    return SharpenedAngles(rotary, rope.number("llama_4_scaling_beta"), period)
