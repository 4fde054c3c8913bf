import os

import pytest

from tests.support.scripted import save_scripted_model
from tests.support.server import serve

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Clients find it as users tell them to: by their own variables."""
    folder = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    with (
        serve(folder, "--served-model-name", "tiny") as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_")):
                patch.delenv(name)
        urls = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none")
        for name, value in (NO_TELEMETRY | urls | keys | {"NO_PROXY": "*"}).items():
            patch.setenv(name, value)
        yield server
