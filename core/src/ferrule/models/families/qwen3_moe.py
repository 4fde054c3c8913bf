"""Qwen3-MoE: Qwen3 with experts for an MLP, in all of its layers or in some."""

from torch import nn

from ..config import ModelConfig
from ..loader import Loader
from .mixture import read_experts, take_experts
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .windows import window


class Qwen3MoE(Qwen3):
    defaults = Qwen2.defaults | {"num_key_value_heads": 4, "num_experts_per_tok": 8}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        size = config.size("moe_intermediate_size")
        normalises = config.flag("norm_topk_prob", False)
        self.experts = read_experts(self, size, "normalised" if normalises else "softmax")
        self.sparse_step = config.size("decoder_sparse_step", 1)
        self.dense_layers = dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list) or any(type(index) is not int for index in dense):
            raise config.error(f"mlp_only_layers={dense!r}, which must be a list of indices")

    def read_windows(self, num_layers: int) -> list[int | None]:
        slides = self.config.flag("use_sliding_window", False)
        return [window(self.config) if slides else None] * num_layers

    def build_mlp(self, load: Loader, name: str, index: int) -> nn.Module:
        if index in self.dense_layers or (index + 1) % self.sparse_step:
            return super().build_mlp(load, name, index)
        spec = self.experts
        return load.experts(
            spec,
            load.matrix(f"{name}.gate", spec.num_experts, spec.hidden_size),
            take_experts(load, f"{name}.experts", spec, ("gate_proj", "up_proj", "down_proj")),
        )
