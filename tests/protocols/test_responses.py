"""`/v1/responses`, against the types and the stream reader of the `openai` client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from ferrule.server.store import ResponseStore, StoredResponse
from tests.protocols.events import read_events
from tests.support.scripted import ANSWER, PATCH, SUM, THOUGHT

pytestmark = pytest.mark.xdist_group("protocols")

PATH = "/v1/responses"
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"type": "function", "name": "add", "description": "Add.", "parameters": NUMBERS}
NOW = {"type": "function", "name": "now"}
FIND = {"type": "function", "name": "find", "parameters": {"properties": {"name": {}}}}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [FIND]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def without_ids(items):
    return [{key: x for key, x in item.items() if key not in ("id", "call_id")} for item in items]


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("input", item["arguments"])


@pytest.fixture
def ask(server):
    """The whole response. A stream must be valid event by event, and build the same one."""

    def ask(given, **fields):
        body = {"input": given, "seed": 0} | fields
        reply = server.post(PATH, body)
        assert reply.status == 200, reply.text
        Response.model_validate(whole := reply.json())
        events = read_events(server.post(PATH, body | {"stream": True}).text)
        for number, event in enumerate(events):
            assert EVENT.validate_python(event).sequence_number == number
        assert events[0]["type"] == "response.created"
        assert events[-1]["type"] == f"response.{whole['status']}"
        done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]
        assert without_ids(done) == without_ids(whole["output"])
        for item in (each for each in done if each["type"] != "tool_search_call"):
            deltas = [x["delta"] for x in events if "delta" in x and x["item_id"] == item["id"]]
            assert "".join(deltas) == (item.get("input") or text_of(item))
        assert events[-1]["response"]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
        return whole

    return ask


def count(server, body):
    return server.post(f"{PATH}/input_tokens", body).json()["input_tokens"]


def count_chat(server, messages, tools=None):
    return server.post("/tokenize", {"messages": messages, "tools": tools}).json()["count"]


def test_text(ask, server):
    response = ask("Just talk.", instructions="Be kind.", metadata={"a": "b"})
    assert list(map(text_of, response["output"])) == ["Hello there, <b>friend</b>."]
    assert (response["status"], response["metadata"]) == ("completed", {"a": "b"})
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Just talk."},
    ]
    assert response["usage"]["input_tokens"] == count_chat(server, messages)
    assert response["usage"]["output_tokens"] == 5


def test_reasoning_text_and_a_call_come_in_order(ask):
    response = ask("Sum?", tools=[ADD])
    assert [item["type"] for item in response["output"]] == [
        "reasoning",
        "message",
        "function_call",
    ]
    assert list(map(text_of, response["output"])) == [THOUGHT, "Let me add.", json.dumps(SUM)]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 3


def test_calls_may_be_parallel(ask):
    def names(**fields):
        return [item["name"] for item in ask("Call twice.", tools=[ADD, NOW], **fields)["output"]]

    assert names() == ["add", "now"]
    assert names(parallel_tool_calls=False) == ["add"]


@pytest.mark.parametrize(
    "choice",
    [NOW, {"type": "allowed_tools", "mode": "required", "tools": [NOW]}],
    ids=["named", "allowed"],
)
def test_a_call_can_be_forced(ask, choice):
    closed = NOW | {"parameters": {"type": "object", "additionalProperties": False}}
    fields = {"tools": [ADD, closed], "tool_choice": choice, "parallel_tool_calls": False}
    call = ask("Just talk.", **fields)["output"][-1]
    assert (call["name"], json.loads(call["arguments"])) == ("now", {})


def test_a_reply_that_runs_out_of_tokens_is_incomplete(ask):
    response = ask("Sum?", tools=[ADD], max_output_tokens=6)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == [*["completed"] * 2, "incomplete"]


def test_more_tokens_than_fit_may_be_allowed(ask):
    assert ask("Just talk.", max_output_tokens=10**6)["status"] == "completed"


def test_a_custom_tool_takes_plain_text(ask):
    (call,) = ask("Patch it.", tools=[{"type": "custom", "name": "patch"}])["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", PATCH)


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", r'"[ab]{3}"\n'), ("lark", r'start: "\"" /[ab]{3}/ "\"\n"')]
)
def test_a_custom_tools_grammar_is_enforced(ask, syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    tool = {"type": "custom", "name": "patch", "format": grammar}
    (call,) = ask("Patch it.", tools=[tool], tool_choice=tool)["output"][-1:]
    assert re.fullmatch('"[ab]{3}"\n', call["input"])


def test_a_namespace_comes_back_with_its_call(ask):
    (call,) = ask("Look it up.", tools=[CRM, {"type": "web_search"}])["output"]
    assert (call["namespace"], call["name"]) == ("crm", "find")


def test_a_tool_that_a_search_loads_leaves_the_prefix_alone(ask, server):
    tools = [{"type": "tool_search", "execution": "client"}, ADD | {"defer_loading": True}]
    assert count(server, {"input": "a", "tools": tools}) == count(
        server, {"input": "a", "tools": tools[:1]}
    )
    first = ask("Search for tools.", tools=tools)
    (call,) = first["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "crm"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [CRM]}
    items = [found, {"role": "user", "content": "Look it up."}]
    second = ask(items, tools=tools, previous_response_id=first["id"])
    assert second["output"][0]["namespace"] == "crm"
    assert (
        second["usage"]["input_tokens_details"]["cached_tokens"]
        > first["usage"]["input_tokens"] - 32
    )


def test_a_search_cannot_multiply_a_large_tool(server):
    def tokens(num_copies):
        found = {"type": "tool_search_output", "call_id": "a", "tools": [NOW] * num_copies}
        return count(server, {"input": [found], "tools": [NOW | {"description": "x" * 5000}]})

    assert tokens(2) - tokens(1) < 200


def test_structured_output_through_the_clients_own_parser(server):
    class Paint(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    fields = {"model": "m", "input": "Sum?", "text_format": Paint}
    assert isinstance(server.client.responses.parse(**fields).output_parsed, Paint)
    with server.client.responses.stream(**fields) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Paint)


@pytest.mark.parametrize("way", ["items", "encrypted", "references", "previous"])
def test_every_way_to_go_on_finds_the_whole_first_turn_cached(server, way):
    question = {"role": "user", "content": f"{way}: " + "and so on, " * 20}
    shared = {"tools": [ADD], "include": ["reasoning.encrypted_content"]}
    first = server.post(PATH, shared | {"input": [question]}).json()
    thought, *others = output = first["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "42"}
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    body = (
        shared
        | {
            "items": {"input": [question, *output, result]},
            "encrypted": {"input": [question, thought | {"content": None}, *others, result]},
            "references": {"input": [question, *references, result]},
            "previous": {"input": [result], "previous_response_id": first["id"]},
        }[way]
    )
    second = server.post(PATH, body).json()
    assert text_of(second["output"][0]) == ANSWER
    usage, before = second["usage"], first["usage"]["total_tokens"]
    assert usage["input_tokens"] == count(server, body) == before + len("\n[tool]\n42") + 1
    assert usage["input_tokens_details"]["cached_tokens"] >= before - 32


def test_a_stored_response_is_read_and_deleted_only_by_its_id(server):
    responses = server.client.responses
    made = responses.create(input="Just talk.", extra_headers={"x-request-id": "mine"})
    assert re.fullmatch("resp_[0-9a-f]{48}", made.id)
    assert responses.retrieve(made.id) == made
    later = responses.create(input="Just talk.", previous_response_id=made.id)
    item_id = made.output[0].id
    for guess in ("mine", "resp_mine", item_id, item_id.split("_")[1], made.id[:-1]):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(guess)
    responses.delete(made.id)
    with pytest.raises(openai.NotFoundError, match="--max-stored-bytes") as caught:
        responses.create(input="a", previous_response_id=made.id)
    assert caught.value.param == "previous_response_id"
    assert responses.create(input="Just talk.", previous_response_id=later.id).output_text
    assert server.get(f"/v1/responses/{made.id}/input_items").status == 404
    assert not any(made.id[at : at + 8] in server.log() for at in range(5, 45))


def test_store_false_keeps_nothing(server):
    made = server.client.responses.create(input="Just talk.", store=False)
    assert server.get(f"{PATH}/{made.id}").status == 404
    assert server.post(PATH, {"input": [{"id": made.output[0].id}]}).status == 404


def test_the_store_is_bounded_in_bytes_and_keeps_what_is_used():
    store, entry = ResponseStore(35_000), StoredResponse(b"a" * 10_000, b"", b"")
    for key in "abcde":
        store.add(key, entry)
        store.get("a")
    store.add("huge", StoredResponse(b"a" * 35_000, b"", b""))
    assert [key for key in [*"abcde", "huge"] if store.get(key)] == ["a", "d", "e"]


def test_references_cannot_multiply_a_stored_response(server):
    item_id = server.post(PATH, {"input": "Just talk."}).json()["output"][0]["id"]
    reply = server.post(PATH, {"input": [{"id": item_id}] * 90_000})
    assert reply.status == 400
    assert "the stored responses that it names" in reply.text


@pytest.mark.parametrize("size", [5000, 200_000])
def test_an_overflow_has_the_code_that_agents_act_on(server, size):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(input="x" * size)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    last = read_events(server.post(PATH, {"input": "x" * size, "stream": True}).text)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(server.client.responses.create(input="x" * size, stream=True))
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        server.client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "x" * size}]
        )


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"input": None}, "input", "at least one item"),
        ({"input": [3]}, "input", "input[0] must be a dict"),
        ({"input": [{"role": "bot", "content": "a"}]}, "input", "one of 'user'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input", "input[0]['arguments']"),
        ({"input": [{"type": "compaction"}]}, "input", "'compaction'"),
        ({"input": [{"type": ["a"]}]}, "input", "input[0]['type']"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "input_file"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "takes only text"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web search"),
        ({"tools": [ADD, {"type": "code_interpreter"}]}, "tools", "code_interpreter"),
        ({"tools": [ADD, ADD]}, "tools", "unique"),
        ({"tools": [ADD], "tool_choice": NOW}, "tool_choice", "one of 'add'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "['schema']"),
        ({"reasoning": {"effort": "much"}}, "reasoning", "'high'"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"max_output_token": 5}, "max_output_token", "did you mean"),
        ({"background": True}, "background", "does not support"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"n": 2}, "n", "1 in this protocol"),
    ],
)
def test_bad_requests_are_refused_by_name(server, fields, parameter, words):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.post("/responses", body={"input": "a"} | fields, cast_to=object)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", parameter)
    assert words in caught.value.body["message"]


def test_a_wrong_key_is_refused_in_this_protocols_form(server):
    with pytest.raises(openai.AuthenticationError) as caught:
        server.client.with_options(api_key="wrong").responses.retrieve("resp_0")
    assert caught.value.code == "invalid_api_key"


def test_a_stored_response_is_not_streamed_as_nothing(server):
    stored = server.client.responses.create(model="m", input="Just talk.")
    with pytest.raises(openai.BadRequestError, match="stream=True"):
        server.client.responses.retrieve(stored.id, stream=True)
