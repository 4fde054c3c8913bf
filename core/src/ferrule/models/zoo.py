"""From a config to its family."""

from .config import ModelConfig
from .family import Family
from .gpt_neox import GPTNeoX
from .llama import Llama
from .qwen2 import Qwen2

_FAMILIES: dict[str, type[Family]] = {"gpt_neox": GPTNeoX, "llama": Llama, "qwen2": Qwen2}


def find_family(config: ModelConfig) -> Family:
    return config.choice("model_type", _FAMILIES)(config)
