"""LFM2 and its mixture: a short convolution between two gates in most layers, and attention."""

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from .hybrid import mixer_types
from .llama import Llama
from .mixture import Mixture
from .windows import FULL

_CONV = "conv"
_OLD_KEYS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class LFM2(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    final_norm_name = "embedding_norm"

    def __init__(self, config: ModelConfig) -> None:
        renamed = {new: config.get(old) for old, new in _OLD_KEYS.items() if old in config.fields}
        fixed = {"hidden_act": "silu", "attention_bias": False}
        super().__init__(
            config.replace(**renamed, **fixed, rms_norm_eps=config.number("norm_eps", 1e-5))
        )
        config, layers = self.config, range(self.num_layers)
        usual = [FULL if i in config.get("full_attn_idxs", layers) else _CONV for i in layers]
        self.mixers = mixer_types(config, self.num_layers, usual, _CONV)
        self.kernel_size = config.size("conv_L_cache", 3)
        self.conv_bias = config.flag("conv_bias", False)
        self.num_dense_layers: float = self.num_layers
        if config.get("model_type") == "lfm2_moe":
            self.num_dense_layers = config.number("num_dense_layers", 2)
            size, normalises = (
                config.size("moe_intermediate_size"),
                config.flag("norm_topk_prob", True),
            )
            self.mixture = Mixture(self, size, "normalised_sigmoid" if normalises else "sigmoid")
            self.router_bias = "expert_bias" if config.flag("use_expert_bias", True) else None
            self.routed_scale = config.number("routed_scaling_factor", 1.0)
        elif config.flag("block_auto_adjust_ff_dim", True):
            self.mlp_size = _adjusted(config, self.mlp_size)

    def block(self, layer: Loader, x: Traced) -> Traced:
        mixer = self.short_conv if self.mixers[layer.index] == _CONV else self.self_attention
        x = x + mixer(layer, self.normalize(layer, "operator_norm", x))
        return x + self.feed_forward(layer, self.normalize(layer, "ffn_norm", x))

    def short_conv(self, layer: Loader, x: Traced) -> Traced:
        load, width, bias = layer.at("conv"), x.width, self.conv_bias
        before, after, x = load.linear(x, "in_proj", 3 * width, bias=bias).split(*[width] * 3)
        x = after * load.convolve(before * x, "conv", self.kernel_size, bias=bias)
        return load.linear(x, "out_proj", width, bias=bias)

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        q, k, v = self.project_qkv(layer, "self_attn", x)
        q = layer.norm("self_attn.q_layernorm", self.head_norm)(q)
        k = layer.norm("self_attn.k_layernorm", self.head_norm)(k)
        q, k = (layer.rotate(heads, self.rotaries[layer.index]) for heads in (q, k))
        heads = layer.attend(q, k, v, self.attention_spec(layer.index))
        return layer.linear(heads, "self_attn.out_proj", x.width)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        load = layer.at("feed_forward")
        if layer.index >= self.num_dense_layers:
            return self.mixture(load, x, bias=self.router_bias) * self.routed_scale
        gate, up = (load.linear(x, name, self.mlp_size) for name in ("w1", "w3"))
        return load.linear(gate.activate("silu") * up, "w2", x.width)


def _adjusted(config: ModelConfig, size: int) -> int:
    """The MLP's true size, by the rule of the first Llama."""
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" in config.nulls:
        return size
    unit = config.size("block_multiple_of", 256)
    return -(-int(config.number("block_ffn_dim_multiplier", 1.0) * size) // unit) * unit
