"""One conversation, sent in each protocol, is one prompt, and a longer one begins with it."""

import pytest

from ferrule.server.messages import request as messages
from ferrule.server.responses import request as responses
from ferrule.server.responses.tools import Toolbox
from ferrule.text.chat import render_chat
from ferrule.text.messages import read_message
from tests.support.scripted import TEMPLATE
from tests.support.text import SMOL, hub_tokenizer

URL = "data:image/png;base64,AA=="
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"é": [1]}'}}
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U1\n\nU2"},
    {"role": "assistant", "content": "A", "reasoning": "R", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "T1", "tool_call_id": "c"},
    {"role": "tool", "content": "T2", "tool_call_id": "c"},
    {"role": "user", "content": "U3"},
    {"role": "system", "content": "late"},
]
ITEMS = [
    {"role": "user", "content": "U1"},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "U2"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
    *[{"type": "function_call", "call_id": "c", **CALL["function"]}] * 2,
    {"type": "function_call_output", "call_id": "c", "output": "T1"},
    {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_text", "text": "T2"}],
    },
    {"role": "user", "content": "U3"},
    {"role": "system", "content": "late"},
]
REPLY = [
    {"type": "thinking", "thinking": "R", "signature": "any"},
    {"type": "redacted_thinking", "data": "x"},
    {"type": "text", "text": "A"},
    *[{"type": "tool_use", "id": "c", "name": "f", "input": {"é": [1]}}] * 2,
]
RESULTS = [{"type": "tool_result", "tool_use_id": "c", "content": text} for text in ("T1", "T2")]
TURNS = [
    {"role": "user", "content": "U1"},
    {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "U2"}}]},
    {"role": "assistant", "content": REPLY},
    {"role": "user", "content": [*RESULTS, {"type": "text", "text": "U3", "cache_control": {}}]},
    {"role": "system", "content": "late"},
]


def from_responses(items):
    body = responses.ResponsesBody(instructions="S")
    return responses.read_chat(body, [], items, Toolbox([])).messages


def from_messages(turns):
    body = messages.CountTokensBody(system="x-anthropic-billing-header: 1\nS", messages=turns)
    return messages.read_chat(body, {}).messages


def checked(chat, pictures):
    return [read_message("", message, pictures) for message in chat]


@pytest.mark.parametrize(("translate", "given"), [(from_responses, ITEMS), (from_messages, TURNS)])
def test_a_conversation_is_that_of_chat_completions_and_keeps_its_prefix(translate, given):
    def prompt(chat):
        options = {"template": TEMPLATE, "add_generation_prompt": False}
        return render_chat(chat, hub_tokenizer(SMOL), **options)["prompt"]

    assert checked(translate(given), []) == checked(CHAT, [])
    for count in range(1, len(given)):
        earlier = prompt(translate(given[:count])).removesuffix("[/user]\n")
        assert prompt(CHAT).startswith(earlier.removesuffix("<|end|>\n"))


def test_images_reach_the_chat_from_users_and_from_tools():
    part = {"type": "input_image", "image_url": URL, "detail": "auto"}
    source = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    block = {"type": "image", "source": source}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block]}
    output = {"type": "function_call_output", "call_id": "c", "output": [part]}
    for chat in (
        from_responses([output, {"role": "user", "content": [part]}]),
        from_messages([{"role": "user", "content": [result, block]}]),
    ):
        pictures = []
        contents = [message["content"] for message in checked(chat, pictures)]
        assert (contents[1:], pictures) == ([[{"type": "image"}]] * 2, [URL] * 2)


@pytest.mark.parametrize(
    ("fields", "defaults", "expected"),
    [
        ({}, {}, (False, None, None)),
        ({}, {"enable_thinking": True}, (True, None, None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {}, (True, 9, None)),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": True}, (False, None, None)),
        ({"output_config": {"effort": "low"}}, {}, (True, None, "low")),
    ],
)
def test_a_message_thinks_only_if_asked(fields, defaults, expected):
    chat = messages.read_chat(messages.CountTokensBody(messages=[], **fields), defaults)
    thinks = chat.chat_template_kwargs["enable_thinking"]
    assert (thinks, chat.thinking_token_budget, chat.reasoning_effort) == expected
