"""gpt-oss: attention with sinks and in every other layer a window, and experts with biases.

Their SwiGLU is clamped, sharpened, and adds 1 to what it gates.
"""

from ferrule.backend import ExpertMLPSpec
from ferrule.weights.stored import Matrix

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from .llama import Llama
from .mixture import Mixture, take_experts
from .windows import layer_windows

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_STACKS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")


class GptOss(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "sliding_window": 128,
        "attention_bias": True,
    }

    def __init__(self, config: ModelConfig) -> None:
        rope = config.get("rope_parameters", {} if config.get("rope_scaling") else _YARN)
        super().__init__(config.replace(rope_parameters=rope, hidden_act="silu"))
        self.mixture = Mixture(
            self,
            self.mlp_size,
            "normalised",
            limit=config.number("swiglu_limit", 7.0),
            alpha=config.number("swiglu_alpha", 1.702),
            up_offset=1.0,
            has_bias=True,
        )
        if not self.mixture.experts.alpha:
            raise config.error("swiglu_alpha=0, which must be above 0")

    def read_windows(self, num_layers: int) -> list[int | None]:
        return layer_windows(self.config, num_layers, lambda index: index % 2 == 0)

    def self_attention(self, layer: Loader, x: Traced) -> Traced:
        q, k, v = self.project_qkv(layer, "self_attn", x)
        spec = self.attention_spec(layer.index)
        heads = layer.attend(*self.rotate(layer, q, k), v, spec, sinks="self_attn.sinks")
        return layer.linear(heads, "self_attn.o_proj", x.width, bias=self.out_bias)

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        load, spec = layer.at("mlp"), self.mixture.experts
        shares = self.mixture.shares(load, x, "router")
        return load.experts(x, shares, spec, _take_experts(load.at("experts"), spec))


def _take_experts(load: Loader, spec: ExpertMLPSpec) -> list[tuple[Matrix, Matrix, Matrix]]:
    """In the stacks, a gate's row and its up's are neighbours. GGUF has them apart."""
    if not any(name in load for name in _STACKS):
        return take_experts(load, spec)

    def take(name: str, num_rows: int, width: int) -> list[Matrix]:
        matrices = load.matrices(name, spec.num_experts, num_rows, width, transposed=True)
        biases = load.stored(f"{name}_bias", spec.num_experts, num_rows)
        return [matrix.with_bias(bias) for matrix, bias in zip(matrices, biases, strict=True)]

    fused = take("gate_up_proj", 2 * spec.inner_size, spec.hidden_size)
    gates, ups = zip(*(matrix.deinterleave(2, 1) for matrix in fused), strict=True)
    return list(zip(gates, ups, take("down_proj", spec.hidden_size, spec.inner_size), strict=True))
