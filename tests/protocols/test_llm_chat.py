import json
import pickle

import pytest

from ferrule import LLM, SamplingParams
from tests.support.scripted import SUM, THOUGHT, save_scripted_model
from tests.tools.reciter import save_reciter

pytestmark = pytest.mark.xdist_group("protocols")


def add(a: int, b: int):
    """Add.

    Args:
        a: One number.
        b: Another.
    """


def sample(llm, content, tools=None, chat_template=None, **params):
    params = SamplingParams(**{"max_tokens": 100} | params)
    messages = [{"role": "user", "content": content}]
    return llm.chat(messages, params, False, tools=tools, chat_template=chat_template)[0].outputs[0]


def test_the_text_stays_raw_and_the_message_has_it_parsed(tmp_path):
    with LLM(save_scripted_model(tmp_path), device="cpu") as llm:
        called, plain = sample(llm, "Sum?", [add]), sample(llm, "Sum?")
        cut = sample(llm, "Sum?", [{"name": "add"}], max_tokens=6)
    assert called.text == plain.text
    assert called.text.startswith(f"<think>{THOUGHT}</think>Let me add.\n<tool_call>")
    assert (called.message.reasoning, called.message.content) == (THOUGHT, "Let me add.")
    (call,) = called.message.tool_calls
    assert (call.name, json.loads(call.arguments), call.is_whole) == ("add", SUM, True)
    assert (plain.message.tool_calls, plain.message.content) == (
        [],
        plain.text.split("</think>")[1],
    )
    assert [call.is_whole for call in cut.message.tool_calls] == [False]
    assert pickle.loads(pickle.dumps(called)) == called


def test_markers_that_are_special_tokens_are_read_though_the_text_lacks_them(tmp_path):
    options = {"device": "cpu", "reasoning_parser": "qwen3", "trust_special_tokens": True}
    with LLM(save_reciter(tmp_path), **options) as llm:
        found = sample(llm, "<|hermes|>", stop="it.")
    assert found.text == "They want a sum.\n\nWa"
    assert (found.message.reasoning, found.message.content) == ("They want a sum.", "Wa")
