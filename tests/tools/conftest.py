import asyncio
import socket
from contextlib import asynccontextmanager, closing

import openai
import pytest
import uvicorn

from ferrule import AsyncEngineArgs, AsyncLLMEngine
from ferrule.scheduling.grammar.matchers import Matchers
from ferrule.server.app import make_app
from ferrule.server.args import ServerArgs
from ferrule.server.service import Service
from tests.tools.reciter import save_reciter


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = save_reciter(tmp_path_factory.mktemp("reciter"))
    options = {"device": "cpu", "max_num_seqs": 8, "served_model_name": "m"}
    options["trust_special_tokens"] = True  # a special token in a message is the reciter's cue
    with AsyncLLMEngine(AsyncEngineArgs(str(folder), reasoning_parser="qwen3", **options)) as it:
        yield it


@pytest.fixture(scope="module")
def matchers():
    with closing(Matchers()) as matchers:
        yield matchers


@pytest.fixture
def connect(engine):
    """A client of a server in this process, so that one engine serves every set of flags."""

    @asynccontextmanager
    async def connect(parser):
        args = ServerArgs(tool_call_parser=parser)
        app = make_app(Service(engine, args), [])
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async with openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0) as client:
                    yield client
            finally:
                server.should_exit = True
                await serving

    return connect
