"""Streams while the engine is silent or dies, and the new protocols in a batch."""

import asyncio
import json
from contextlib import nullcontext
from unittest.mock import AsyncMock

import pytest

from ferrule.cli import main
from ferrule.server.args import ServerArgs
from ferrule.server.service import Service
from tests.protocols.events import read_events
from tests.server.in_process import engine_in_process

pytestmark = [pytest.mark.xdist_group("protocols"), pytest.mark.timeout(120)]

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 3},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
}


@pytest.fixture(scope="module")
def both():
    with engine_in_process() as both:
        yield both


def stream(engine, path, on_write, **fields):
    """The types of the events, and the last one. `on_write` gets the number of writes so far."""
    frames, service = [], Service(engine, ServerArgs())

    async def write(more, *_):
        frames.append(more)
        on_write(len(frames))

    data = json.dumps(BODIES[path] | {"stream": True} | fields).encode()
    asyncio.run(service.answer(path, data, None, AsyncMock(write=write, end=write)))
    assert service.budget.nbytes == 0
    events = read_events(b"".join(frames).decode())
    return [event["type"] for event in events], events[-1]


@pytest.mark.parametrize(
    ("path", "start", "last"),
    [
        (
            "/v1/responses",
            ["response.created", *["response.in_progress"] * 3],
            "response.incomplete",
        ),
        ("/v1/messages", ["message_start", "ping", "ping", "ping"], "message_stop"),
    ],
)
def test_a_request_that_waits_is_kept_alive(both, monkeypatch, path, start, last):
    engine, device = both
    monkeypatch.setattr("ferrule.server.service._KEEP_ALIVE_SECONDS", 0.01)
    device.runs.clear()
    kinds, _ = stream(engine, path, lambda count: count == 3 and device.runs.set())
    assert (kinds[:4], kinds[-1], kinds.count(start[0])) == (start, last, 1)


def test_completions_are_kept_alive_if_asked(both):
    engine, device = both
    service = Service(engine, ServerArgs(sse_keep_alive_interval=0.01))
    sink = AsyncMock(write=AsyncMock(side_effect=lambda _: device.runs.set()))
    device.runs.clear()
    asyncio.run(service.answer("/v1/completions", b'{"prompt": "a", "stream": true}', None, sink))
    assert sink.write.call_args_list[0].args == (b": keep-alive\n\n",)


@pytest.mark.parametrize(
    ("path", "last"), [("/v1/responses", "response.failed"), ("/v1/messages", "error")]
)
def test_an_engine_that_dies_ends_a_stream_in_the_protocols_form(path, last):
    with engine_in_process() as (engine, _):
        limit = next(key for key in BODIES[path] if key.startswith("max"))
        kinds, event = stream(engine, path, lambda _: engine.shutdown(), **{limit: 10**5})
    assert kinds[-1] == last
    assert "shut down" in event.get("response", event)["error"]["message"]


def test_a_batch_takes_every_protocol(both, tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.cli.batch.runner.AsyncLLMEngine", lambda _: nullcontext(both[0]))
    requests = [*BODIES.items(), ("/v1/messages", {"messages": MESSAGES})]
    lines = [{"custom_id": str(i), "url": x, "body": body} for i, (x, body) in enumerate(requests)]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    command = ["run-batch", "-i", str(source), "-o", str(target), "--model", both[0]._args.model]
    for _ in range(2):  # the second resumes
        assert main(command) == 0
        response, message, bad = map(json.loads, target.read_text().splitlines())
        assert response["response"]["body"]["output"][0]["content"][0]["text"] == "!!!"
        assert message["response"]["body"]["content"][0]["text"] == "!!!"
        assert bad["response"]["body"]["error"]["type"] == "invalid_request_error"
        assert bad["error"]["param"] == "max_tokens"
