"""Qwen3: Qwen2 with a norm on each query and key head in place of the bias."""

from ..config import ModelConfig
from .qwen2 import Qwen2


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}
    has_head_norms = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.qkv_bias = self.out_bias = config.flag("attention_bias", False)
