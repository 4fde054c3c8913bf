"""Mixtral: Llama with experts for an MLP, and perhaps a window.

Phi-3.5-MoE is the same with layer norms, biases, longrope, and SparseMixer for a router.
"""

from dataclasses import replace

from ..config import ModelConfig
from ..loader import Loader
from ..traced import Traced
from .llama import Llama
from .mixture import Mixture
from .windows import window

_ROUTERS = ("block_sparse_moe.gate", "mlp.gate", "mlp.router")


class Mixtral(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.get("model_type") != "phimoe":
            self.mixture = Mixture(self, self.mlp_size, "normalised")
            return
        config.require(num_experts_per_tok=2)  # its own code picks two, whatever this says
        jitter = config.number("router_jitter_noise", 0.01)
        self.mixture = Mixture(self, self.mlp_size, "sparse_mixer", jitter)
        self.norm = replace(self.norm, kind="layer")
        self.head_bias = config.flag("lm_head_bias", False)

    def read_windows(self, num_layers: int) -> list[int | None]:
        return [window(self.config)] * num_layers

    def feed_forward(self, layer: Loader, x: Traced) -> Traced:
        name, router = layer.find(_ROUTERS, ".weight").split(".")
        name = layer.find([name, "mlp"], ".experts.gate_up_proj")  # an update may lack the router
        return self.mixture(layer.at(name), x, router)
