"""`tools` and `tool_choice`: which calls to look for, and whether to force one."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.replies.matching import can_fill
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.schemas.lark_pattern import lark_pattern
from ferrule.text.schemas.structure import Schema

from .args import ServerArgs
from .protocol import ChatBody

_CUSTOM_INPUT = "input"


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    """Of its arguments."""
    is_strict: bool
    has_grammar: bool
    """A custom tool's grammar has become the pattern of its one argument."""


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    tools: list[Tool]
    is_forced: bool
    is_named: bool
    is_parallel: bool


def with_allowed_tools(body: ChatBody) -> ChatBody:
    """Check the tools' shape. The choice "allowed_tools" comes to a plain one, among fewer."""
    choice, kind = body.tool_choice, "allowed_tools"
    if choice == "none":
        return body
    names = [_function(f"tools[{i}]", tool)["name"] for i, tool in enumerate(body.tools or ())]
    if not isinstance(choice, dict) or choice.get("type") != kind:
        return body
    where = f"tool_choice[{kind!r}]"
    given = checks.mapping(where, choice.get(kind))
    mode = checks.choice(f"{where}['mode']", given.get("mode"), ("auto", "required"))
    known, allowed = dict.fromkeys(names), set()
    for index, tool in enumerate(checks.items(f"{where}['tools']", given.get("tools"))):
        place = f"{where}['tools'][{index}]"
        name = _function(place, checks.mapping(place, tool))["name"]
        allowed.add(checks.choice(f"{place}['function']['name']", name, known))
    tools = [tool for name, tool in zip(names, body.tools or (), strict=True) if name in allowed]
    return msgspec.structs.replace(body, tools=tools, tool_choice=mode)


def read_tools(body: ChatBody, args: ServerArgs, model_format: ModelFormat) -> ToolUse | None:
    """None if no call is looked for."""
    choice = "auto" if body.tool_choice is None else body.tool_choice
    if isinstance(choice, str):
        checks.choice("tool_choice", choice, ("none", "auto", "required"))
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    if not body.tools:
        raise InputError("tool_choice asks for a call, so it needs tools", "tool_choice")
    may_call = model_format.shows_tools or model_format.has_own_calls
    if choice == "auto" and not (may_call or args.enable_auto_tool_choice):
        raise InputError(
            "this model's chat template shows it no tools, so it cannot choose one; start the "
            'server with a --chat-template that does, or send tool_choice="required", "none" or '
            "a function's name",
            "tool_choice",
        )
    tools: dict[str, Tool] = {}
    for index, given in enumerate(body.tools):
        where = f"tools[{index}]['function']"
        tool = _read_tool(where, _function(f"tools[{index}]", given), model_format)
        if tools.setdefault(tool.name, tool) is not tool:
            raise checks.invalid(f"{where}['name']", tool.name, "unique")
    if is_named := isinstance(choice, dict):
        name = _function("tool_choice", checks.mapping("tool_choice", choice))["name"]
        tools = {name: tools[checks.choice("tool_choice['function']['name']", name, tools)]}
    return ToolUse(
        tools=list(tools.values()),
        is_forced=choice != "auto",
        is_named=is_named,
        is_parallel=body.parallel_tool_calls is not False and not is_named,
    )


def _function(name: str, given: dict[str, Any]) -> dict[str, Any]:
    checks.choice(f"{name}['type']", given.get("type", "function"), ["function"])
    function = checks.mapping(f"{name}['function']", given.get("function"))
    checks.text(f"{name}['function']['name']", function.get("name"))
    return function


def _read_tool(where: str, function: dict[str, Any], model_format: ModelFormat) -> Tool:
    name = function["name"]
    if not all(can_fill(call.head, "{name}", name) for call in model_format.format.calls):
        raise checks.invalid(f"{where}['name']", name, "letters, digits, '_', '.' and '-'")
    given = function.get("parameters") or {"additionalProperties": False}
    schema = checks.mapping(f"{where}['parameters']", given) | {"type": "object"}
    if (pattern := _input_pattern(f"{where}['format']", function.get("format"))) is not None:
        text = {"type": "string", "pattern": f"^(?:{pattern})$"}
        schema = {"type": "object", "properties": {_CUSTOM_INPUT: text}}
        schema |= {"required": [_CUSTOM_INPUT], "additionalProperties": False}
    is_strict = checks.flag(f"{where}['strict']", function.get("strict") or False)
    return Tool(name, schema, is_strict or pattern is not None, pattern is not None)


def _input_pattern(where: str, given: object) -> str | None:
    if given is None or (format := checks.mapping(where, given)).get("type") != "grammar":
        return None
    definition = checks.text(f"{where}['definition']", format.get("definition"))
    if checks.choice(f"{where}['syntax']", format.get("syntax"), ("lark", "regex")) == "regex":
        return re.sub(r"\A\^|(?<!\\)\$\Z", "", definition)
    try:
        return lark_pattern(definition)
    except InputError as error:
        raise InputError(f"the grammar of {where} cannot be used: {error}", "tools") from None
