"""Mistral: Llama with a window, in every layer unless the config lists their types."""

from .llama import Llama
from .windows import layer_windows


class Mistral(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def read_windows(self, num_layers: int) -> list[int | None]:
        return layer_windows(self.config, num_layers, lambda _: True)
