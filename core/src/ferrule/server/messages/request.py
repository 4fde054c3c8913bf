"""From a Messages request to a neutral chat."""

import re
from collections.abc import Iterator
from typing import Any

from ferrule.text import checks
from ferrule.text.messages import text_part

from ..errors import ApiError
from ..protocol import ChatBody, DeferredTool, TranslatedBody
from ..replies import Json
from ..translation import (
    Transcript,
    chat_body,
    describe_tool,
    drop_web_search,
    field,
    function_tool,
    image_part,
    objects,
    unpack_reasoning,
)

# Claude Code puts it before the system prompt, and changes it with each request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_NO_PREFILL = {"role": "assistant", "content": "", "tool_calls": []}
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
_THINKING = ("enabled", "adaptive", "between_tools", "disabled")


class CountTokensBody(TranslatedBody, kw_only=True):
    IGNORED = ("cache_control", "context_management", "diagnostics", "inference_geo", "speed")

    messages: list[Any]
    system: str | list[Any] | None = None
    tools: list[Any] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    output_format: dict[str, Any] | None = None
    stop_sequences: list[str] | None = None
    max_tokens: int | None = None
    thread: dict[str, Any] | None = None
    mcp_servers: list[Any] | None = None
    compaction: dict[str, Any] | None = None


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int


def read_chat(body: CountTokensBody, template_defaults: Json) -> ChatBody:
    if body.mcp_servers:
        raise checks.unsupported("mcp_servers", "...", "tools that the server runs")
    if body.compaction is not None:
        raise checks.unsupported("compaction", body.compaction, "compaction by the server")
    if body.thread and body.thread.get("type") != "create":  # it has only the newest messages
        raise ApiError(404, "no thread is kept here; send the whole conversation", "thread")
    tools = list(_read_tools("tools", body.tools or []))
    messages = _History(tools).read(body)
    if len(messages) > 1 and messages[-1] == _NO_PREFILL:
        messages.pop()
    last, config = messages[-1] if messages else {}, body.output_config or {}
    is_prefill = last.get("role") == "assistant" and bool(last["content"]) > bool(
        last["tool_calls"]
    )
    return chat_body(
        body,
        messages=messages,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or body.stop,
        tools=tools,
        response_format=_read_format(config.get("format") or body.output_format),
        **_read_choice(body.tool_choice),
        **_read_thinking(body, config.get("effort"), template_defaults),
    )


def _read_tools(name: str, given: list[Any]) -> Iterator[Json]:
    """A search for tools that the server should run has no need to, as all of them are shown."""
    kinds = {
        where: field(where, tool, "type") if tool.get("type") else "custom"
        for where, tool in objects(name, given)
    }
    shows_all = any(kind.startswith("tool_search_tool") for kind in kinds.values())
    has_own = "custom" in kinds.values()
    for (where, kind), tool in zip(kinds.items(), given, strict=True):
        if kind == "custom":
            is_deferred = bool(tool.get("defer_loading")) and not shows_all
            own_name, schema = field(where, tool, "name"), tool.get("input_schema")
            yield function_tool(where, own_name, tool, schema, is_deferred=is_deferred)
        elif kind.startswith("web_search"):
            drop_web_search(where, kind, has_other_tools=has_own)
        elif not kind.startswith("tool_search_tool"):
            raise checks.unsupported(f"{where}['type']", kind, "a tool built into the API")


def _read_choice(given: Json | None) -> Json:
    if given is None:
        return {}
    choice: Any = _CHOICES[checks.choice("tool_choice['type']", given.get("type"), _CHOICES)]
    choice = choice or {
        "type": "function",
        "function": {"name": field("tool_choice", given, "name")},
    }
    return {
        "tool_choice": choice,
        "parallel_tool_calls": not given.get("disable_parallel_tool_use"),
    }


def _read_format(given: object) -> Json | None:
    if given is None:
        return None
    name = "output_config['format']"
    fields = checks.mapping(name, given)
    checks.choice(f"{name}['type']", fields.get("type"), ["json_schema"])
    schema = checks.mapping(f"{name}['schema']", fields.get("schema"))
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _read_thinking(body: CountTokensBody, effort: object, template_defaults: Json) -> Json:
    """Unasked, a model does not think here: clients take the first block for the text."""
    fields: Json = {"reasoning_effort": effort}
    if body.thinking is not None:
        thinks = (
            checks.choice("thinking['type']", body.thinking.get("type"), _THINKING) != "disabled"
        )
        if (budget := body.thinking.get("budget_tokens")) is not None:
            fields["thinking_token_budget"] = checks.integer("thinking['budget_tokens']", budget, 0)
    else:
        thinks = effort is not None or template_defaults.get("enable_thinking", False)
    variables = {"enable_thinking": thinks} | (body.chat_template_kwargs or {})
    return fields | {"chat_template_kwargs": variables}


class _History:
    def __init__(self, tools: list[Json]) -> None:
        """`tools` gains those that the messages define."""
        self._transcript, self._tools = Transcript(), tools
        self._names = {tool["function"]["name"] for tool in tools}
        self._unloaded = {x["function"]["name"]: x for x in tools if isinstance(x, DeferredTool)}

    def read(self, body: CountTokensBody) -> list[Json]:
        self._system("system", body.system or "")
        readers = {"user": self._user, "assistant": self._assistant, "system": self._system}
        for where, message in objects("messages", body.messages):
            role = checks.choice(f"{where}['role']", message.get("role"), readers)
            readers[role](f"{where}['content']", message.get("content"))
        return self._transcript.messages()

    def _system(self, name: str, content: object) -> None:
        texts = (self._instruction(*each) for each in _blocks(name, content))
        if text := "\n\n".join(filter(None, (_BILLING_HEADER.sub("", each) for each in texts))):
            self._transcript.add("system", text)

    def _instruction(self, where: str, block: Json) -> str:
        if block.get("type") not in ("tool_addition", "tool_removal"):
            return field(where, block, "text")
        tool = checks.mapping(where := f"{where}['tool']", block.get("tool"))
        if block["type"] == "tool_removal":
            return f"This tool can no longer be called: {field(where, tool, 'name')}"
        if tool.get("type") != "tool_definition":
            return f"This tool can now be called: {self._load(field(where, tool, 'name'))}"
        added = list(map(DeferredTool, _read_tools(where, [tool.get("definition")])))
        for each in added:
            if (name := each["function"]["name"]) not in self._names:
                self._names.add(name)
                self._tools.append(each)
        return "".join(f"This tool can now be called: {describe_tool(each)}" for each in added)

    def _load(self, name: str) -> str:
        """Give a deferred tool's definition the first time, and else only the name."""
        return describe_tool(tool) if (tool := self._unloaded.pop(name, None)) else name

    def _user(self, name: str, content: object) -> None:
        parts, has_results = [], False
        for where, block in _blocks(name, content):
            if block.get("type") == "tool_result":
                self._result(where, block)
                has_results = True
            else:
                parts += self._parts(where, block)
        if parts or not has_results:
            self._transcript.add("user", parts)

    def _result(self, where: str, block: Json) -> None:
        parts = self._all_parts(f"{where}['content']", block.get("content") or "")
        if block.get("is_error"):
            parts.insert(0, text_part("Error:"))
        self._transcript.add("tool", parts, tool_call_id=field(where, block, "tool_use_id"))

    def _assistant(self, name: str, content: object) -> None:
        transcript = self._transcript
        for where, block in _blocks(name, content):
            match block.get("type"):
                case "text":
                    transcript.say(field(where, block, "text"))
                case "thinking":
                    text = field(where, block, "thinking")
                    transcript.reason(text or unpack_reasoning(block.get("signature")))
                case "tool_use":
                    arguments = checks.mapping(f"{where}['input']", block.get("input"))
                    transcript.call(
                        field(where, block, "id"), field(where, block, "name"), arguments
                    )
                case "redacted_thinking":
                    pass
                case kind:
                    raise checks.unsupported(f"{where}['type']", kind, "a tool built into the API")

    def _all_parts(self, name: str, content: object) -> list[Json]:
        return [part for where, x in _blocks(name, content) for part in self._parts(where, x)]

    def _parts(self, where: str, block: Json) -> list[Json]:
        match block.get("type"):
            case "text":
                return [text_part(field(where, block, "text"))]
            case "image":
                return [image_part(_image_url(f"{where}['source']", block.get("source")))]
            case "tool_reference":
                return [text_part(self._load(field(where, block, "tool_name")))]
            case "search_result":
                heading = [text_part(field(where, block, key)) for key in ("title", "source")]
                return heading + self._all_parts(f"{where}['content']", block.get("content"))
            case "document":
                keys = filter(block.get, ("title", "context"))
                heading = [text_part(field(where, block, key)) for key in keys]
                return heading + self._document(f"{where}['source']", block.get("source"))
            case kind:
                raise checks.unsupported(
                    f"{where}['type']", kind, "other input than text and images"
                )

    def _document(self, where: str, given: object) -> list[Json]:
        source = checks.mapping(where, given)
        if source.get("type") == "text":
            return [text_part(field(where, source, "data"))]
        if source.get("type") == "content":
            return self._all_parts(f"{where}['content']", source.get("content"))
        raise checks.unsupported(f"{where}['type']", source.get("type"), "PDF or uploaded files")


def _blocks(name: str, content: object) -> Iterator[tuple[str, Json]]:
    return objects(name, [text_part(content)] if isinstance(content, str) else content)


def _image_url(where: str, given: object) -> str:
    source = checks.mapping(where, given)
    if checks.choice(f"{where}['type']", source.get("type"), ("base64", "url")) == "url":
        return field(where, source, "url")
    return f"data:{field(where, source, 'media_type')};base64,{field(where, source, 'data')}"
