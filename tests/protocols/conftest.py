import anthropic
import pytest

from tests.support.scripted import save_scripted_model
from tests.support.server import serve

FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    with serve(folder, "--served-model-name", "m", "--api-key", "k3y", *FLAGS, key="k3y") as server:
        yield server


@pytest.fixture(scope="session")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0) as client:
        yield client
