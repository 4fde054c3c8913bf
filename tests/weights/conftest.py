import pytest
import torch

from ferrule.backend import Options, Setup, StepLimits
from ferrule.models.config import ModelConfig
from ferrule.models.model import load_model
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import open_checkpoint
from ferrule.weights.source import ModelSource
from tests.support.tiny_models import save_quick_llama


@pytest.fixture
def folder(tmp_path):
    return save_quick_llama(tmp_path / "model")


@pytest.fixture
def load():
    """Loads a model as a worker does, and returns all its weights by their place in the decoder."""

    def load(name, load_format="auto"):
        source = ModelSource(str(name))
        family = find_family(ModelConfig.load(source, {}))
        setup = Setup(
            options=Options(),
            device=torch.device("cpu"),
            dtype=torch.float32,
            block_size=16,
            limits=StepLimits(max_num_tokens=16, max_num_seqs=1, max_seq_blocks=1),
            vocab_size=family.spec.vocab_size,
            max_logprobs=0,
            cache_groups=(family.attention[0].cache,),
        )
        decoder = load_model(
            family, open_checkpoint(source, load_format, setup.device), setup
        ).decoder
        modules = decoder.named_modules()
        return {name: module.weight.data for name, module in modules if hasattr(module, "weight")}

    return load
