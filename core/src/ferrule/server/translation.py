"""What Responses and Messages share on their way to a neutral chat.

A turn is translated by itself, and stays where it was. So a conversation that has grown gives the
same messages as before and some more, and its prefix stays cached.
"""

import base64
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.messages import text_part

from .protocol import ChatBody, DeferredTool, TranslatedBody
from .replies import Json

logger = logging.getLogger(__name__)

Content = str | list[Json]

_PACKED = "ferrule:"


class Transcript:
    """Collects a chat's messages. A run of the user's turns is one, and so is the assistant's."""

    def __init__(self) -> None:
        self.has_reply = False
        self._messages: list[Json] = []
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Json] = []

    def add(self, role: str, content: Content, **fields: str) -> None:
        self._end_reply()
        if not isinstance(content, str) and len(content) == 1 and "text" in content[0]:
            content = content[0]["text"]
        if role != "user":
            self._messages.append({"role": role, "content": content, **fields})
        elif self._messages and self._messages[-1]["role"] == "user":
            self._messages[-1]["content"].append(content)
        else:
            self._messages.append({"role": role, "content": [content]})

    def reason(self, text: str) -> None:
        self._reasoning += filter(None, [text])

    def say(self, text: str) -> None:
        self._texts.append(text)
        self.has_reply = True

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": call_id, "type": "function", "function": function})
        self.has_reply = True

    def messages(self) -> list[Json]:
        self._end_reply()
        return [
            each | {"content": _joined(each["content"])} if each["role"] == "user" else each
            for each in self._messages
        ]

    def _end_reply(self) -> None:
        if self._reasoning or self._texts or self._calls:
            message: Json = {"role": "assistant", "content": "\n\n".join(filter(None, self._texts))}
            if self._reasoning:
                message["reasoning"] = "\n\n".join(self._reasoning)
            self._messages.append(message | {"tool_calls": self._calls})
            self._reasoning, self._texts, self._calls = [], [], []


def _joined(contents: list[Content]) -> Content:
    """Many templates refuse two user's turns in a row, which these protocols allow."""
    if len(texts := [each for each in contents if isinstance(each, str)]) == len(contents):
        return "\n\n".join(texts)
    listed = ([text_part(each)] if isinstance(each, str) else each for each in contents)
    return [part for parts in listed for part in (text_part("\n"), *parts)][1:]


def chat_body(body: TranslatedBody, **fields: Any) -> ChatBody:
    if body.n not in (None, 1):
        raise checks.invalid("n", body.n, "1 in this protocol")
    if body.prompt_logprobs is not None:
        raise needs_chat_completions("prompt_logprobs")
    return ChatBody(
        **{name: getattr(body, name) for name in TranslatedBody.__struct_fields__} | fields
    )


def needs_chat_completions(name: str) -> InputError:
    return InputError(f"{name} asks for logprobs, which only /v1/chat/completions gives", name)


def objects(name: str, given: object) -> Iterator[tuple[str, Json]]:
    """Give each object of a list, with its name for errors."""
    for index, each in enumerate(checks.items(name, given)):
        where = f"{name}[{index}]"
        yield where, each if isinstance(each, dict) else checks.mapping(where, each)


def field(where: str, fields: Json, key: str) -> str:
    if not isinstance(text := fields.get(key), str):
        raise checks.invalid(f"{where}[{key!r}]", text, "a string")
    return text


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(
    where: str, name: str, given: Json, parameters: object, *, is_deferred: bool
) -> Json:
    """Write a tool as Chat Completions has it, with the fields that templates count on."""
    schema = {"type": "object", "properties": {}} if parameters is None else parameters
    function: Json = {
        "name": checks.text(f"{where}['name']", name),
        "description": field(where, given, "description") if given.get("description") else "",
        "parameters": checks.mapping(f"{where}'s schema", schema),
    }
    if given.get("strict"):
        function["strict"] = True
    return (DeferredTool if is_deferred else dict)(type="function", function=function)


def describe_tool(tool: Json) -> str:
    """Write a deferred tool for the turn that loads it. The prompt's list must not change."""
    return json.dumps(tool["function"], ensure_ascii=False)


def drop_web_search(where: str, kind: str, *, has_other_tools: bool) -> None:
    """Agents offer it unasked, beside their own tools. Alone, it is what the request is for."""
    if not has_other_tools:
        raise checks.unsupported(f"{where}['type']", kind, "web search")
    _warn_of_web_search()


@cache
def _warn_of_web_search() -> None:
    logger.warning("A request offers web search, which Ferrule lacks; the model is not shown it")


def pack_reasoning(text: str) -> str:
    """For the opaque field that clients send back where they drop the text. It is no secret."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """Another server's gives nothing."""
    if isinstance(packed, str) and packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""
