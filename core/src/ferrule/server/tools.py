"""`tools` and `tool_choice`: which calls to look for, and whether to force one."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from ferrule.api.structured_outputs import StructuredOutputsParams
from ferrule.frontend.grammars import json_schema
from ferrule.text import checks
from ferrule.text.checks import InputError
from ferrule.text.reply_parser import IN_NAME, Calling
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tool_formats import ToolFormat

from .args import ServerArgs
from .constraints import Constraint
from .protocol import ChatBody
from .tool_grammar import Schemas, call_rules


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    calling: Calling
    constraint: Constraint | None
    is_parallel: bool
    finish_reason: str
    """Of a reply that has a call and ends by itself."""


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


def read_tools(
    body: ChatBody, args: ServerArgs, tokenizer: Tokenizer, answer: Constraint | None
) -> ToolUse | None:
    """None if no call is looked for. `answer` is what constrains a reply that has no call."""
    choice = "auto" if body.tool_choice is None else body.tool_choice
    if isinstance(choice, str):
        checks.choice("tool_choice", choice, ("none", "auto", "required"))
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    if not body.tools:
        raise InputError("tool_choice asks for a call, so it needs tools", "tool_choice")
    if choice == "auto" and not args.enable_auto_tool_choice:
        raise InputError(
            'tool_choice="auto", the default with tools, needs a server that was started with '
            '--enable-auto-tool-choice and --tool-call-parser; or send "required", "none" or a '
            "function's name",
            "tool_choice",
        )
    format, schemas = args.tool_format, _read_schemas(body.tools, args.tool_format)
    is_named = isinstance(choice, dict)
    if isinstance(choice, dict):
        name = _function("tool_choice", choice)["name"]
        schemas = {name: schemas[checks.choice("tool_choice['function']['name']", name, schemas)]}
    is_parallel = body.parallel_tool_calls is not False and not is_named

    constraint = None
    if choice != "auto" or answer:
        start = "calls | " + _other_answer(answer) if choice == "auto" and answer else "calls"
        rules = call_rules(schemas, format, tokenizer, is_parallel=is_parallel)
        params = StructuredOutputsParams(grammar=f"start: {start}\n{rules}")
        constraint = Constraint(answer.field if choice == "auto" and answer else "tools", params)
    return ToolUse(
        calling=Calling(format=format, names=set(schemas), only_at_start=constraint is not None),
        constraint=constraint,
        is_parallel=is_parallel,
        finish_reason="stop" if is_named else "tool_calls",
    )


def shows_tools(tokenizer: Tokenizer, template: str | None) -> bool:
    """Whether the chat template so much as names them."""
    return "tools" in str(template or tokenizer.wrapped.chat_template)


def _function(name: str, given: dict[str, Any]) -> dict[str, Any]:
    checks.choice(f"{name}['type']", given.get("type", "function"), ["function"])
    function = checks.mapping(f"{name}['function']", given.get("function"))
    checks.text(f"{name}['function']['name']", function.get("name"))
    return function


def _read_schemas(tools: list[dict[str, Any]], format: ToolFormat) -> Schemas:
    schemas: Schemas = {}
    for index, tool in enumerate(tools):
        function, where = _function(f"tools[{index}]", tool), f"tools[{index}]['function']"
        if (name := function["name"]) in schemas:
            raise checks.invalid(f"{where}['name']", name, "unique")
        if format.may_lead_with_name and not IN_NAME.fullmatch(name):
            raise checks.invalid(f"{where}['name']", name, "letters, digits, '_', '.' and '-'")
        given = function.get("parameters") or {"additionalProperties": False}
        schemas[name] = checks.mapping(f"{where}['parameters']", given) | {"type": "object"}
    return schemas


def _other_answer(answer: Constraint) -> str:
    if (schema := json_schema(answer.params)) is None:
        raise InputError(
            f'{answer.field} can go with tool_choice="auto" only if it asks for JSON; send '
            'tool_choice="none"',
            answer.field,
        )
    return f"%json {json.dumps(schema)}"
