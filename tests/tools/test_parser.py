"""The one parser, on texts that are cut everywhere."""

import json
import random
from collections import Counter

import pytest

from ferrule.text.reasoning import Thinking
from ferrule.text.reply_parser import Calling, ReplyParser
from ferrule.text.tool_formats import TOOL_FORMATS

NOW = '{"name": "now", "arguments": {}}'
SUM = '{"name": "add", "arguments": {"terms": [1, {"x": "}"}], "b": 25}}'
SUM_CALL = ("add", '{"terms": [1, {"x": "}"}], "b": 25}')
TRICKY = json.dumps({"text": '</tool_call> \\ " [TOOL_CALLS] 龘'}, ensure_ascii=False)


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse(pieces, format=None, thinking=Thinking.OVER):
    """Reasoning, content and calls, joined as a client would."""
    calling = format and Calling(format=TOOL_FORMATS[format], names={"now", "add"})
    parser, reasoning, content, calls = ReplyParser(thinking, calling), "", "", []
    for count, piece in enumerate(pieces, 1):
        delta = parser.add(piece, is_last=count == len(pieces))
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            assert (call.name is not None) == (call.index == len(calls))
            calls += [(call.name, "")] if call.name else []
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return reasoning, content, calls


def parse_every_way(text, *settings):
    whole = parse([text], *settings)
    assert parse([*text, ""], *settings) == whole
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], *settings) == whole, cut
    return whole


CALLS = [
    ("hermes", tagged(NOW), "", [("now", "{}")]),
    ("hermes", f"Wait.\n{tagged(SUM)}\n{tagged(NOW)}\n", "Wait.", [SUM_CALL, ("now", "{}")]),
    ("hermes", f"A\n{tagged(NOW)}\nB", "A\nB", [("now", "{}")]),
    ("hermes", tagged(f'{{"name": "say", "arguments": {TRICKY}}}'), "", [("say", TRICKY)]),
    ("hermes", tagged('{"arguments": {"b": 1}, "name": "add"}'), "", [("add", '{"b": 1}')]),
    ("hermes", tagged('{"name": "add", "arguments": "{\\"b\\": 1}"}'), "", [("add", '{"b": 1}')]),
    ("hermes", tagged('{"name": "n\\u006fw"}'), "", [("now", "{}")]),
    ("hermes", f"<tool_call>{NOW}", "", [("now", "{}")]),
    ("hermes", tagged(NOW)[:-3], "", [("now", "{}")]),
    ("hermes", tagged(NOW[:-1]), "", [("now", "{}")]),
    ("hermes", tagged('{"name": "add", "arguments": {"b": [1'), "", [("add", '{"b": [1\n')]),
    ("hermes", f"<tool_call>no {tagged(NOW)}", "<tool_call>no", [("now", "{}")]),
    ("llama3_json", '{"name": "now", "parameters": {}}', "", [("now", "{}")]),
    ("llama3_json", f"<|python_tag|>{SUM}; {NOW}", "", [SUM_CALL, ("now", "{}")]),
    ("llama3_json", f'\n{{"type": "function", {SUM[1:]} Done', " Done", [SUM_CALL]),
    ("mistral", f"[TOOL_CALLS] [{SUM}, {NOW}]", "", [SUM_CALL, ("now", "{}")]),
    ("mistral", f'Hm[TOOL_CALLS][{NOW[:-1]}, "id": "abcdefghi"}}]', "Hm", [("now", "{}")]),
    ("mistral", "[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]add{}", "", [("now", "{}"), ("add", "{}")]),
    ("mistral", f"[TOOL_CALLS]say[CALL_ID]abcdefghi[ARGS]{TRICKY}", "", [("say", TRICKY)]),
]


@pytest.mark.parametrize(("format", "text", "content", "calls"), CALLS)
def test_calls_are_found_wherever_the_text_is_cut(format, text, content, calls):
    assert parse_every_way(text, format) == ("", content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", " a < b <tool \n"),
        ("hermes", NOW),
        ("hermes", tagged("now()")),
        ("hermes", tagged('{"name": "add", "args": {"b": 1}}')),
        ("hermes", tagged('{"arguments": {}}')),
        ("hermes", tagged('{"name": 1, "arguments": {}}')),
        ("hermes", tagged('{"name": "\\ud800", "arguments": {}}')),
        ("hermes", tagged('{"name": "now", "arguments": [1]}')),
        ("hermes", tagged("{'name': 'now'}")),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", '{"name": "now"}'),
        ("llama3_json", f"For example: {NOW}"),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("llama3_json", "[1, 2]"),
        ("mistral", "[TOOL_CALLS] [] and [TOOL"),
        ("mistral", "[TOOL_CALLS]now[ARGS]none"),
    ],
)
def test_what_is_no_call_stays_as_it_was_written(format, text):
    assert parse_every_way(text, format, Thinking.POSSIBLE) == ("", text, [])


def test_a_call_that_is_cut_off_is_content_until_its_arguments_begin():
    text = "Wait. " + tagged(SUM)
    start = text.index(SUM_CALL[1])
    for end in range(len(text) + 1):
        arguments = SUM_CALL[1][: end - start]
        expected = (text[:end], []) if end <= start else ("Wait.", [("add", arguments)])
        assert parse([*text[:end], ""], "hermes")[1:] == expected


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.POSSIBLE, "\n<think>\nHm</think>\n\n\n Hi", "\nHm", "\n Hi"),
        (Thinking.POSSIBLE, "<think>Hm</thi", "Hm</thi", ""),
        (Thinking.POSSIBLE, " <thi", "", " <thi"),
        (Thinking.POSSIBLE, "Hi <think>a</think>", "", "Hi <think>a</think>"),
        (Thinking.BEGUN, " Hm</think>Hi</think>", " Hm", "Hi</think>"),
        (Thinking.BEGUN, "<think>Hm</think>Hi", "Hm", "Hi"),
        (Thinking.BEGUN, f"{tagged(NOW)}</think>", tagged(NOW), ""),
        (Thinking.OVER, "<think>a</think>", "", "<think>a</think>"),
    ],
)
@pytest.mark.parametrize("format", [None, "hermes"])
def test_reasoning_is_split_off(format, thinking, text, reasoning, content):
    assert parse_every_way(text, format, thinking) == (reasoning, content, [])


def test_text_is_let_out_as_soon_as_it_is_certain():
    parser = ReplyParser(Thinking.POSSIBLE, Calling(format=TOOL_FORMATS["hermes"], names=()))
    assert parser.add("<think>a<", is_last=False).reasoning == "a"
    assert parser.add("/think>b <to", is_last=False).content == "b"
    (call,) = parser.add('ol_call>{"name": "f", "arguments": {"x": 1', is_last=False).calls
    assert (call.name, call.arguments) == ("f", '{"x": 1')


@pytest.mark.parametrize("seed", range(3))
def test_damaged_replies_parse_alike_however_they_are_cut_and_lose_no_text(seed):
    """Each mark stands for text of the model's that belongs to no format."""
    rng, marks = random.Random(seed), "§¶†"
    junk = [*'{}[]",:\\< \n', *marks * 3, "<think>", "</think>", "<tool_call>", "[TOOL_CALLS]"]
    for format, text, _, _ in CALLS * 3:
        if '"type"' in text or '"id"' in text:  # a call's other fields are not passed on
            continue
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(junk) + text[at + rng.randrange(3) :]
        text = rng.choice(["", "<think>§</think>"]) + text[: rng.randrange(2 * len(text))]
        found = repr(parse_every_way(text, format, rng.choice(list(Thinking))))
        assert Counter(filter(marks.count, found)) == Counter(filter(marks.count, text)), text
