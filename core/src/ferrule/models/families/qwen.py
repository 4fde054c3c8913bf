"""Qwen2 and 2.5: Llama with a QKV bias. Qwen3 has a norm on each head in place of the bias."""

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from .llama import Llama
from .mixture import Mixture
from .windows import qwen_windows, window

_DEFAULTS = Llama.defaults | {"max_position_embeddings": 32_768, "sliding_window": 4096}


class Qwen2(Llama):
    defaults = _DEFAULTS

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias, self.mlp_bias = True, False, False

    def read_windows(self, num_layers: int) -> list[int | None]:
        return qwen_windows(self.config, num_layers)


class Qwen3(Llama):
    defaults = _DEFAULTS | {"head_dim": 128}
    has_head_norms = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.replace(mlp_bias=False))

    def read_windows(self, num_layers: int) -> list[int | None]:
        return qwen_windows(self.config, num_layers)


class Qwen3MoE(Llama):
    """Experts stand for the MLP, in all layers or in some."""

    defaults = _DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8}
    has_head_norms = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.replace(mlp_bias=False))
        size, normalises = (
            config.size("moe_intermediate_size"),
            config.flag("norm_topk_prob", False),
        )
        self.mixture = Mixture(self, size, "normalised" if normalises else "softmax")
        self.sparse_layers = sparse_layers(config, self.num_layers)

    def read_windows(self, num_layers: int) -> list[int | None]:
        slides = self.config.flag("use_sliding_window", False)
        return [window(self.config) if slides else None] * num_layers

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        if layer.index not in self.sparse_layers:
            return super().feed_forward(layer, x)
        return self.mixture(layer.at("mlp"), x)


def sparse_layers(config: ModelConfig, num_layers: int) -> set[int]:
    step, dense = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    return set(range(step - 1, num_layers, step)) - dense
