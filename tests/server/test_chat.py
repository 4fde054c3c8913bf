"""SmolLM2, started by a launch script written for vLLM, and asked by the `openai` client."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support.hub import SMOL, model_folder
from tests.support.server import serve

pytestmark = pytest.mark.xdist_group("server_chat")

VLLM_FLAGS = (
    "--trust-remote-code --tensor-parallel-size 1 --block-size 128 --dtype bfloat16 "
    "--max-num-seqs 128 --gpu-memory-utilization 0.9 --disable-log-requests --host 127.0.0.1"
)
HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {}}}]


@pytest.fixture(scope="module")
def server():
    words = ["--model", model_folder(SMOL), *VLLM_FLAGS.split(), "--num-gpu-blocks-override", 128]
    with serve(*words, module=["ferrule.entrypoints.openai.api_server"]) as server:
        yield server


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model=server.model, messages=messages, **options)


def joined(chunks):
    """For each choice: its text, its logprobs, and its reasons to end."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert (choice.delta.role == "assistant") == (choice.index not in choices)
        text, logprobs, endings = choices.get(choice.index, ("", [], []))
        choices[choice.index] = (
            text + choice.delta.content,
            logprobs + (choice.logprobs.content if choice.logprobs else []),
            endings
            + ([(choice.finish_reason, choice.stop_reason)] if choice.finish_reason else []),
        )
    return [choices[index] for index in range(len(choices))]


def test_a_chinese_chat_streams_with_no_broken_character(server):
    messages = [{"role": "user", "content": "请重复这句话：龘和鹦鹉都很喜欢吃葡萄。"}]  # noqa: RUF001
    start = {"role": "assistant", "content": "龘和鹦鹉"}
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    options = {"temperature": 0, "max_tokens": 40, "stop": "。", "extra_body": extra}
    chunks = list(chat(server, [*messages, start], stream=True, logprobs=True, **options))
    ((text, logprobs, _),) = joined(chunks)
    assert text == chat(server, [*messages, start], **options).choices[0].message.content
    assert "\ufffd" not in text
    assert any("\u4e00" <= character <= "\u9fff" for character in text)
    assert any("\ufffd" in entry.token for entry in logprobs), "no character spanned two tokens"
    assert b"".join(bytes(entry.bytes) for entry in logprobs).startswith(text.encode())


def test_streams_join_to_the_whole_reply(server):
    options = {"n": 4, "seed": 1, "temperature": 1, "stop": ["."], "max_completion_tokens": 14}
    options |= {"logprobs": True, "top_logprobs": 2}
    options["messages"] = [{"role": "user", "content": "Invent a name for a cat."}]
    whole = chat(server, **options)
    chunks = list(chat(server, stream=True, stream_options={"include_usage": True}, **options))
    assert joined(chunks) == [
        (c.message.content, c.logprobs.content, [(c.finish_reason, c.stop_reason)])
        for c in whole.choices
    ]
    assert len({choice.message.content for choice in whole.choices}) > 1
    assert {len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content} == {2}
    assert [chunk.usage for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.usage]
    assert whole.usage.completion_tokens == sum(len(c.logprobs.content) for c in whole.choices)
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.parametrize(
    ("stop", "text", "reason"), [("6, 7", " 5, ", "stop"), ("6, x", " 5, 6, 7,", "length")]
)
def test_the_start_of_a_stop_string_is_held_back(server, stop, text, reason):
    chunks = server.client.completions.create(
        model=server.model,
        prompt="1, 2, 3, 4,",
        temperature=0,
        max_tokens=9,
        stop=stop,
        stream=True,
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ("".join(c.text for c in choices), choices[-1].finish_reason) == (text, reason)


def test_a_seed_holds_beside_other_requests(server):
    async def ask():
        async with server.async_client() as client:
            options = {"model": server.model, "messages": HELLO, "temperature": 0.8}
            seeds = [42, None] * 4
            calls = (client.chat.completions.create(seed=s, max_tokens=8, **options) for s in seeds)
            return [reply.choices[0].message.content for reply in await asyncio.gather(*calls)]

    alone = chat(server, seed=42, temperature=0.8, max_tokens=8).choices[0].message.content
    assert asyncio.run(ask())[::2] == [alone] * 4


def test_every_way_to_send_a_message_gives_transformers_ids(server):
    tokenizer = AutoTokenizer.from_pretrained(model_folder(SMOL))
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    for messages in (HELLO, parts):
        reply = chat(server, messages, max_tokens=1, extra_body={"return_token_ids": True})
        counted = server.post("/tokenize", {"messages": messages}).json()
        assert reply.prompt_token_ids == counted["tokens"] == expected
        assert (counted["count"], counted["max_model_len"]) == (len(expected), 8192)
    assert "user\nHi<|im_end|>" in server.post("/detokenize", {"tokens": expected}).json()["prompt"]


def test_a_continued_message_can_be_echoed(server):
    messages = [*HELLO, {"role": "assistant", "content": "Hello, my"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    plain, echoed = (
        chat(server, messages, temperature=0, max_tokens=2, extra_body=extra | {"echo": echo})
        for echo in (False, True)
    )
    assert echoed.choices[0].message.content == "Hello, my" + plain.choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"logit_bias": {"49152": 5}}, "logit_bias", "0 to 49151"),
        ({"stop_token_ids": [151645], "min_tokens": 2}, "stop_token_ids", "151645"),
        ({"allowed_token_ids": [49152]}, "allowed_token_ids", "49152"),
        ({"temperature": 3}, "temperature", "0 to 2"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_tokens": 8190}, "max_tokens", "maximum context length is 8192"),
        ({"top_logprobs": 1}, "top_logprobs", "logprobs=true"),
        ({"top_logprobs": 21, "logprobs": True}, "logprobs", "max_logprobs"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "stream=true"),
        ({"messages": []}, "messages", "empty"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages", "string"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "--trust-request-chat-template"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"functions": [{"name": "now"}]}, "functions", "`tools`"),
        ({"response_format": {"type": "json"}}, "response_format", "json_object"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "a dict"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "only one"),
        ({"use_beam_search": True}, "use_beam_search", "beam search"),
        ({"best_of": 2}, "best_of", "ranking"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image"),
    ],
)
def test_bad_values_and_missing_features_are_refused_by_name(server, fields, parameter, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        chat(server, extra_body=fields)
    error = caught.value.body
    assert (error["type"], error["param"], error["code"]) == ("BadRequestError", parameter, 400)


def test_a_template_without_tools_still_shows_the_tools_the_calls_and_the_results(server):
    def prompt(messages, **options):
        reply = chat(
            server, messages, max_tokens=1, extra_body={"return_token_ids": True}, **options
        )
        return server.post("/detokenize", {"tokens": reply.prompt_token_ids}).json()["prompt"]

    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "noon"}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    first, second = prompt(HELLO, tools=TOOLS), prompt(history, tools=TOOLS)
    assert '{"name": "now", "parameters": {}}' in first
    assert second.startswith(first + '{"name": "now", "arguments": {}}<|im_end|>')
    assert "noon" in second
    assert prompt(history, tools=TOOLS, tool_choice="none") == second
    assert prompt(HELLO, tools=TOOLS, tool_choice="none") == prompt(HELLO)


def test_the_client_parses_a_reply_into_a_pydantic_model(server):
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)
        size: Literal["small", "large"]

    class Person(pydantic.BaseModel):
        age: int = pydantic.Field(ge=0, le=120)
        home: Place | None

    messages = [{"role": "user", "content": "Ada is 36 and lives in London. Describe her in JSON."}]
    reply = server.client.chat.completions.parse(
        model=server.model, messages=messages, response_format=Person, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Person)


def test_a_forced_text_streams_in_whole_characters(server):
    fields = {"structured_outputs": {"choice": ["龘🦜한국어"]}}
    chunks = list(chat(server, stream=True, extra_body=fields))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "龘🦜한국어"


def test_bad_grammars_are_refused_while_other_requests_carry_on(server):
    def complete(**fields):
        return server.post("/v1/completions", {"prompt": "Hi", "max_tokens": 40} | fields)

    def with_schema(schema):
        return complete(response_format={"type": "json_schema", "json_schema": {"schema": schema}})

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(complete, ignore_eos=True)
        bad = with_schema({"type": "strng"}), complete(guided_regex="[a")
        good = with_schema({"type": "boolean"})
    errors = [reply.json()["error"] for reply in bad]
    assert [(each["code"], each["param"]) for each in errors] == [
        (400, "response_format"),
        (400, "guided_regex"),
    ]
    assert good.json()["choices"][0]["text"] in ("true", "false")
    assert other.result().json()["usage"]["completion_tokens"] == 40


def test_fields_that_ask_for_nothing_pass(server):
    fields = {"response_format": {"type": "text"}, "tools": TOOLS, "tool_choice": "none"}
    fields |= {"user": "me", "stop": None, "n": None, "max_tokens": 1.0, "temprture": 0}
    fields |= {"stream_options": {}}
    assert chat(server, extra_body=fields).usage.completion_tokens == 1
    assert "unknown field 'temprture', which is ignored; did you mean 'temp" in server.log()


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_huge_prompt_is_refused_without_being_tokenised(server, path):
    text = "many short words " * 1_000_000
    fields = (
        {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    )
    assert (
        "the first 131072 of the prompt's" in server.post(path, fields).json()["error"]["message"]
    )


def test_requests_are_answered_while_a_huge_prompt_is_tokenised(server):
    def is_answered_midway():
        with ThreadPoolExecutor(1) as pool:
            huge = pool.submit(server.post, "/tokenize", {"prompt": "many short words " * 60_000})
            began, answered_at = time.monotonic(), []
            while not huge.done():
                assert server.post("/tokenize", {"prompt": "Hi"}).json()["count"] == 1
                answered_at.append(time.monotonic() - began)
        assert huge.result().json()["count"] == 180_001
        return any(0.3 < moment / answered_at[-1] < 0.7 for moment in answered_at)

    assert any(is_answered_midway() for _ in range(5))  # a busy machine may sleep through one


def test_prompts_stay_out_of_the_log(server):
    chat(server, [{"role": "user", "content": "a secret"}], max_tokens=1)
    assert "secret" not in server.log()
    assert "disable_log_requests is not needed" in server.log()
