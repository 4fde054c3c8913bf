"""From a config to a decoder."""

from ferrule.backend import Decoder, Setup
from ferrule.weights.checkpoint import Checkpoint

from .config import ModelConfig
from .family import Family, Loader
from .gpt_neox import GPTNeoX
from .llama import Llama
from .qwen2 import Qwen2

_FAMILIES: dict[str, type[Family]] = {"gpt_neox": GPTNeoX, "llama": Llama, "qwen2": Qwen2}


def find_family(config: ModelConfig) -> Family:
    family = config.choice("model_type", _FAMILIES)
    if config.get("quantization_config"):
        raise config.error("a quantization_config, but only unquantised checkpoints are supported")
    return family(config)


def load_decoder(family: Family, checkpoint: Checkpoint, setup: Setup) -> Decoder:
    decoder = family.build(Loader(family, checkpoint, setup))
    checkpoint.check_all_taken(but=family.leftovers)
    return decoder
