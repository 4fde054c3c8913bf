import pytest
import torch

from ferrule.backend import Backend, Options, Weight
from ferrule.models.config import ModelConfig
from ferrule.models.model import load_model
from ferrule.models.zoo import find_family
from ferrule.weights.checkpoint import open_checkpoint
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.resolve import resolve
from tests.support.tiny_models import save_quick_llama


@pytest.fixture
def folder(tmp_path):
    return save_quick_llama(tmp_path / "model")


@pytest.fixture
def load():
    """Loads a model as a worker does, and returns all its weights by their nodes' names."""

    def load(name, load_format="auto"):
        source = ModelSource(str(name))
        family = find_family(ModelConfig.load(source, {}))
        backend = Backend(Options())
        backend.device = torch.device("cpu")
        setup = resolve(WorkerConfig(source=source, dtype="float32"), family, "", backend).setup
        checkpoint = open_checkpoint(source, load_format, setup.device)
        nodes = load_model(family, checkpoint, backend, setup).graph.nodes
        weights = {node.name: node.op.weight for node in nodes if hasattr(node.op, "weight")}
        return {name: x.data if isinstance(x, Weight) else x for name, x in weights.items()}

    return load
