"""What one request may cost, and what all may hold together."""

import asyncio
import gc
import itertools
import json
import random
import threading
import time
import tracemalloc
from functools import partial
from unittest.mock import AsyncMock, Mock

import pytest

from ferrule.server.args import ServerArgs
from ferrule.server.budget import Account, Budget, Item, QueueFullError
from ferrule.server.errors import ApiError
from ferrule.server.http.endpoint import Endpoint
from ferrule.server.protocol import ChatBody
from ferrule.server.service import Service
from ferrule.server.tools import read_tools
from ferrule.text.replies.known import PLAIN
from ferrule.text.replies.model_format import ModelFormat
from tests.server.in_process import engine_in_process

pytestmark = [pytest.mark.xdist_group("server_budget"), pytest.mark.timeout(120)]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = {"prompt": "Hi", "max_tokens": 1}
USER = {"role": "user", "content": "Hi"}
MIB = 2**20


@pytest.fixture(scope="module")
def both():
    with engine_in_process() as both:
        yield both


@pytest.fixture
def engine(both):
    yield both[0]
    both[1].after_step = lambda: None
    both[1].runs.set()


@pytest.fixture
def device(both, engine):
    return both[1]


def answer(service, body, path=COMPLETIONS, sink=None):
    return service.answer(path, json.dumps(body).encode(), None, sink)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def call(arguments):
    function = {"name": "tool_0", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}


def test_an_agent_with_200_tools_and_200_000_tokens_is_far_within_the_limits(engine):
    draw, words = random.Random(0), ["open", "the", "file", "and", "read", "it", "again", "now"]

    def text(count):
        return " ".join(draw.choices(words, k=count))

    fields = {f"field_{i}": {"type": "string", "description": text(12)} for i in range(6)}
    tool = {"description": text(40), "parameters": {"type": "object", "properties": fields}}
    turn = [call(json.dumps({"field_0": text(40)})), {"role": "tool", "content": text(360)}]
    body = {
        "messages": [USER, *turn * 400],
        "tools": [{"function": {"name": f"tool_{i}"} | tool} for i in range(200)],
        "tool_choice": "required",
        "max_tokens": 8,
    }
    service = Service(engine, ServerArgs())

    async def main():
        with Account(service.budget) as account:
            reply = await service.answer(CHAT, json.dumps(body).encode(), account=account)
            assert account.total < service.budget.max_request_bytes / 2
            assert service.budget.nbytes < service.budget.max_bytes / 50
        return reply["usage"]

    usage = asyncio.run(main())
    assert usage["prompt_tokens"] > 230_000
    assert usage["completion_tokens"] == 8


LONG = {"prompt": [5] * 2000, "max_tokens": 1}
NESTED = json.loads('{"a":' * 50 + json.dumps([0] * 200_000) + "}" * 50)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (COMPLETIONS, {"prompt": "a" * 10**5, "n": 1000, "echo": True}, "1000 copies of the text"),
        (COMPLETIONS, LONG | {"n": 100, "prompt_logprobs": 20}, "21 logprobs for each prompt"),
        (COMPLETIONS, LONG | {"n": 10_000, "return_token_ids": True}, "prompt's token ids"),
        (COMPLETIONS, {"prompt": "a", "n": 999, "max_tokens": 99, "logprobs": 20}, "999 choices"),
        (COMPLETIONS, {"prompt": "a" * 5 * MIB}, f"{5 * MIB} bytes of prompt"),
        (COMPLETIONS, HI | {"bad_words": ["a" * 1000] * 1000}, "1000 strings of bad_words"),
        (COMPLETIONS, HI | {"stop": "a" * 2 * MIB}, "strings of stop"),
        (CHAT, {"messages": [USER, call("[" + "{}," * 1_000_000 + "0]")]}, "messages and tools"),
        (CHAT, {"messages": [USER], "tools": [NESTED]}, "messages and tools"),
        (
            CHAT,
            {"messages": [USER | {"role": "r" * 10**5}], "add_generation_prompt": False, "n": 999},
            "999 copies",
        ),
    ],
    ids=range(10),
)
def test_a_costly_request_is_refused_before_the_engine_sees_it(engine, path, body, words):
    service, num_steps = Service(engine, ServerArgs()), engine._dispatcher.stats().num_steps
    with pytest.raises(
        ApiError, match=rf"\d+ of them for .*{words}.*--max-request-bytes"
    ) as caught:
        asyncio.run(answer(service, body, path))
    assert caught.value.status == 400
    assert engine._dispatcher.stats().num_steps == num_steps
    assert (service.budget.nbytes, service.budget.num_prompts) == (0, 0)


# As published templates do, these repeat the tools, and scan all messages for each.
REPEATS = "{% for m in messages %}{{ m.content }}{{ tools | tojson }}{% endfor %}"
SCANS = (
    "{% for m in messages %}{% for x in messages if x.no %}{% endfor %}{{ m.content }}{% endfor %}"
)
TURNS = [USER, {"role": "assistant", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": TURNS * 500, "tools": [{"function": {"name": "f" * 10**5}}]}),
        ("/tokenize", {"messages": TURNS * 500, "tools": [{"function": {"name": "f" * 10**5}}]}),
        (
            "/v1/responses",
            {"input": TURNS * 500, "tools": [{"type": "custom", "name": "f" * 10**5}]},
        ),
        ("/v1/messages", {"messages": TURNS * 500, "tools": [{"name": "f" * 10**5}]}),
    ],
    ids=range(4),
)
def test_what_a_template_repeats_is_charged_as_it_is_written(engine, monkeypatch, path, fields):
    monkeypatch.setattr(engine._inputs, "chat_template", REPEATS)
    service = Service(engine, ServerArgs())
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match=r"text that the chat template makes.*-request-bytes"):
            asyncio.run(answer(service, fields | {"max_tokens": 1}, path))
        assert tracemalloc.get_traced_memory()[1] < 30 * MIB  # the whole text has 100 MB
    finally:
        tracemalloc.stop()


def test_a_slow_template_is_charged_and_leaves_the_threads_of_small_requests(engine, monkeypatch):
    monkeypatch.setattr(engine._inputs, "chat_template", SCANS)
    service, ticks, threads = Service(engine, ServerArgs()), itertools.count(), []

    def thread_time():
        threads.append(threading.current_thread().name)
        return next(ticks) / 8

    monkeypatch.setattr("ferrule.server.costs.time", Mock(thread_time=thread_time))
    reply = asyncio.run(answer(service, {"messages": TURNS * 80, "max_tokens": 1}, CHAT))
    assert reply["usage"]["prompt_tokens"] == 160
    assert ["large" in name for name in threads] == [False] * 3 + [True] * 6

    monkeypatch.setattr("ferrule.server.costs.time", Mock(thread_time=lambda: 10 * next(ticks)))
    with pytest.raises(ApiError, match=r"time that the chat template takes.*-request-bytes"):
        asyncio.run(answer(service, {"messages": TURNS * 80, "max_tokens": 1}, CHAT))


def forced(definition, count):
    properties = {f"p{i}": {"$ref": "#/$defs/d"} for i in range(count)}
    function = {"name": "f", "parameters": {"$defs": {"d": definition}, "properties": properties}}
    return {"messages": [USER], "tools": [{"function": function}], "tool_choice": "required"}


DOUBLING = "start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(11)) + 'r11: "a"'
CUSTOM = {"type": "custom", "format": {"type": "grammar", "syntax": "lark", "definition": DOUBLING}}
EXPANDED = "references, patterns and rules"


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, forced({"anyOf": [{"type": "string"}] * 500}, 100), EXPANDED),
        (CHAT, forced({"enum": ["a"] * 3000}, 100), EXPANDED),
        (
            "/v1/responses",
            {"input": "Hi", "tools": [CUSTOM | {"name": f"f{i}"} for i in range(50)]},
            EXPANDED,
        ),
        (COMPLETIONS, HI | {"guided_json": {"not": {"pattern": f"[{'a-b' * 10**4}]"}}}, EXPANDED),
        (
            "/v1/messages",
            {"messages": [USER], "structured_outputs": {"choice": ["a" * 1000] * 300}},
            "bytes of structured_outputs",
        ),
    ],
    ids=range(5),
)
def test_what_a_schema_or_a_grammar_expands_to_is_charged(engine, path, body, words):
    service = Service(
        engine, ServerArgs(max_request_bytes=16 * MIB, tool_call_parser="qwen3_coder")
    )
    with pytest.raises(ApiError, match=rf"{words}.*--max-request-bytes"):
        asyncio.run(answer(service, body | {"max_tokens": 1}, path))


def test_tokens_count_by_the_text_that_they_make(engine):
    service = Service(engine, ServerArgs(max_request_bytes=4 * MIB))
    vocabulary = service.intake.tokenizer.wrapped.get_vocab()
    wide, narrow = vocabulary[max(vocabulary, key=len)], vocabulary["a"]
    for path, field, more in (("/detokenize", "tokens", {}), (COMPLETIONS, "prompt", {"echo": 1})):
        asyncio.run(answer(service, {field: [narrow] * 15_000} | more, path))
        with pytest.raises(ApiError, match="puts in the reply"):
            asyncio.run(answer(service, {field: [wide] * 15_000} | more, path))


def test_json_inside_strings_counts_with_the_rest(engine):
    service, text = Service(engine, ServerArgs(max_json_values=1000)), json.dumps([0] * 600)
    asyncio.run(answer(service, {"messages": [call(text)], "max_tokens": 1}, CHAT))
    for more in ({"messages": [call('"cut'), call(text)] * 2}, {"guided_json": text}):
        with pytest.raises(ApiError, match="--max-json-values"):
            asyncio.run(answer(service, {"messages": [call(text)]} | more, CHAT))


def test_allowed_tools_are_not_searched_one_by_one():
    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    comparisons, tools = [], [{"function": {"name": Name(i)}} for i in range(300)]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[100:]}}
    body = ChatBody(messages=[], tools=tools, tool_choice=choice)
    assert len(read_tools(body, ModelFormat(PLAIN, None)).tools) == 200
    assert len(comparisons) < 600


def test_a_schema_that_takes_too_much_memory_to_compile_is_refused(engine):
    service = Service(engine, ServerArgs(max_request_bytes=64 * MIB))
    branch = {"allOf": [{"$ref": "#/$defs/c"}, {"type": "string"}]}
    schema = {"$defs": {"c": {"const": "x" * 200_000}}, "anyOf": [branch] * 2800}
    with pytest.raises(ApiError, match=f"over {32 * MIB} bytes to compile.*--max-request-bytes"):
        asyncio.run(answer(service, HI | {"guided_json": schema}))
    assert asyncio.run(answer(service, HI | {"guided_regex": "x"}))["choices"][0]["text"] == "x"


def test_a_reply_that_outgrows_its_account_ends_unless_it_is_read_as_it_comes(engine, device):
    service = Service(engine, ServerArgs(max_request_bytes=4 * MIB))
    body = {"prompt": "Hi", "logprobs": 20, "max_tokens": None}
    with pytest.raises(ApiError, match="the new tokens of 1 choices, with 21 logprobs each"):
        asyncio.run(answer(service, body))

    async def stop_reading(_):
        await until(lambda: not engine._dispatcher._streams)

    sink = AsyncMock(begin=stop_reading)
    asyncio.run(answer(service, body | {"stream": True}, sink=sink))
    assert b"--max-request-bytes" in sink.end.call_args.args[0]

    assert asyncio.run(engine.reset_prefix_cache())  # the engine has seen the abort
    device.after_step = device.runs.clear
    sink = AsyncMock(write=AsyncMock(side_effect=lambda _: device.runs.set()))
    asyncio.run(answer(service, body | {"stream": True, "max_tokens": 500}, sink=sink))
    assert b'"finish_reason":"length"' in sink.end.call_args.args[0]


def test_large_requests_fill_the_queue_and_leave_room_for_small_ones(engine, device):
    service = Service(engine, ServerArgs(max_queued_bytes=4 * MIB))
    large = {"prompt": [5] * 5000, "max_tokens": 1, "echo": True, "return_token_ids": True}

    async def enqueue(body):
        count = len(engine._dispatcher._streams)
        task = asyncio.create_task(answer(service, body))
        await until(lambda: task.done() or len(engine._dispatcher._streams) > count)
        return task

    async def main():
        device.runs.clear()
        tasks = [await enqueue(large)]
        while not tasks[-1].done():
            tasks.append(await enqueue(large))
        with pytest.raises(ApiError, match="--max-queued-bytes") as caught:
            tasks.pop().result()
        assert caught.value.status == 429
        tasks.append(await enqueue(HI))
        device.runs.set()
        return await asyncio.gather(*tasks)

    assert len(asyncio.run(main())) > 2
    assert service.budget.nbytes == 0


def test_without_http_a_full_queue_is_waited_for(engine, monkeypatch):
    service = Service(engine, ServerArgs(max_queued_bytes=2 * MIB, max_queued_requests=12))
    submit, held = engine._submit, []

    def note(*args):
        held.append(service.budget.nbytes)
        return submit(*args)

    async def main():
        lengths = [random.Random(i).choice([1, 300, 2500]) for i in range(60)]
        bodies = [{"prompt": [[5] * n] * 2, "max_tokens": 30, "echo": True} for n in lengths]
        replies = await asyncio.gather(*(service.reply(COMPLETIONS, body) for body in bodies))
        assert [reply["usage"]["prompt_tokens"] // 2 for reply in replies] == lengths

    monkeypatch.setattr(engine, "_submit", note)
    asyncio.run(main())
    assert len(held) == 60
    assert MIB < max(held) <= 2 * MIB


def test_new_requests_cannot_end_one_that_runs():
    budget, item = Budget(ServerArgs(max_queued_bytes=1000), 1), Item("it")
    running = Account(budget)
    for nbytes in (500, 250, 125, 62, 31):
        Account(budget).hold(item, nbytes)
    running.grow(item, 500)
    with pytest.raises(QueueFullError):
        Account(budget).hold(item, 1)
    Account(budget).grow(item, 500)
    with pytest.raises(ApiError, match="have grown to 2468 bytes"):
        Account(budget).grow(item, 500)


def test_work_stops_for_a_client_that_has_left(engine, monkeypatch):
    service, prepare = Service(engine, ServerArgs()), engine._inputs.prepare
    calls, has_left = [], threading.Event()

    def prepare_slowly(*args, **options):
        calls.append(None)
        has_left.wait()
        return prepare(*args, **options)

    async def main():
        task = asyncio.create_task(answer(service, {"prompt": ["a"] * 100}))
        await until(lambda: calls)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(engine._inputs, "prepare", prepare_slowly)
    asyncio.run(main())
    has_left.set()
    service._threads.shutdown()
    assert (len(calls), service.budget.nbytes) == (1, 0)


async def post(service, body, *, leaves=None, send=None):
    """Through the ASGI endpoint. The client disconnects once `leaves()` is true."""
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        if messages:
            return messages.pop()
        await until(leaves or bool)
        return {"type": "http.disconnect"}

    async def drop(_):
        pass

    await Endpoint(service, COMPLETIONS)({"type": "http", "headers": []}, receive, send or drop)


def test_a_reply_counts_until_the_client_has_read_it(engine):
    service, pieces = Service(engine, ServerArgs()), []

    async def send(message):
        assert service.budget.nbytes > 2 * MIB
        pieces.append(message.get("body", b""))

    asyncio.run(post(service, {"prompt": "a " * 5000, "echo": True, "n": 200}, send=send))
    assert len(json.loads(b"".join(pieces))["choices"]) == 200
    assert max(map(len, pieces)) < MIB / 2
    assert service.budget.nbytes == 0


@pytest.mark.parametrize(
    "fields",
    [{}, {"n": 0}, {"n": 9000, "echo": True}, {"stream": True}, {"priority": "x"}],
    ids=["left", "bad", "costly", "left a stream", "malformed"],
)
def test_a_request_that_is_gone_holds_nothing_even_before_a_collection(engine, device, fields):
    device.after_step = partial(time.sleep, 0.005)
    service, streams = Service(engine, ServerArgs()), engine._dispatcher._streams
    busy = {"prompt": "a", "n": 8, "max_tokens": None, "stream": True}
    body = {"prompt": "a " * 5000, "allowed_token_ids": list(range(20_000))} | fields

    async def main():
        blocker = asyncio.create_task(post(service, busy))
        await until(lambda: engine._dispatcher.stats().num_running)
        tracemalloc.start()
        for _ in range(4):
            await post(service, body, leaves=lambda: len(streams) > 1)
        await until(lambda: tracemalloc.get_traced_memory()[0] < MIB / 2)
        blocker.cancel()

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()
        tracemalloc.stop()
