"""Mixtral: Llama with experts for an MLP, and perhaps a window."""

from ferrule.backend import Experts

from ..config import ModelConfig
from ..loader import Loader
from .llama import Llama
from .mixture import read_experts, take_experts
from .windows import window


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
        self.experts = read_experts(self, self.mlp_size, "normalised")

    def read_windows(self, num_layers: int) -> list[int | None]:
        return [window(self.config)] * num_layers

    def build_mlp(self, load: Loader, name: str, index: int) -> Experts:
        published = f"{name.removesuffix('.mlp')}.block_sparse_moe"
        router = load.find([f"{published}.gate", f"{name}.gate", f"{name}.router"], ".weight")
        name, spec = router.rpartition(".")[0], self.experts
        return load.experts(
            spec,
            load.matrix(router, spec.num_experts, spec.hidden_size),
            take_experts(load, f"{name}.experts", spec, ("w1", "w3", "w2")),
        )
