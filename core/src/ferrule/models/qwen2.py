"""Qwen2 and Qwen2.5: Llama with a QKV bias, and optional windows in the upper layers."""

from .config import ModelConfig
from .llama import Llama

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Qwen2(Llama):
    default_max_positions = 32_768

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias, self.mlp_bias = True, False, False

    def windows(self, num_layers: int) -> list[int | None]:
        config = self.config
        if not config.flag("use_sliding_window", False) or "sliding_window" in config.nulls:
            return super().windows(num_layers)
        first = config.number("max_window_layers", 28)
        kinds = config.get("layer_types") or [
            _FULL if index < first else _SLIDING for index in range(num_layers)
        ]
        is_whole = isinstance(kinds, list) and len(kinds) == num_layers
        if not is_whole or any(kind not in (_FULL, _SLIDING) for kind in kinds):
            raise config.error(f"layer_types={kinds}: need {num_layers} of {_FULL} or {_SLIDING}")
        return [config.size("sliding_window", 4096) if k == _SLIDING else None for k in kinds]
