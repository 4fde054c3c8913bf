import pytest
import torch

from tests.lora.adapters import save_adapter
from tests.support.tiny_models import save_tiny


@pytest.fixture(autouse=True, scope="module")
def _on_one_thread():
    """The references are tiny, and PyTorch's threads would only wait for each other."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("lora") / "llama", "llama")


@pytest.fixture(scope="session")
def adapters(llama):
    """All have one name. Each is smaller than the one before, whose slot it may take."""
    options = [
        {"r": 16},
        {"r": 5},
        {"r": 2, "target_modules": ["v_proj", "embed_tokens", "lm_head"]},
    ]
    return [
        save_adapter(llama.parent / str(seed) / "a", llama, seed, **each)
        for seed, each in enumerate(options, 1)
    ]
