"""A conversation's tools and calls, as the model's template can take them."""

import json
from itertools import count
from typing import Any

from ferrule.frontend.replies import short_call_id
from ferrule.text.replies.formats import ReplyFormat
from ferrule.text.replies.model_format import ModelFormat

from .protocol import ChatBody, DeferredTool

_TOOLS = "You can call these tools, which are described in JSON:\n{}"
_HOW_TO_CALL = (
    '\n\nTo call one, reply with only {"name": its name, "arguments": an object}, and you will get '
    "its result. Otherwise, answer as usual."
)


def for_template(
    body: ChatBody, model_format: ModelFormat, *, has_parser: bool
) -> tuple[list[Any], list[Any] | None]:
    """Give the messages and the tools. What is malformed is left for the renderer to name.

    If the template would show no tools, a system message does. Whoever names a parser for such a
    template has a prompt of their own for that.
    """
    messages = _with_known_ids(body.messages, model_format.format)
    tools = [tool for tool in body.tools or () if type(tool) is not DeferredTool] or None
    if not tools or model_format.shows_tools or has_parser:
        return messages, tools
    if body.tool_choice == "none" and not any(map(_calls, messages)):  # no part in this chat
        return messages, tools
    text = _TOOLS.format("\n".join(_json(tool.get("function", tool)) for tool in tools))
    if not model_format.has_own_calls:
        text, messages = text + _HOW_TO_CALL, list(map(_with_calls_as_text, messages))
    return _with_instructions(messages, text), tools


def _with_instructions(messages: list[Any], text: str) -> list[Any]:
    match messages:
        case [{"role": "system" | "developer", "content": str(own)} as first, *others]:
            return [first | {"content": f"{own}\n\n{text}"}, *others]
    return messages and [{"role": "system", "content": text}, *messages]


def _with_calls_as_text(message: Any) -> Any:
    written = []
    for call in _calls(message):
        match call:
            case {"function": {"name": str(name)} as function}:
                given = function.get("arguments") or {}
                arguments = given if isinstance(given, str) else _json(given)
                written.append(f'{{"name": {_json(name)}, "arguments": {arguments}}}')
    if not written:
        return message
    content = message.get("content") or []
    parts = content if isinstance(content, list) else [content]
    return message | {"content": [*parts, "\n".join(written)], "tool_calls": None}


def _calls(message: Any) -> list[Any]:
    calls = message.get("tool_calls") if isinstance(message, dict) else None
    return calls if isinstance(calls, list) else []


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_known_ids(messages: list[Any], format: ReplyFormat) -> list[Any]:
    """Give the calls ids that the model knows: the conversation may have begun with another."""
    if format.call_ids == "any":
        return messages
    indexed: dict[str, str] = {}
    numbers = count()

    def with_new_id(fields: Any, key: str) -> Any:
        if not isinstance(fields, dict) or not isinstance(old := fields.get(key), str):
            return fields
        if format.call_ids == "short":
            return fields | {key: short_call_id(old)}
        if isinstance(function := fields.get("function"), dict):  # each result repeats the name
            indexed[old] = f"functions.{function.get('name')!s:.128}:{next(numbers)}"
        return fields | {key: indexed.get(old, old)}

    def renamed(message: Any) -> Any:
        if calls := _calls(message):
            message = message | {"tool_calls": [with_new_id(call, "id") for call in calls]}
        return with_new_id(message, "tool_call_id")

    return list(map(renamed, messages))
