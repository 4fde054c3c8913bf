"""The several fields by which a request can constrain its output."""

from typing import Any, NamedTuple

from ferrule.api.structured_outputs import StructuredOutputsParams, structured_outputs
from ferrule.text import checks
from ferrule.text.checks import InputError

from .protocol import ChatBody, Generation

_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_FIELDS = ("response_format", "structured_outputs", *_GUIDED)


class Constraint(NamedTuple):
    field: str
    """The one to blame if it does not compile."""
    params: StructuredOutputsParams


def given_constraints(body: Generation) -> dict[str, Any]:
    """By field, before they have been checked."""
    return {field: value for field in _FIELDS if (value := getattr(body, field))}


def may_be_constrained(body: object) -> bool:
    """Cheap, and it raises nothing."""
    if getattr(body, "thinking_token_budget", None) is not None:  # it needs the vocabulary too
        return True
    if isinstance(body, ChatBody) and body.tool_choice != "none":
        functions = (tool.get("function") for tool in body.tools or ())
        is_enforced = any(
            isinstance(x, dict) and (x.get("strict") or x.get("format")) for x in functions
        )
        if is_enforced or body.tool_choice not in (None, "auto"):
            return True
    values = (getattr(body, field, None) for field in _FIELDS)
    return any(value and value != {"type": "text"} for value in values)


def read_constraint(body: Generation) -> Constraint | None:
    found = []
    for field in _FIELDS:
        if (value := getattr(body, field)) in (None, "", [], {}):
            continue
        if field == "response_format":
            value = _read_response_format(value)
        elif field in _GUIDED:
            value = {field.removeprefix("guided_"): value}
        spacing = body.guided_whitespace_pattern
        if params := structured_outputs(field, {"whitespace_pattern": spacing or None} | value):
            found.append(Constraint(field, params))
    if len(found) > 1:
        names = " and ".join(each.field for each in found)
        raise InputError(f"{names} each constrain the output; send only one", found[-1].field)
    return found[0] if found else None


def _read_response_format(given: dict[str, Any]) -> dict[str, Any]:
    kinds = ("text", "json_object", "json_schema")
    kind = checks.choice("response_format['type']", given.get("type"), kinds)
    if kind != "json_schema":
        return {"json_object": kind == "json_object"}
    name = "response_format['json_schema']"
    schema = checks.mapping(name, given.get("json_schema")).get("schema")
    return {"json": checks.mapping(f"{name}['schema']", schema)}
