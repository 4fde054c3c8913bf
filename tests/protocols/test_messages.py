"""`/v1/messages`, against the types and the stream reader of the `anthropic` client."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.protocols.events import read_events
from tests.support.scripted import ANSWER, SUM, THOUGHT

pytestmark = pytest.mark.xdist_group("protocols")

PATH = "/v1/messages"
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Add.", "input_schema": NUMBERS}
NOW = {"name": "now", "input_schema": {"type": "object", "additionalProperties": False}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def user(content):
    return {"role": "user", "content": content}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def summary(message):
    keys = ("thinking", "text", "name", "input")
    blocks = [[getattr(x, key) for key in keys if hasattr(x, key)] for x in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


@pytest.fixture
def ask(server, claude):
    """The whole message. A stream must be valid event by event, and build the same one."""

    def ask(messages, **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        body = {"model": "m", "messages": messages, "max_tokens": 500} | fields
        reply = server.post(f"{PATH}?beta=true", body | {"seed": 0, "a_future_field": 1})
        assert reply.status == 200, reply.text
        whole = Message.model_validate(reply.json())
        for event in read_events(server.post(PATH, body | {"stream": True}).text):
            EVENT.validate_python(event)
        with claude.messages.stream(**body, extra_body={"seed": 0}) as stream:
            joined = stream.get_final_message()
        if whole.stop_reason != "max_tokens":  # the client makes what it can of a cut call
            assert summary(joined) == summary(whole)
        return whole

    return ask


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_text(ask, claude, server):
    message = ask("Just talk.", system=[text("Be"), text("kind.")])
    assert summary(message) == ([["Hello there, <b>friend</b>."]], "end_turn", None, 5)
    chat = [{"role": "system", "content": "Be\n\nkind."}, user("Just talk.")]
    assert prompt_tokens(message) == server.post("/tokenize", {"messages": chat}).json()["count"]
    counted = claude.messages.count_tokens(model="m", system="Be\n\nkind.", messages=chat[1:])
    assert counted.input_tokens == prompt_tokens(message)


def test_thinking_text_and_a_call_come_in_order(ask):
    message = ask("Sum?", tools=[ADD], thinking={"type": "adaptive"})
    assert summary(message)[:2] == ([[THOUGHT], ["Let me add."], ["add", SUM]], "tool_use")
    assert message.usage.output_tokens_details.thinking_tokens == 3


def test_calls_may_be_parallel_or_forced(ask):
    def calls(prompt, **choice):
        message = ask(prompt, tools=[ADD, NOW], tool_choice=choice)
        assert message.stop_reason == "tool_use"
        return [block.name for block in message.content if block.type == "tool_use"]

    assert calls("Call twice.", type="auto") == ["add", "now"]
    assert calls("Call twice.", type="auto", disable_parallel_tool_use=True) == ["add"]
    assert calls("Sum?", type="tool", name="now") == ["now"]
    assert ask("Call twice.", tools=[ADD], tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_each_reason_to_stop(ask):
    assert summary(ask("Just talk.", stop_sequences=["re,"]))[:3] == (
        [["Hello the"]],
        "stop_sequence",
        "re,",
    )
    cut = ask("Sum?", tools=[ADD], max_tokens=6)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})
    assert ask("x" * 4085 + "Just talk.", max_tokens=9000).stop_reason == (
        "model_context_window_exceeded"
    )


def test_a_last_turn_of_the_assistant_is_continued(ask):
    message = ask([user("Just talk."), {"role": "assistant", "content": "Hello"}])
    assert summary(message)[0] == [[" there, <b>friend</b>."]]


def test_structured_output_through_the_clients_own_parser(claude):
    class Paint(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    fields = {"model": "m", "messages": [user("Sum?")], "max_tokens": 500}
    assert isinstance(claude.messages.parse(**fields, output_format=Paint).parsed_output, Paint)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_session_as_claude_code_sends_it_stays_cached(server, display):
    def send(messages, nonce):
        """The header changes with each request, and the mark for the cache moves."""
        system = [text(f"x-anthropic-billing-header: cch={nonce};"), text(f"Be {display}. " * 9)]
        *earlier, last = messages
        marked = [block | {"cache_control": {"type": "ephemeral"}} for block in last["content"]]
        body = {"system": system, "messages": [*earlier, last | {"content": marked}]}
        body |= {"tools": [ADD], "thinking": {"type": "adaptive", "display": display}}
        return Message.model_validate(server.post(PATH, body | {"max_tokens": 32_000}).json())

    messages = [user([text("Sum?")])]
    first = send(messages, "1a")
    assert first.content[0].thinking == (THOUGHT if display == "summarized" else "")
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": [text("42")]}
    messages += [{"role": "assistant", "content": first.to_dict()["content"]}, user([result])]
    second = send(messages, "22b")
    assert second.content[0].text == ANSWER
    before = prompt_tokens(first) + first.usage.output_tokens
    assert prompt_tokens(second) == before + len("\n[tool]\n42") + 1
    assert second.usage.cache_read_input_tokens >= before - 32

    late = {"role": "system", "content": "The date has changed."}
    third = send(
        [*messages, {"role": "assistant", "content": ANSWER}, late, user([text("a")])], "3"
    )
    assert third.usage.cache_read_input_tokens >= prompt_tokens(second) - 32


def test_a_deferred_tool_is_shown_once_where_it_is_loaded(claude):
    def count(tools, *references):
        call = {"type": "tool_use", "id": "a", "name": "now", "input": {}}
        loaded = [{"type": "tool_reference", "tool_name": name} for name in references]
        result = {"type": "tool_result", "tool_use_id": "a", "content": loaded}
        messages = [user("a"), {"role": "assistant", "content": [call]}, user([result])]
        return claude.messages.count_tokens(model="m", messages=messages, tools=tools).input_tokens

    tools = [NOW, ADD | {"defer_loading": True}]
    assert count(tools) == count([NOW])
    assert count(tools, "add") > count(tools) + 100
    assert count(tools, "add", "add") == count(tools, "add") + len("\nadd")
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count([*tools, search]) == count([NOW, ADD])


def test_a_tool_that_is_added_later_can_be_called(ask):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ADD}}
    messages = [user("a"), {"role": "system", "content": [added]}, user("Sum?")]
    reply = ask(messages, tools=[NOW], tool_choice={"type": "tool", "name": "add"})
    assert reply.content[-1].name == "add"


def test_a_thread_loses_no_history(claude):
    thread = claude.beta.messages.thread(model="m", max_tokens=50)
    sizes = []
    for _ in range(3):
        thread.append(user("Just talk."))
        sizes.append(prompt_tokens(thread.send()))
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 10


@pytest.mark.parametrize("size", [5000, 200_000])
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_words_that_claude_code_acts_on(claude, size, stream):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4096 max"
    ):
        claude.messages.create(model="m", messages=[user("x" * size)], max_tokens=9, stream=stream)


PDF = {"type": "document", "source": {"type": "base64", "data": ""}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]['role']"),
        ({"messages": [user(None)]}, "messages[0]['content'] must be a list"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0]['content'][0]['text']"),
        ({"messages": [user([PDF])]}, "PDF"),
        ({"messages": [user([IMAGE])]}, "takes only text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web search"),
        ({"tools": [ADD, {"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": [ADD], "tool_choice": {"type": "all"}}, "one of 'auto'"),
        ({"thinking": {"type": "deep"}}, "'adaptive'"),
        ({"output_config": {"effort": "much"}}, "'high'"),
    ],
)
def test_bad_requests_are_refused_by_name(server, fields, words):
    reply = server.post(PATH, {"messages": [user("a")], "max_tokens": 5} | fields)
    error = ErrorResponse.model_validate(reply.json()).error
    assert (reply.status, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_the_key_is_either_header_and_errors_have_this_protocols_form(server):
    def kind(body=None, **headers):
        body = {"messages": [user("a")], "max_tokens": 1} | (body or {})
        reply = server.post(PATH, body, {"authorization": None} | headers).json()
        return reply["type"] if "id" in reply else ErrorResponse.model_validate(reply).error.type

    key = {"x-api-key": server.key}
    assert kind(**key) == kind(authorization=f"Bearer {server.key}") == "message"
    assert kind() == kind(**{"x-api-key": "wrong"}) == "authentication_error"
    assert kind({"model": "claude"}, **key) == "not_found_error"
    assert kind(origin="https://a.example", **key) == "permission_error"


def test_the_served_model_answers_for_the_names_that_claude_code_sends(claude, server):
    asked = {"model": "claude-any-1", "messages": [user("Just talk.")]}
    assert claude.messages.create(**asked, max_tokens=1).model == "m"
    assert claude.messages.count_tokens(**asked).input_tokens > 0
    assert "claude-* are answered by 'm'" in server.log()
    assert server.post("/v1/chat/completions", asked).status == 404


def test_an_empty_prefill_adds_no_turn(claude):
    chat = [user("Just talk."), {"role": "assistant", "content": ""}]
    plain, prefilled = (
        claude.messages.create(model="m", messages=each, max_tokens=9) for each in (chat[:1], chat)
    )
    assert summary(prefilled) == summary(plain)
