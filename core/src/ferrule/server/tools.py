"""`tools` and `tool_choice`: which calls to look for, and whether to force one."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.replies.matching import can_fill
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.schemas.lark_pattern import lark_pattern
from ferrule.text.schemas.structure import Schema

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
    """Those that may be called."""
    is_forced: bool
    is_named: bool
    is_narrowed: bool
    """The prompt, which must not change with `tool_choice`, shows more tools than these."""
    is_parallel: bool


def check_tools(body: ChatBody) -> None:
    """Name a tool that has the wrong shape, before a template fails on it."""
    for index, tool in enumerate(body.tools or () if body.tool_choice != "none" else ()):
        _function(f"tools[{index}]", tool)


def read_tools(body: ChatBody, model_format: ModelFormat) -> ToolUse | None:
    """None if no call is looked for."""
    choice = "auto" if body.tool_choice is None else body.tool_choice
    if isinstance(choice, str):
        checks.choice("tool_choice", choice, ("none", "auto", "required"))
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    if not body.tools:
        raise InputError("tool_choice asks for a call, so it needs tools", "tool_choice")
    tools: dict[str, Tool] = {}
    for index, given in enumerate(body.tools):
        where = f"tools[{index}]['function']"
        tool = _read_tool(where, _function(f"tools[{index}]", given), model_format)
        if tools.setdefault(tool.name, tool) is not tool:
            raise checks.invalid(f"{where}['name']", tool.name, "unique")
    mode, allowed = _read_choice(choice, tools)
    if not allowed and mode != "auto":
        raise InputError("tool_choice asks for a call, so it needs tools to allow", "tool_choice")
    if not allowed:
        return None
    return ToolUse(
        tools=[tool for name, tool in tools.items() if name in allowed],
        is_forced=mode != "auto",
        is_named=mode == "named",
        is_narrowed=len(allowed) < len(tools),
        is_parallel=body.parallel_tool_calls is not False and mode != "named",
    )


def _read_choice(choice: str | dict[str, Any], names: Collection[str]) -> tuple[str, set[str]]:
    """Give the mode, and the names of the tools that may be called."""

    def name_in(where: str, given: object) -> str:
        name = _function(where, checks.mapping(where, given))["name"]
        return checks.choice(f"{where}['function']['name']", name, names)

    if isinstance(choice, str):
        return choice, set(names)
    if choice.get("type") != "allowed_tools":
        return "named", {name_in("tool_choice", choice)}
    where = "tool_choice['allowed_tools']"
    given = checks.mapping(where, choice.get("allowed_tools"))
    mode = checks.choice(f"{where}['mode']", given.get("mode"), ("auto", "required"))
    listed = enumerate(checks.items(f"{where}['tools']", given.get("tools")))
    return mode, {name_in(f"{where}['tools'][{index}]", tool) for index, tool in listed}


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
