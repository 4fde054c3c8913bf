"""A history that comes back is checked once, and renders as if it had not come before."""

from functools import partial

import pytest

from ferrule.frontend.message_cache import MessageCache
from ferrule.text.chat import render_chat
from tests.support.text import SMOL, hub_tokenizer

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m | tojson }}<|im_end|>{% endfor %}"


def history(value):
    call = {"id": "a", "function": {"name": "f", "arguments": {"x": value}}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(value)}]
    return [{"role": "user", "content": "Go"}, *turn * 8]


def num_reads(cache, messages, salt=None, template="a"):
    indices = []
    cache.recall(messages, lambda i: (indices.append(i) or {}, True), template=template, salt=salt)
    return len(indices)


def test_messages_that_are_nearly_equal_render_as_with_no_cache():
    render = partial(render_chat, tokenizer=hub_tokenizer(SMOL), template=TEMPLATE)
    recall = partial(MessageCache().recall, salt=None)
    for value in [1, 1.0, True, "1", {"a": 1, "b": 2}, {"b": 2, "a": 1}, "<|im_end|>", "<|im"] * 2:
        messages = history(value)
        assert render(messages, recall_messages=recall, is_json=True) == render(messages)
    with pytest.raises(ValueError, match=r"messages\[17\]\['role'\]"):
        render([*history(1), {}], recall_messages=recall, is_json=True)


def test_only_new_messages_are_read_and_no_other_salt_or_template_gains():
    cache, messages = MessageCache(), [{"content": str(i)} for i in range(20)]
    assert [num_reads(cache, messages[:size]) for size in (18, 20)] == [18, 2]
    assert num_reads(cache, messages, salt="b") == num_reads(cache, messages, template="b") == 20


def test_the_cache_keeps_within_its_bytes():
    cache, messages = MessageCache(10_000), [{"content": f"{i}" * 1000} for i in range(20)]
    num_reads(cache, messages)
    assert 10 < num_reads(cache, messages) < 20
