"""GLM-4.5 to 4.7: DeepSeek's experts after the first layers, and heads of which half rotates."""

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from .llama import Llama
from .mixture import DeepSeekMixture
from .mtp import MTP


class GLM4MoE(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
    }
    has_partial_rotary = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.replace(mlp_bias=False))
        config = self.config
        self.has_head_norms, self.out_bias = config.flag("use_qk_norm", False), False
        self.num_dense_layers = config.number("first_k_dense_replace", 1)
        self.mixture = DeepSeekMixture(self)
        self.leftovers += rf"|model\.layers\.{self.num_layers}\..*"  # its MTP layer

    def build_mtp(self) -> MTP | None:
        return MTP.after_layers(self)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        if layer.index < self.num_dense_layers:
            return super().feed_forward(layer, x)
        return self.mixture.with_shared(layer.at("mlp"), x)
