"""The engine's process, and the channel to it."""

import asyncio
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from ferrule import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from ferrule.cluster import engine_process
from ferrule.cluster.engine_messages import Failure
from ferrule.ipc.channel import Channel
from ferrule.v1.engine.exceptions import EngineDeadError
from tests.support.text import write_tiny_model

TINY = {"device": "cpu", "load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 2}

# It has no `__main__` guard.
PROGRAM = """
import asyncio, sys, threading
import psutil
from ferrule import LLM
assert not {{"fastapi", "uvicorn", "msgspec", "prometheus_client", "yaml"}} & sys.modules.keys()
from ferrule import AsyncEngineArgs, AsyncLLMEngine, SamplingParams, TokensPrompt

async def main():
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=sys.argv[1], **{options}))
    print(psutil.Process().children()[0].pid)
    async for output in engine.generate(TokensPrompt(prompt_token_ids=[5]), SamplingParams(), "id"):
        pass
    {ending}
    return engine

engine = asyncio.run(main())
assert "torch" not in sys.modules and threading.active_count() == 1
"""
FAULTY_ENGINE = """
import sys
from ferrule.cluster import engine_main
from ferrule.scheduling.engine import Engine
from tests.support.simulator import Simulator, make_info

def fail(step):
    if len(worker.steps) == 3:
        raise MemoryError("the device is full")

worker = Simulator(make_info())
worker.before_step = fail
sys.exit(engine_main.main(lambda _: Engine(worker)))
"""


@pytest.mark.parametrize("ending", ["engine.shutdown_background_loop()", "pass"])
def test_nothing_leaks_at_exit(tmp_path, ending):
    script = write_tiny_model(tmp_path) / "script.py"
    script.write_text(PROGRAM.format(options=TINY, ending=ending))
    command = [sys.executable, "-W", "error", script, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("INFO")] == []
    assert not psutil.pid_exists(int(result.stdout))


def test_a_start_up_error_arrives_with_its_type_and_message(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors") as caught:
        AsyncLLMEngine(
            AsyncEngineArgs(write_tiny_model(tmp_path), **TINY | {"load_format": "auto"})
        )
    assert "in weight_files" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match="only JSON data"):
        AsyncLLMEngine(AsyncEngineArgs(tmp_path, hf_overrides={"a": object()}))
    assert psutil.Process().children() == before


def test_an_error_of_any_class_becomes_a_built_in_one():
    class VendorError(RuntimeError):
        pass

    errors = [VendorError("a \ud800"), UnicodeDecodeError("utf-8", b"a", 0, 1, "b"), SystemExit()]
    kinds = [type(Failure.of(error).as_error()) for error in errors]
    assert kinds == [RuntimeError, UnicodeError, RuntimeError]


def test_a_failed_step_ends_every_request_with_its_cause(tmp_path, monkeypatch):
    (write_tiny_model(tmp_path) / "faulty_engine.py").write_text(FAULTY_ENGINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(engine_process, "MAIN_MODULE", "faulty_engine")

    async def ask(engine, request_id):
        with pytest.raises(EngineDeadError, match="MemoryError: the device is full"):
            async for _ in engine.generate([5], SamplingParams(ignore_eos=True), request_id):
                pass

    async def main():
        with AsyncLLMEngine(AsyncEngineArgs(tmp_path, **TINY)) as engine:
            await asyncio.gather(ask(engine, "a"), ask(engine, "b"))
            await ask(engine, "later")
            with pytest.raises(EngineDeadError):
                await engine.check_health()
            assert (engine.errored, engine.is_running) == (True, False)

    asyncio.run(main())


def test_a_channel_never_waits_for_its_reader_and_keeps_the_order():
    messages = [bytes([index]) * 3 ** (index % 14) for index in range(100)]
    near, far = (Channel(end, bytes) for end in socket.socketpair())
    with closing(near), closing(far):
        assert far.receive() == []
        for message in messages:
            near.send(message)
        received = []
        while len(received) < len(messages):
            received += far.receive(wait=True)
        assert received == messages
        near.hang_up()
        with pytest.raises(EOFError):
            far.receive()
