"""Qwen2 and Qwen2.5: Llama with a QKV bias, and optional windows in the upper layers."""

from ..config import ModelConfig
from .llama import Llama
from .windows import layer_windows


class Qwen2(Llama):
    defaults = Llama.defaults | {"max_position_embeddings": 32_768, "sliding_window": 4096}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias, self.mlp_bias = True, False, False

    def read_windows(self, num_layers: int) -> list[int | None]:
        if not self.config.flag("use_sliding_window", False):
            return super().read_windows(num_layers)
        first = self.config.number("max_window_layers", 28)
        return layer_windows(self.config, num_layers, lambda index: index >= first)
