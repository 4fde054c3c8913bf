"""From a Responses request to a neutral chat."""

from typing import Any

from ferrule.text import checks
from ferrule.text.messages import text_part

from ..protocol import ChatBody, TranslatedBody
from ..replies import Json
from ..translation import (
    Content,
    Transcript,
    chat_body,
    describe_tool,
    field,
    image_part,
    needs_chat_completions,
    objects,
    unpack_reasoning,
)
from .tools import INPUT, SEARCH, Toolbox, function_name

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "text"), "text") | {"refusal": "refusal"}
_UNSUPPORTED = {
    "background": "responses in the background",
    "conversation": "stored conversations",
    "prompt": "stored prompts",
    "moderation": "moderation",
}


class ResponsesBody(TranslatedBody, kw_only=True):
    IGNORED = (
        *("stream_options", "truncation", "context_management", "max_tool_calls", "image"),
        *("client_metadata", "prompt_cache_options", "prompt_cache_retention"),
    )

    input: str | list[Any] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: int | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None
    top_logprobs: int | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    moderation: Any = None


def read_chat(
    body: ResponsesBody, earlier: list[Json], items: list[Json], tools: Toolbox
) -> ChatBody:
    """`earlier` are the items of the previous response, and `items` the request's own."""
    for name, feature in _UNSUPPORTED.items():
        if value := getattr(body, name):
            raise checks.unsupported(name, value, feature)
    if body.top_logprobs or "message.output_text.logprobs" in (body.include or ()):
        raise needs_chat_completions("top_logprobs" if body.top_logprobs else "include")
    transcript = Transcript()
    if body.instructions:
        transcript.add("system", body.instructions)
    for where, item in (*objects("previous_response_id", earlier), *objects("input", items)):
        _read_item(where, item, transcript, tools)
    if not (earlier or items or body.instructions):
        raise checks.invalid("input", body.input, "a string, or a list of at least one item")
    return chat_body(
        body,
        messages=transcript.messages(),
        max_tokens=body.max_output_tokens,
        tools=list(tools.functions.values()),
        tool_choice=tools.choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=(body.reasoning or {}).get("effort"),
        response_format=_read_format((body.text or {}).get("format")),
    )


def _read_item(where: str, item: Json, transcript: Transcript, tools: Toolbox) -> None:
    match kind := item.get("type") or "message":
        case "message":
            role = checks.choice(f"{where}['role']", item.get("role"), _ROLES)
            content = _content(f"{where}['content']", item.get("content") or "")
            if role != "assistant":
                transcript.add(role, content)
            elif isinstance(content, str):
                transcript.say(content)
            else:
                transcript.say("".join(field(f"{where}'s part", part, "text") for part in content))
        case "reasoning":
            whole = _texts(where, item, "content") or unpack_reasoning(
                item.get("encrypted_content")
            )
            transcript.reason(whole or _texts(where, item, "summary"))
        case "function_call" | "custom_tool_call":
            name = function_name(where, field(where, item, "name"), item.get("namespace"))
            text = field(where, item, "arguments" if kind == "function_call" else INPUT)
            arguments = text if kind == "function_call" else {INPUT: text}
            transcript.call(field(where, item, "call_id"), name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            output = _content(f"{where}['output']", item.get("output") or "")
            transcript.add("tool", output, tool_call_id=field(where, item, "call_id"))
        case "tool_search_call":
            arguments = checks.mapping(f"{where}['arguments']", item.get("arguments"))
            transcript.call(field(where, item, "call_id"), SEARCH, arguments)
        case "tool_search_output":
            found = tools.add(f"{where}['tools']", item.get("tools"), is_late=True)
            listed = "\n".join(map(describe_tool, found)) or "No tools were found."
            transcript.add("tool", listed, tool_call_id=field(where, item, "call_id"))
        case "additional_tools":
            added = tools.add(f"{where}['tools']", item.get("tools"), is_late=transcript.has_reply)
            if added and transcript.has_reply:
                listed = "\n".join(map(describe_tool, added))
                transcript.add("developer", f"These tools can now be called too:\n{listed}")
        case "web_search_call":  # another server's, which says nothing of what was found
            pass
        case _:
            raise checks.unsupported(f"{where}['type']", kind, "a feature built into the API")


def _content(name: str, given: object) -> Content:
    return given if isinstance(given, str) else [_part(*each) for each in objects(name, given)]


def _part(where: str, part: Json) -> Json:
    kind = field(where, part, "type")
    if key := _TEXT_KEYS.get(kind):
        return text_part(field(where, part, key))
    if kind == "input_image" and not part.get("file_id"):
        return image_part(field(where, part, "image_url"))
    feature = "uploaded files" if kind == "input_image" else "other input than text and images"
    raise checks.unsupported(f"{where}['type']", kind, feature)


def _texts(where: str, item: Json, key: str) -> str:
    parts = objects(f"{where}[{key!r}]", item.get(key) or [])
    return "\n\n".join(field(place, part, "text") for place, part in parts)


def _read_format(given: object) -> Json | None:
    if given is None:
        return None
    name = "text['format']"
    fields = checks.mapping(name, given)
    kind = checks.choice(
        f"{name}['type']", fields.get("type"), ("text", "json_object", "json_schema")
    )
    if kind != "json_schema":
        return {"type": kind}
    schema = checks.mapping(f"{name}['schema']", fields.get("schema"))
    return {"type": kind, "json_schema": {"schema": schema}}
