"""Checking a chat's messages, and bringing the many shapes that clients send into one.

A checked message's content is a string or a list of parts, as it was sent. A part is a text, an
image or a reference to a tool.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from . import checks

Message = Mapping[str, Any]
Part = dict[str, Any]
Content = str | list[Part]

_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_IMAGE_PARTS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image_pil": "image_pil",
    "image": "image",
}
_SURROGATE_ESCAPE = re.compile(r"\\u[dD]")


def has_images(messages: object) -> bool:
    """Say whether messages that have not been checked yet hold an image."""

    def mappings(listed: object) -> list[Message]:
        if not isinstance(listed, (list, tuple)):
            return []
        return [entry for entry in listed if isinstance(entry, (dict, Mapping))]

    parts = (part for message in mappings(messages) for part in mappings(message.get("content")))
    return any(isinstance(kind, str) and kind in _IMAGE_PARTS for kind in map(_kind, parts))


def message_text(message: Message) -> str:
    return as_text(read_message("message", message, [])["content"])


def read_message(name: str, given: object, pictures: list[object]) -> dict[str, Any]:
    """Check a message, and add its images to `pictures`.

    Empty fields go: clients send them, and templates often ask only whether a key is there.
    """
    message = {key: x for key, x in checks.mapping(name, given).items() if x is not None}
    checks.text(f"{name}['role']", message.get("role"))
    if calls := message.pop("tool_calls", None):
        calls = checks.items(f"{name}['tool_calls']", calls)
        message["tool_calls"] = [_tool_call(f"{name}['tool_calls']", call) for call in calls]
    if thoughts := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = thoughts

    content, name = message.get("content", []), f"{name}['content']"
    if not content and message["role"] == "assistant":
        content = message.get("refusal") or content
    if isinstance(content, list | tuple):
        parts = (_part(f"{name}[{index}]", part, pictures) for index, part in enumerate(content))
        return message | {"content": [part for part in parts if part]}
    return message | {"content": checks.text(name, content, may_be_empty=True)}


def _with_text_arguments(message: Message) -> Message:
    """Write the arguments of its calls as JSON text, for a template that takes no other."""

    def written(call: Message) -> Message:
        if not isinstance(function := call.get("function"), Mapping):
            return call
        arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return {**call, "function": {**function, "arguments": arguments}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(written, calls))} if calls else message


def _with_reasoning(message: Message) -> Message:
    """Give an assistant's message empty reasoning, for a template that insists on some."""
    return {"reasoning_content": "", **message} if message["role"] == "assistant" else message


MENDS = (_with_text_arguments, _with_reasoning)
"""Each changes a message for templates that refuse it as clients send it."""


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def as_parts(content: Content) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else content


def as_text(content: Content) -> str:
    """Join the texts and the names of tools, a line each."""
    parts = (part for part in as_parts(content) if part["type"] != "image")
    return "\n".join(part["text" if part["type"] == "text" else "name"] for part in parts)


def joined(contents: Sequence[Content]) -> Content:
    """Make one content of several, with a blank line between their texts."""
    if all(part["type"] != "image" for content in contents for part in as_parts(content)):
        return "\n\n".join(map(as_text, contents))
    return [part for content in contents for part in (text_part("\n"), *as_parts(content))][1:]


def _kind(part: Message) -> object:
    """An image may come without its type."""
    return part.get("type") or next((key for key in _IMAGE_PARTS.values() if key in part), None)


def _part(name: str, given: object, pictures: list[object]) -> Part | None:
    fields = text_part(given) if isinstance(given, str) else checks.mapping(name, given)
    kind = checks.text(f"{name}['type']", _kind(fields))
    if key := _TEXT_PARTS.get(kind):
        if key in fields and fields[key] is None:
            return None
        text = checks.text(f"{name}[{key!r}]", fields.pop(key, None), may_be_empty=True)
        return text_part(text) | {
            key: x for key, x in fields.items() if key not in ("type", "text")
        }
    if kind == "tool_reference":
        return {"type": kind, "name": checks.text(f"{name}['name']", fields.get("name"))}
    if not (key := _IMAGE_PARTS.get(kind)):
        raise checks.unsupported(f"{name}['type']", kind, "other input than text and images")
    name, picture = f"{name}[{key!r}]", fields.get(key)
    if isinstance(picture, Mapping):
        name, picture = f"{name}['url']", picture.get("url")
    if key == "image_url":
        checks.text(name, picture)
    pictures.append(picture)
    return {"type": "image"}


def _tool_call(name: str, given: object) -> Message:
    call = checks.mapping(name, given)
    if not isinstance(function := call.get("function"), Mapping):
        return call
    return call | {"function": {**function, "arguments": _arguments(function.get("arguments"))}}


def _arguments(given: object) -> Message:
    """Parse a call's arguments, which OpenAI's format has as JSON text, into the object that
    templates expect.

    Any other value counts as none. A model wrote it, perhaps cut off, and a refusal would come
    again with every later turn of the conversation.
    """
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
        if isinstance(given, str) and _SURROGATE_ESCAPE.search(given):
            json.dumps(parsed, ensure_ascii=False).encode()  # half of a pair is no text
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, Mapping) else {}
