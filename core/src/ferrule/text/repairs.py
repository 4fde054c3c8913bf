"""Rewriting what OpenAI's format allows and some chat templates refuse.

A refused turn would come back with every later request, and so end its conversation. Each repair
has a sample, and is made only for a template that refuses the sample and takes its repair.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from .messages import Message, as_text

Tool = Mapping[str, Any]
_Repair = Callable[[list[Message]], list[Message]]

_REASONING = ("reasoning", "reasoning_content", "thinking")
_NO_PARAMETERS = {"type": "object", "properties": {}}


def _with_description(function: Tool) -> Tool:
    return {**function, "description": function.get("description") or ""}


def _with_parameters(function: Tool) -> Tool:
    parameters = function.get("parameters") or _NO_PARAMETERS
    if isinstance(parameters, Mapping) and "properties" not in parameters:
        parameters = {**parameters, "properties": {}}
    return {**function, "parameters": parameters}


def _with_typed_calls(conversation: list[Message]) -> list[Message]:
    return [
        {**message, "tool_calls": [{"type": "function", **call} for call in calls]}
        if (calls := message.get("tool_calls"))
        else message
        for message in conversation
    ]


def _with_text_as_reasoning(conversation: list[Message]) -> list[Message]:
    """gpt-oss has one place for what comes before a call."""

    def repair(message: Message) -> Message:
        reasoning = next(filter(None, map(message.get, _REASONING)), None)
        if not (reasoning and "tool_calls" in message and (text := as_text(message["content"]))):
            return message
        return {**message, "content": "", **dict.fromkeys(_REASONING, f"{reasoning}\n\n{text}")}

    return list(map(repair, conversation))


def _without_empty_replies(conversation: list[Message]) -> list[Message]:
    """A reply that was cut off in its reasoning has no text."""

    def is_empty(message: Message) -> bool:
        return message["role"] == "assistant" and not (
            message["content"] or "tool_calls" in message
        )

    return [{**each, "content": " "} if is_empty(each) else each for each in conversation]


def _with_results_first(conversation: list[Message]) -> list[Message]:
    """Move what an agent has put between a call and its result behind the result."""
    ordered: list[Message] = []
    others: list[Message] = []  # since the assistant's last turn, if that has calls
    has_calls = False
    for message in conversation:
        if message["role"] == "assistant":
            ordered += others
            others, has_calls = [], "tool_calls" in message
        is_between = has_calls and message["role"] not in ("assistant", "tool")
        (others if is_between else ordered).append(message)
    return ordered + others


def _with_one_call_a_turn(conversation: list[Message]) -> list[Message]:
    """Give each call a turn of its own, which its result follows."""
    turns: list[list[Message]] = []  # each with the results that follow it
    for message in conversation:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [message for first, *results in turns for message in _split(first, results)]


def _split(turn: Message, results: list[Message]) -> Iterator[Message]:
    """Results go by their ids, or else by their order."""
    calls = turn.get("tool_calls", ())
    if len(calls) < 2:
        yield from (turn, *results)
        return
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    if len(places) == len(calls):
        results = sorted(results, key=lambda x: places.get(str(x.get("tool_call_id")), len(calls)))
    answered = {str(result.get("tool_call_id")) for result in results}
    has_ids, remaining = answered <= places.keys(), iter(results)
    for call in calls:
        yield {**turn, "tool_calls": [call]}
        if not has_ids or str(call.get("id")) in answered:
            yield from islice(remaining, 1)
        turn = {key: x for key, x in turn.items() if key not in _REASONING} | {"content": ""}
    yield from remaining


def _calls(*ids: str, **fields: str) -> list[Message]:
    """Make a sample, whose arguments and results must show."""
    calls = [
        {"id": each, **fields, "function": {"name": "f", "arguments": {"x": f"shown-{each}"}}}
        for each in ids
    ]
    results = [
        {"role": "tool", "tool_call_id": each, "name": "f", "content": _RESULT} for each in ids
    ]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


_RESULT = "shown-result"
_USER = {"role": "user", "content": "u"}
_IDS = ("probe0000", "probe0001")  # Mistral's templates take nine letters and digits
_ONE_CALL = _calls(_IDS[0], type="function")
_BEFORE_A_CALL = {"content": "text", **dict.fromkeys(_REASONING, "thought")}
_SAMPLES: dict[_Repair, list[Message]] = {
    _with_typed_calls: _calls(_IDS[0]),
    _with_text_as_reasoning: [_USER, {**_ONE_CALL[1], **_BEFORE_A_CALL}, _ONE_CALL[2]],
    _without_empty_replies: [_USER, {"role": "assistant", "content": ""}, _USER],
    _with_results_first: [*_ONE_CALL[:2], {"role": "system", "content": "s"}, _ONE_CALL[2]],
    _with_one_call_a_turn: _calls(*_IDS, type="function"),
}
_FUNCTION = {"name": "f", "description": "d", "parameters": _NO_PARAMETERS}
_FUNCTION_SAMPLES: dict[Callable[[Tool], Tool], list[Tool]] = {
    _with_description: [
        {"name": "f", "parameters": _NO_PARAMETERS},
        _FUNCTION | {"description": None},
    ],
    _with_parameters: [
        {"name": "f", "description": "d"},
        _FUNCTION | {"parameters": {"type": "object"}},
    ],
}


class Repairs:
    """Those that one template needs."""

    def __init__(
        self, render: Callable[[list[Message], list[Tool] | None], str], *, has_tools: bool
    ) -> None:
        """`render` gives "" for what the template refuses."""

        def takes(sample: list[Message], functions: Iterable[Tool] = (_FUNCTION,)) -> bool:
            tools: list[Tool] = [{"type": "function", "function": each} for each in functions]
            text = render(sample, tools if has_tools else None)
            ids = (call["id"] for each in sample for call in each.get("tool_calls", ()))
            results = (each["content"] for each in sample if each["role"] == "tool")
            shown = (*(f"shown-{each}" for each in ids), *results)
            return bool(text) and all(each in text for each in shown)

        self._repairs = [fix for fix, x in _SAMPLES.items() if not takes(x) and takes(fix(x))]
        self._function_repairs = [
            fix
            for fix, x in _FUNCTION_SAMPLES.items()
            if not takes([_USER], x) and takes([_USER], map(fix, x))
        ]

    def of_messages(self, conversation: list[Message]) -> list[Message]:
        for repair in self._repairs:
            conversation = repair(conversation)
        return conversation

    def of_tools(self, tools: Sequence[Tool] | None) -> Sequence[Tool] | None:
        return list(map(self._of_tool, tools)) if tools and self._function_repairs else tools

    def _of_tool(self, tool: Tool) -> Tool:
        """It has not been checked, and in Python it may be a function."""
        if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
            return tool
        for repair in self._function_repairs:
            tool = {**tool, "function": repair(tool["function"])}
        return tool
