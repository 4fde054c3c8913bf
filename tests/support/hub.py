"""Real models for tests, fetched once."""

import os
from functools import cache
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA_14M = "EleutherAI/pythia-14m"
PYTHIA_160M = "EleutherAI/pythia-160m"

_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


@cache
def model_folder(name):
    """A local folder with the model. The hub is asked only if nothing on this machine has it.

    For a machine with no network, FERRULE_TEST_MODELS names a folder that holds `pythia-14m/`
    and so on.
    """
    if root := os.environ.get("FERRULE_TEST_MODELS"):
        folder = Path(root, name.partition("/")[2])
        if folder.is_dir():
            return folder

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for filename in ("generation_config.json",) * (name == SMOL) + _FILES:
        path = try_to_load_from_cache(name, filename)
        if not isinstance(path, str):
            path = hf_hub_download(name, filename)
    return Path(path).parent
