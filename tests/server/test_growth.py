"""How a request's cost grows with each field and each pair, by lines run and bytes allocated."""

import asyncio
import gc
import itertools
import json
import random
import sys
import threading
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule.server.args import ServerArgs
from ferrule.server.budget import Account
from ferrule.server.service import Service
from tests.server.in_process import engine_in_process

pytestmark = pytest.mark.xdist_group("server_growth")

SHARED = {
    "n": 2,
    "max_tokens": 4,
    "logprobs": 2,
    "stop": 3,
    "stop_length": 20,
    "bad_words": 6,
    "bad_word_length": 3,
    "stop_token_ids": 300,
    "allowed_token_ids": 1000,
    "logit_bias": 200,
    "cache_salt": 5000,
    "metadata": 300,
}
USUAL = {
    "/v1/completions": SHARED | {"prompts": 2, "prompt_length": 6, "schema": 20},
    "/v1/chat/completions": SHARED | {"messages": 4, "text": 50, "arguments": 30, "tools": 8},
    "/v1/responses": {"messages": 4, "text": 50, "arguments": 300, "tools": 8, "max_tokens": 4},
    "/v1/messages": {"messages": 4, "text": 50, "arguments": 300, "tools": 8, "max_tokens": 4},
}
# Any two of a group multiply what was sent, or what must come back. All others can only add up.
PRODUCTS = [
    {"prompts", "n", "max_tokens", "logprobs"},
    {"prompts", "n", "prompt_length", "logprobs"},
    {"stop", "stop_length"},
    {"bad_words", "bad_word_length"},
    {"messages", "text"},
    {"messages", "arguments"},
]
BYSTANDER = b'{"prompt": "Hi", "max_tokens": 1}'


def make_body(path, sizes):
    """The device draws "!", so each stop string and bad word is always partly matched."""
    draw = random.Random(0)

    def words(count):
        return " ".join(draw.choices(["one", "two", "red", "sea", "old", "map"], k=count))

    def schema(count):
        fields = {f"f{i}": {"type": "string", "description": words(20)} for i in range(count)}
        return {"type": "object", "properties": fields}

    if "n" not in sizes:
        return agent_body(path, sizes, words, schema)
    body = {
        "n": sizes["n"],
        "max_tokens": sizes["max_tokens"],
        "stop": [f"!!!{i:02}".ljust(sizes["stop_length"], "x") for i in range(sizes["stop"])],
        "bad_words": [
            f"!{i:02} {words(sizes['bad_word_length'])}" for i in range(sizes["bad_words"])
        ],
        "stop_token_ids": list(range(20_000, 20_000 + sizes["stop_token_ids"])),
        "allowed_token_ids": list(range(sizes["allowed_token_ids"])),
        "logit_bias": {str(1000 + i): 0.5 for i in range(sizes["logit_bias"])},
        "cache_salt": "s" * sizes["cache_salt"],
        "metadata": [[i] for i in range(sizes["metadata"])],
    }
    if "prompts" in sizes:
        prompts = [words(sizes["prompt_length"]) for _ in range(sizes["prompts"])]
        scoring = {"echo": True, "logprobs": sizes["logprobs"]}
        return body | scoring | {"prompt": prompts, "guided_json": schema(sizes["schema"])}
    arguments = json.dumps({"ids": list(range(sizes["arguments"]))})
    calls = [{"id": "a", "function": {"name": "t0", "arguments": arguments}}]
    message = {"role": "assistant", "content": words(sizes["text"]), "tool_calls": calls}
    tools = [
        {"function": {"name": f"t{i}", "parameters": schema(2)}} for i in range(sizes["tools"])
    ]
    return body | {
        "messages": [message] * sizes["messages"],
        "logprobs": True,
        "top_logprobs": sizes["logprobs"],
        "tools": tools,
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": tools},
        },
    }


def agent_body(path, sizes, words, schema):
    names, arguments = [f"t{i}" for i in range(sizes["tools"])], list(range(sizes["arguments"]))
    if path == "/v1/responses":
        tools = [{"type": "function", "name": name, "parameters": schema(2)} for name in names]
        call = {"type": "function_call", "call_id": "a", "namespace": "n", "name": "t0"}
        turn = [{"role": "user", "content": words(sizes["text"])}]
        turn.append(call | {"arguments": json.dumps({"ids": arguments})})
        tools = [{"type": "namespace", "name": "n", "description": words(99), "tools": tools}]
        body = {"input": turn * sizes["messages"], "max_output_tokens": sizes["max_tokens"]}
    else:
        tools = [{"name": name, "input_schema": schema(2), "defer_loading": True} for name in names]
        call = {"type": "tool_use", "id": "a", "name": "t0", "input": {"ids": arguments}}
        loaded = [{"type": "tool_reference", "tool_name": "t0"}]
        loaded.append({"type": "text", "text": words(sizes["text"])})
        turn = [{"role": "assistant", "content": [call]}, {"role": "user", "content": loaded}]
        body = {"messages": turn * sizes["messages"], "max_tokens": sizes["max_tokens"]}
    return body | {"tools": tools, "tool_choice": "none" if "input" in body else {"type": "none"}}


@pytest.fixture(scope="module")
def measure():
    """Gives the lines of Ferrule that ran in any thread, and the peak of memory."""
    source, lines = str(Path(ferrule.__file__).parent), itertools.count()

    def count(*_):
        next(lines)
        return count

    def trace(frame, *_):
        return count if tracemalloc.is_tracing() and source in frame.f_code.co_filename else None

    async def ask(path, data):
        with Account(service.budget) as account:
            reply, other = await asyncio.gather(
                service.answer(path, data, account=account),
                service.answer("/v1/completions", BYSTANDER),
            )
        assert other["choices"][0]["text"] == "!"
        endings = {choice["finish_reason"] for choice in reply.get("choices", ())}
        endings = endings or {reply.get("status") or reply["stop_reason"]}
        assert endings <= {"length", "incomplete", "max_tokens"}
        await service.engine.reset_prefix_cache()
        return account.total

    @cache
    def measure(path, *factors):
        sizes = USUAL[path] | {name: USUAL[path][name] * factor for name, factor in factors}
        data, earlier = json.dumps(make_body(path, sizes)).encode(), sys.gettrace()
        asyncio.run(ask(path, data))  # fills caches, and starts threads and processes
        gc.collect(1)
        tracemalloc.start()
        sys.settrace(trace)
        try:
            first = next(lines)
            charged = asyncio.run(ask(path, data))
            num_lines, peak = next(lines) - first, tracemalloc.get_traced_memory()[1]
        finally:
            sys.settrace(earlier)
            tracemalloc.stop()
        assert peak < charged + 2**19, f"{factors} took {peak} bytes and was charged {charged}"
        return np.array([num_lines, peak])

    with pytest.MonkeyPatch.context() as patch:
        for name in (  # so that no count depends on how long anything took
            "ferrule.scheduling.engine._GRAMMAR_POLL_SECONDS",
            "ferrule.cluster.engine_service.IDLE_SECONDS",
            "ferrule.frontend.grammar_checker._COSTLY_SECONDS",
        ):
            patch.setattr(name, 30)
        threading.settrace(trace)
        try:
            with engine_in_process() as (engine, _):
                service = Service(engine, ServerArgs())
                yield measure
        finally:
            threading.settrace(None)


def assert_within(cost, bound, usual):
    """Threads take their turns in any order, which moves both counts a little."""
    assert (cost <= 1.25 * bound + usual / 4).all(), f"{cost} lines and bytes, against {bound}"


@pytest.mark.parametrize(("path", "name"), [(p, name) for p in USUAL for name in USUAL[p]])
def test_ten_times_a_field_costs_ten_times_its_share_at_most(measure, path, name):
    usual, fourfold = measure(path), measure(path, (name, 4))
    assert_within(measure(path, (name, 10)), usual + 3 * abs(fourfold - usual), usual)


def pairs(num_quick):
    every = [(path, *pair) for path in USUAL for pair in itertools.combinations(USUAL[path], 2)]
    quick = random.Random(0).sample(every, num_quick)
    quick += [x for x in every if "prompts" in x and {"allowed_token_ids", "schema"} & {*x}]
    return [pytest.param(*each, marks=[pytest.mark.slow] * (each not in quick)) for each in every]


@pytest.mark.parametrize(("path", "a", "b"), pairs(num_quick=16))
def test_two_fields_multiply_only_where_the_job_does(measure, path, a, b):
    usual, with_a, with_b = measure(path), measure(path, (a, 10)), measure(path, (b, 10))
    bound = with_a + with_b - usual
    if any({a, b} <= group for group in PRODUCTS):
        bound = 10 * np.minimum(with_a, with_b)
    assert_within(measure(path, (a, 10), (b, 10)), bound, usual)
