"""From a config to a decoder."""

from ferrule.backend import Decoder, Setup
from ferrule.weights.checkpoint import Checkpoint

from .config import ModelConfig
from .family import Family, Loader
from .gpt_neox import GPTNeoX
from .llama import Llama
from .quantization import FP8_LEFTOVERS
from .qwen2 import Qwen2

_FAMILIES: dict[str, type[Family]] = {"gpt_neox": GPTNeoX, "llama": Llama, "qwen2": Qwen2}


def find_family(config: ModelConfig) -> Family:
    return config.choice("model_type", _FAMILIES)(config)


def load_decoder(family: Family, checkpoint: Checkpoint, setup: Setup) -> Decoder:
    decoder = family.build(Loader(family, checkpoint, setup))
    checkpoint.check_all_taken(but=family.leftovers + f"|{FP8_LEFTOVERS}" * family.is_fp8)
    return decoder
