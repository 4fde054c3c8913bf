"""The one parser, on texts that are cut everywhere."""

import json
import random
import sys
from collections import Counter
from dataclasses import replace

import pytest

from ferrule.text.replies.known import THINK, TOOL_CALL_PARSERS
from ferrule.text.replies.parser import AnswerStart, Calling, ReplyParser
from ferrule.text.replies.pieces import Arguments, CallStart, Reasoning, Text
from ferrule.text.replies.thinking import Thinking
from tests.tools import rig

TYPED = {
    "$defs": {"size": {"enum": [1, 2]}},
    "properties": {
        "text": {"type": "string"},
        "number": {"type": "number"},
        "size": {"$ref": "#/$defs/size"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "list": {"type": "array", "items": {"type": ["string", "null"]}},
        "map": {"type": "object", "properties": {"id": {"type": "string"}}},
    },
}
TOOLS = {"now": {}, "add": {}, "set": TYPED}
NOW = '{"name": "now", "arguments": {}}'
SUM = '{"name": "add", "arguments": {"terms": [1, {"x": "}"}], "b": 25}}'
SUM_CALL = ("add", '{"terms": [1, {"x": "}"}], "b": 25}')
TRICKY = json.dumps({"text": '</tool_call> \\ " [TOOL_CALLS] 龘'}, ensure_ascii=False)


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def settings(name, thinking=Thinking.OVER):
    format = TOOL_CALL_PARSERS[name or "hermes"]
    return replace(format, reasoning=format.reasoning or THINK), thinking, TOOLS if name else None


def parse_every_way(text, *named):
    """Reasoning, content, and each call's name and arguments."""
    reasoning, content, calls = rig.parse_every_way(text, *settings(*named))
    return reasoning, content, [call[:2] for call in calls]


def function(name, **arguments):
    listed = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in arguments.items())
    return tagged(f"<function={name}>\n{listed}</function>")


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
    ("hermes", tagged(f"[{SUM}, {NOW}]"), "", [SUM_CALL, ("now", "{}")]),
    ("hermes", tagged(f"{SUM}\n{NOW}"), "", [SUM_CALL, ("now", "{}")]),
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
        ("glm45", "Write <tool_call> tags like so."),
        ("qwen3_coder", "#include <functional>\n<function=now> is a tag"),
        ("pythonic", "[print(x) for x in y]"),
        ("pythonic", "[now(1)]"),
    ],
)
def test_what_is_no_call_stays_as_it_was_written(format, text):
    assert parse_every_way(text, format, Thinking.POSSIBLE) == ("", text, [])


def test_a_call_that_is_cut_off_is_content_until_its_arguments_begin():
    text = "Wait. " + tagged(SUM)
    start = text.index(SUM_CALL[1])
    for end in range(len(text) + 1):
        arguments = SUM_CALL[1][: end - start]
        is_whole = arguments == SUM_CALL[1]
        expected = (text[:end], []) if end <= start else ("Wait.", [("add", arguments, is_whole)])
        assert rig.parse([*text[:end], ""], *settings("hermes"))[1:] == expected


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.POSSIBLE, "\n<think>\nHm</think>\n\n\n Hi", "\nHm", "\n Hi"),
        (Thinking.POSSIBLE, "<think>Hm</thi", "Hm</thi", ""),
        (Thinking.POSSIBLE, " <thi", "", " <thi"),
        (Thinking.POSSIBLE, "Hi <think>a</think>", "", "Hi <think>a</think>"),
        (Thinking.BEGUN, " Hm</think>Hi</think>", " Hm", "Hi</think>"),
        (Thinking.BEGUN, "<think>Hm</think>Hi", "Hm", "Hi"),
        (Thinking.BEGUN, f"{tagged(NOW)}</think>No.", tagged(NOW), "No."),
        (Thinking.BEGUN, f"{tagged(NOW)} or not", f"{tagged(NOW)} or not", ""),
        (Thinking.BEGUN, "Use <tool_call> tags", "Use <tool_call> tags", ""),
        (Thinking.BEGUN, tagged('{"name": "f"}'), tagged('{"name": "f"}'), ""),
        (Thinking.OVER, "<think>a</think>", "", "<think>a</think>"),
    ],
)
@pytest.mark.parametrize("format", [None, "hermes"])
def test_reasoning_is_split_off(format, thinking, text, reasoning, content):
    assert parse_every_way(text, format, thinking) == (reasoning, content, [])


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>\n\n"])
def test_a_call_that_ends_the_thinking_and_the_reply_is_a_call(ending):
    text = f"<think>Not {tagged(SUM)} but\n{tagged(NOW)}{ending}"
    expected = f"Not {tagged(SUM)} but\n", "", [("now", "{}")]
    assert parse_every_way(text, "hermes", Thinking.POSSIBLE) == expected


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "20", "20"),
        ("text", '\n  "a" </parameter> \\n\n', '\n  "a" </parameter> \\n\n'),
        ("text", "", ""),
        ("number", "20", 20),
        ("number", "-2.5e1", -25.0),
        ("number", "NaN", "NaN"),
        ("number", "twenty", "twenty"),
        ("size", "2", 2),
        ("note", "null", None),
        ("note", "20", "20"),
        ("flag", "True", True),
        ("list", """['it\\'s', None, "\\u00e9",]""", ["it's", None, "é"]),
        ("map", '{"id": "7"}', {"id": "7"}),
        ("unknown", "[1]", [1]),
        ("unknown", "None", "None"),
    ],
)
def test_plain_text_gets_the_type_of_its_schema(key, written, value):
    _, content, calls = rig.parse_every_way(
        function("set", **{key: written}), *settings("qwen3_coder")
    )
    assert (content, rig.loaded(calls)) == ("", [("set", {key: value})])


MINIMAX = "]<]minimax[>[<"
OTHERS = [
    (
        "pythonic",
        """[set(text='a, b=(1)', number="2", list=('x', None), map={'id': 'b'}), now()]""",
        [
            ("set", {"text": "a, b=(1)", "number": 2, "list": ["x", None], "map": {"id": "b"}}),
            ("now", {}),
        ],
    ),
    (
        "pythonic",
        '[set(text="""say "hi"\n""", flag=False,)]',
        [("set", {"text": 'say "hi"\n', "flag": False})],
    ),
    (
        "pythonic",
        '[set(text=7, note="f("a") + 1")]',
        [("set", {"text": "7", "note": 'f("a") + 1'})],
    ),
    (
        "gemma4",
        '<|tool_call>call:set{map:{id:<|"|>a}<|"|>,2:[true]},text:<|"|>"\\<|"|>}<tool_call|>',
        [("set", {"map": {"id": "a}", "2": [True]}, "text": '"\\'})],
    ),
    (
        "minimax_m3",
        '<tool_call>\n<invoke name="set"><list><item>1</item></list><map><id>7</id><n>7</n></map>'
        "<flag>true</flag></invoke></tool_call>".replace("<", MINIMAX),
        [("set", {"list": ["1"], "map": {"id": "7", "n": 7}, "flag": True})],
    ),
    (
        "minicpm5",
        '<function name="set"><param name="text"><![CDATA[<b></param>]]></param></function>',
        [("set", {"text": "<b></param>"})],
    ),
    ("qwen3_coder", "<function=now>\n</function>\n</tool_call>", [("now", {})]),
    (
        "openai",
        '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"b": 1}<|call|>',
        [("add", {"b": 1})],
    ),
]


@pytest.mark.parametrize(("format", "text", "calls"), OTHERS)
def test_other_syntaxes_become_json(format, text, calls):
    _, content, found = rig.parse_every_way(text, *settings(format))
    assert (content, rig.loaded(found)) == ("", calls)


@pytest.mark.parametrize(("format", "text", "calls"), OTHERS)
def test_a_call_is_whole_only_with_all_its_arguments(format, text, calls):
    for end in range(len(text)):
        *_, found = rig.parse([text[:end]], *settings(format))
        for (name, arguments, is_whole), expected in zip(found, calls, strict=False):
            if is_whole:
                assert (name, json.loads(arguments)) == expected
            else:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)


def test_the_messages_of_one_reply_keep_their_order():
    messages = [
        "<|channel|>analysis<|message|>Hm.",
        "<|channel|>commentary<|message|>One moment.",
        "<|channel|>analysis<|message|> So.",
        "<|channel|>commentary to=functions.now json<|message|>{}",
    ]
    text = "<|end|><|start|>assistant".join(messages)
    expected = "Hm. So.", "One moment.", [("now", "{}")]
    assert parse_every_way(text, "openai", Thinking.POSSIBLE) == expected


def test_text_is_let_out_as_soon_as_it_is_certain():
    parser = ReplyParser(settings("qwen3_coder")[0], Thinking.POSSIBLE, Calling(TOOLS))
    assert parser.add("<think>a<", is_last=False) == [Reasoning("a")]
    assert parser.add("/think>b <to", is_last=False) == [Text("b")]
    pieces = parser.add("ol_call>\n<function=set>\n<parameter=text>\nx\n", is_last=False)
    assert pieces == [CallStart("set"), Arguments('{"text": "x')]


def test_the_answers_start_is_found_wherever_the_text_is_cut():
    thinking, answer = "\n<think>a</think\n\n</think>\n\n", "\nIt is."
    for cut in range(len(text := thinking + answer)):
        start = AnswerStart(*settings(None, Thinking.POSSIBLE)[:2])
        parts = zip(start.split(text[:cut]), start.split(text[cut:]), strict=True)
        assert list(map("".join, parts)) == [thinking, answer]


@pytest.mark.parametrize(
    ("format", "start", "repeated"),
    [
        ("hermes", "", "<tool_call> "),
        ("hermes", "<tool_call>", " "),
        ("hermes", "<think>", tagged(NOW) + "a"),
        ("hermes", '<tool_call>{"arguments": [', "[1, "),
        ("qwen3_coder", function("set")[:27] + "<parameter=text>", "</parameter> "),
        ("glm45", "<tool_call>", "a"),
        ("pythonic", "[set(text='", "' "),
        ("openai", "", "<|start|>assistant<|channel|>"),
    ],
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_work_is_linear_in_the_length(format, start, repeated, is_streamed):
    def count_calls(number):
        text, events = start + repeated * number, Counter()
        sys.setprofile(lambda frame, event, _: events.update([event]))
        try:
            rig.parse([*text] if is_streamed else [text], *settings(format, Thinking.POSSIBLE))
        finally:
            sys.setprofile(None)
        return events.total()

    count_calls(1)
    assert count_calls(120) < 4.4 * count_calls(30)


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
