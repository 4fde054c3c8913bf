"""The grammar that forces a tool call."""

import json
from collections import defaultdict
from typing import Any

from ferrule.api.structured_outputs import StructuredOutputsParams
from ferrule.frontend.grammars import json_schema
from ferrule.text.markers import in_lark, quote, special_id
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tool_formats import NAME_END, ToolFormat

Schemas = dict[str, dict[str, Any]]
"""Of each function's arguments, by its name."""


def call_rules(
    schemas: Schemas, format: ToolFormat, tokenizer: Tokenizer, *, is_parallel: bool
) -> str:
    """Lark whose rule `calls` is the model's own way to write them."""
    opening = in_lark(tokenizer, format.opening) if format.opening else ""
    separator = json.dumps(format.separator)
    before = after = ""
    if format.may_lead_with_name and special_id(tokenizer, NAME_END) is not None:
        name_end, separator = in_lark(tokenizer, NAME_END), ""
        each = (f"{quote(name)} {name_end} {_json(x)}" for name, x in schemas.items())
        call = f"{opening} ({' | '.join(each)})"
    else:
        call = f"({' | '.join(map(_json, _call_schemas(schemas, format)))})"
        if format.closing:
            call = rf'{opening} "\n" {call} "\n" {in_lark(tokenizer, format.closing)}'
        elif format.is_list:
            before, after = f'{opening} " "? "["', '"]"'
        elif opening:
            before = f"{opening}?"
    others = f"({separator} call)*" if is_parallel else ""
    return f"calls: {before} call {others} {after}\ncall: {call}"


def _call_schemas(schemas: Schemas, format: ToolFormat) -> list[dict[str, Any]]:
    """One for all the tools that share llguidance's options, which count only at the top."""
    groups = defaultdict(list)
    for index, (name, arguments) in enumerate(schemas.items()):
        options = json.dumps(arguments.get("x-guidance", {}))
        groups[options].append(_call_schema(index, name, arguments, format))
    return [{"anyOf": calls, "x-guidance": json.loads(key)} for key, calls in groups.items()]


def _call_schema(
    index: int, name: str, arguments: dict[str, Any], format: ToolFormat
) -> dict[str, Any]:
    """With an `$id` (once `id`), the arguments' references still start from their own root."""
    own_root = dict.fromkeys(("$id", "id"), f"https://ferrule.invalid/{index}") | arguments
    properties = {"name": {"const": name}, format.arguments_key: own_root}
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(json_schema(StructuredOutputsParams(json=schema)))}"
