"""Gemma 2 and 3: norms around attention and the MLP, and a window in most layers.

Gemma 2 caps its scores and logits. Gemma 3 has norms on the heads in their place, and a rotary
table for each type of layer. Its larger models see, and an image's tokens all attend to each other.
"""

from dataclasses import replace

import torch

from ferrule.backend import AttentionSpec, Norm, NormSpec

from ..config import ModelConfig
from ..family import ACTIVATIONS
from ..loader import Loader
from ..rotary import Rotary
from ..traced import Traced
from ..vision import gemma3
from ..vision.config import ImageConfig
from ..vision.loader import TowerLoader
from .llama import WRAPPED_HEAD_NAMES, WRAPPED_PREFIXES, Llama
from .windows import FULL, SLIDING, layer_types, layer_windows

_SCORE_CAP, _LOGIT_CAP = "attn_logit_softcapping", "final_logit_softcapping"
_GEMMA2 = {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    _SCORE_CAP: 50.0,
    _LOGIT_CAP: 30.0,
}
_GEMMA3 = {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6}


class Gemma(Llama):
    defaults = Llama.defaults | {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    fits_float16 = False

    def __init__(self, config: ModelConfig) -> None:
        self.is_gemma3 = self.has_head_norms = config.get("model_type") != "gemma2"
        self.whole_config = config
        if can_see := config.get("model_type") == "gemma3":
            config = self._text_model(config)
        if self.is_gemma3:
            config.require(attn_logit_softcapping=None)  # transformers ignores it, and others obey
        super().__init__(config.with_defaults(_GEMMA3 if self.is_gemma3 else _GEMMA2))
        config = self.config
        self.score_scale = self._positive("query_pre_attn_scalar") ** -0.5
        self.score_cap, self.logit_cap = (
            self._positive(key) if key in config.fields else None
            for key in (_SCORE_CAP, _LOGIT_CAP)
        )
        activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
        self.mlp = replace(self.mlp, activation=activation)
        if self.is_gemma3:  # the published length is the scaled one already
            self.max_positions = config.size("max_position_embeddings")
        if can_see:
            self.expect_images(gemma3.TENSORS)

    def forward(self, load: Loader, token_ids: Traced) -> Traced:
        # Gemma rounds the scale to the model's dtype: in bfloat16, the root of 3584 is 59.75.
        self.embedding_scale = torch.tensor(self.spec.hidden_size**0.5, dtype=load.dtype).item()
        return super().forward(load, token_ids).soft_cap(self.logit_cap)

    def block(self, layer: Loader, x: Traced) -> Traced:
        y = self.self_attention(layer, self.normalize(layer, "input_layernorm", x))
        x = x + self.normalize(layer, "post_attention_layernorm", y)
        y = self.feed_forward(layer, self.normalize(layer, "pre_feedforward_layernorm", x))
        return x + self.normalize(layer, "post_feedforward_layernorm", y)

    def build_norm(self, load: Loader, name: str, spec: NormSpec) -> Norm:
        return load.norm(name, spec, offset=1.0)

    def build_image_encoder(self, load: TowerLoader) -> gemma3.Encoder:
        return gemma3.Encoder(load, ImageConfig.of_gemma3(self.whole_config), self.spec.hidden_size)

    def attention_spec(self, index: int) -> AttentionSpec:
        spec = super().attention_spec(index)
        return replace(spec, cache=replace(spec.cache, sees_ahead=self.takes_images))

    def read_windows(self, num_layers: int) -> list[int | None]:
        return layer_windows(self.config, num_layers, self._slides)

    def read_rotaries(self, num_layers: int, head_dim: int) -> list[Rotary]:
        if not self.is_gemma3:
            return super().read_rotaries(num_layers, head_dim)
        config, given = self.config, self.config.get("rope_parameters", {})
        is_by_type = isinstance(given, dict) and given.keys() <= {FULL, SLIDING}
        by_type = given if is_by_type else {FULL: given}
        local = {"rope_theta": config.number("rope_local_base_freq", 10_000), "rope_scaling": None}
        rotaries = {
            kind: Rotary.from_config(
                config.replace(**fields, rope_parameters=by_type.get(kind)), head_dim
            )
            for kind, fields in ((FULL, {}), (SLIDING, local))
        }
        if any(rotary.switch for rotary in rotaries.values()):
            raise config.error("rope_type='longrope', which this family lacks")
        return [rotaries[kind] for kind in layer_types(config, num_layers, self._slides)]

    def _slides(self, index: int) -> bool:
        period = self.config.size("sliding_window_pattern", 6) if self.is_gemma3 else 2
        return (index + 1) % period != 0

    def _text_model(self, config: ModelConfig) -> ModelConfig:
        self.prefixes, self.head_names = WRAPPED_PREFIXES, WRAPPED_HEAD_NAMES
        self.leftovers += f"|{gemma3.UNUSED}"
        text = config.nested("text_config")
        text.require(final_logit_softcapping=None)  # which transformers ignores in this layout
        return text

    def _positive(self, key: str) -> float:
        if value := self.config.number(key):
            return value
        raise self.config.error(f"{key}=0, which must be above 0")
