"""Finding how a model writes its replies, from its chat template.

The template renders a few calls. A format is the model's if its parser reads them back exactly:
one of the known formats, or else one that is worked out from that text.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..schemas.structure import type_of
from .formats import ReplyFormat, Span, words
from .inference import ARGUMENTS, IDS, KEYS, NAMES, common_start, infer_calls
from .known import FORMATS, OTHER_REASONING
from .parser import Calling, ReplyParser
from .pieces import Arguments, CallStart, Text
from .thinking import Thinking

Render = Callable[..., str]
"""Takes messages and the template's variables, and gives "" if the template refuses them."""

_QUESTION, _ANSWER, _THOUGHT = "probe-question", "probe-answer", "probe-thought"
_PROPERTIES = {key: {"type": type_of(x), "description": key} for key, x in ARGUMENTS[0].items()}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(KEYS[:1])}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": _SCHEMA}}
    for name in NAMES
]
# Shows whether the newlines around a value are layout.
_AWKWARD = ({KEYS[0]: "\nvalue_a\n"},)
_OWN_END = re.compile(r"\s*(<\|\w+\|?>\s*)?")  # of a turn with calls, such as <|eom_id|>
_THINK_TAG = re.compile(r"</([\w:|]*(?:think|thought|reasoning)[\w:|]*)>")
_AROUND_THOUGHT = re.compile(rf"(<([^<>]+)>)\s*{_THOUGHT}\s*(</\2>)")


def detect_format(source: str, render: Render) -> ReplyFormat:
    """`source` is the template's text."""
    probes = _Probes(render)
    reasoning = _reasoning(source, probes)
    format = _calls(source, probes, reasoning)
    format = replace(format, reasoning=format.reasoning or reasoning)
    if format.call_ids != "indexed":
        is_strict = probes.calls(ARGUMENTS[:1]) and not probes.calls(ARGUMENTS[:1], ["call_0"])
        format = replace(format, call_ids="short" if is_strict else format.call_ids)
    return format


def shows_tools(source: str, render: Render) -> bool:
    """Some templates write calls and no tools, and some look for tools only within a message."""
    question = [{"role": "user", "content": _QUESTION}]
    with_tools, without = render(question, tools=_TOOLS), render(question)
    return "tools" in source and (not with_tools or with_tools != without)


class _Probes:
    """What the template writes for an assistant's turn, after its header."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.prompt = self._after_question([], add_generation_prompt=True)
        self.answer = self._turn({"content": _ANSWER})
        self.ending = self.answer.partition(_ANSWER)[2]
        thoughts = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _THOUGHT)
        turn = {"role": "assistant", "content": _ANSWER, **thoughts}
        self.thinking = self._after_question([turn], enable_thinking=True) + self.prompt

    def calls(self, arguments: Sequence[Any], ids: Sequence[str] = IDS) -> str:
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": values}}
            for call_id, name, values in zip(ids, NAMES, arguments, strict=False)
        ]
        turn = self._turn({"content": "", "tool_calls": calls})
        return turn if KEYS[0] in turn else ""

    def _turn(self, fields: dict[str, Any]) -> str:
        turn = self._after_question([{"role": "assistant", **fields}])
        return turn[len(common_start(turn, self.prompt)) :]

    def _after_question(self, turns: list[dict[str, Any]], **variables: Any) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *turns]
        return self._render(messages, tools=_TOOLS, **variables).rpartition(_QUESTION)[2]


def _reasoning(source: str, probes: _Probes) -> Span | None:
    if found := _AROUND_THOUGHT.search(probes.thinking):
        is_first = probes.thinking[: found.start()].rstrip("\n") == probes.prompt
        lead = probes.thinking[len(probes.prompt) : found.start()] * is_first
        return Span(lead + found[1], found[3])
    shown = probes.thinking + source
    tags = (Span(f"<{name}>", f"</{name}>") for name in _THINK_TAG.findall(shown))
    if span := next((x for x in (*OTHER_REASONING, *tags) if x.closing in shown), None):
        return span
    return Span("<think>", "</think>") if "<think>" in probes.thinking else None


def _calls(source: str, probes: _Probes, reasoning: Span | None) -> ReplyFormat:
    # A template may write only the first call.
    examples = [
        (reply, arguments[: 1 + (NAMES[1] in reply)])
        for arguments in (ARGUMENTS[:1], ARGUMENTS, _AWKWARD)
        if (reply := probes.calls(arguments))
    ]
    if not examples:
        return _mentioned(source)
    for format in FORMATS:
        own = format.reasoning or reasoning
        replies = ((_without_thinking(reply, own), given) for reply, given in examples)
        if _reads_answer(format, probes) and all(
            _reads(format, *x, probes.ending) for x in replies
        ):
            return format
    return _inferred(examples, probes, reasoning) or _mentioned(source)


def _inferred(
    examples: list[tuple[str, Any]], probes: _Probes, reasoning: Span | None
) -> ReplyFormat | None:
    def only_calls(reply: str) -> str:
        reply = reply[len(common_start(reply, probes.answer)) :]
        return _without_ending(_without_thinking(reply, reasoning), probes.ending)

    examples = [(only_calls(reply).rstrip(), given) for reply, given in examples]
    if not (calls := infer_calls(max((reply for reply, _ in examples), key=len))):
        return None
    format = ReplyFormat(calls=(calls,))
    return format if all(_reads(format, *each, "") for each in examples) else None


def _without_thinking(reply: str, reasoning: Span | None, mark: str = NAMES[0]) -> str:
    """Templates write an empty thinking in many ways, which say nothing about calls."""
    head, mark, rest = reply.partition(mark)
    return head.rpartition(reasoning.closing)[2] + mark + rest if reasoning else reply


def _reads(format: ReplyFormat, reply: str, given: Sequence[Any], ending: str) -> bool:
    calling = Calling(dict.fromkeys(NAMES, _SCHEMA))
    pieces = ReplyParser(format, Thinking.POSSIBLE, calling).add(reply, is_last=True)
    rest = pieces.pop() if pieces and isinstance(pieces[-1], Text) else Text("")
    assert isinstance(rest, Text)
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    try:
        found = [json.loads(piece.text) for piece in pieces if isinstance(piece, Arguments)]
    except ValueError:
        return False
    is_clean = Text not in map(type, pieces) and _OWN_END.fullmatch(
        _without_ending(rest.text, ending)
    )
    return bool(is_clean) and names == list(NAMES[: len(given)]) and found == list(given)


def _reads_answer(format: ReplyFormat, probes: _Probes) -> bool:
    reply = _without_thinking(probes.answer, format.reasoning, _ANSWER)
    pieces = ReplyParser(format, Thinking.POSSIBLE).add(reply, is_last=True)
    text = "".join(piece.text for piece in pieces if isinstance(piece, Text))
    return not format.text or text.lstrip().startswith(_ANSWER)


def _without_ending(reply: str, ending: str) -> str:
    """Cut a reply where the template ends the turn, as it does after an answer."""
    last_value = max(reply.rfind(KEYS[0]), 0)
    marks = (ending.strip(), *(word for word in words(ending) if word[0] + word[-1] == "<>"))
    cuts = (reply.find(mark, last_value) for mark in marks if mark)
    return reply[: min((cut for cut in cuts if cut >= 0), default=None)]


def _mentioned(source: str) -> ReplyFormat:
    """Some templates write no calls, but tell the model how to."""

    def num_mentioned(format: ReplyFormat) -> int:
        call = format.calls[0]
        markers = [word for word in words(call.opening) if len(word) > 1]
        is_there = not call.is_bare and all(marker in source for marker in markers)
        return len(markers) * is_there

    best = max(FORMATS, key=num_mentioned)
    return best if num_mentioned(best) else ReplyFormat()
