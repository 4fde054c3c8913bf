"""Finding one's way through a schema, which may be malformed or refer to itself."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ..work import SCHEMAS, count_steps

Schema = dict[str, Any]

_DATA = frozenset(("const", "enum", "default", "examples", "required", "x-guidance"))
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = frozenset(
    (
        *("properties", "patternProperties", *_DEFINITIONS),
        *("dependencies", "dependentSchemas", "dependentRequired"),
    )
)
_INDEX = re.compile("0|[1-9][0-9]{0,8}")
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def map_subschemas(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Copy a schema, with `change` applied to it and to each schema inside."""
    if isinstance(schema, list):
        return [map_subschemas(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for key, value in change(schema).items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: map_subschemas(each, change) for name, each in value.items()}
        else:
            copy[key] = value if key in _DATA else map_subschemas(value, change)
    return copy


def detached(part: Any, root: Schema) -> Schema:
    """Make a schema of its own from a part of `root`, whose references may point anywhere."""
    targets: set[str] = set()

    def moved(schema: Schema) -> Schema:
        if not isinstance(reference := schema.get("$ref"), str) or reference[:2] not in ("#", "#/"):
            return {key: value for key, value in schema.items() if key not in ("$id", "id")}
        targets.add(reference[2:].partition("/")[0])
        return schema | {"$ref": f"#/$defs/root{reference[1:]}"}

    own = map_subschemas(part, moved) if isinstance(part, dict) else {}
    if not targets:
        return own
    kept = map_subschemas({key: root[key] for key in _DEFINITIONS if key in root}, moved)
    if not targets <= kept.keys():
        kept = map_subschemas(root, moved)
    return {"allOf": [own], "$defs": {"root": kept}}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """List the alternatives of a schema, through its references and unions."""
    found, seen, unvisited = list[Schema](), set(), [schema]
    while unvisited:
        if not isinstance(schema := unvisited.pop(), dict):
            found += [{}] * bool(schema)
        elif id(schema) not in seen:
            seen.add(id(schema))
            if inner := _alternatives(schema, root):
                count_steps(SCHEMAS, 2 * len(inner))
                unvisited += reversed(inner)
            else:
                found.append(schema)
    return found


def child(schema: Any, key: str | None, root: Schema) -> Schema:
    """Return the schema of an object's property, or with no key of an array's items."""
    found = []
    for branch in branches(schema, root):
        if key is None:
            found.append(branch.get("items"))
        elif isinstance(listed := branch.get("properties"), dict) and key in listed:
            found.append(listed[key])
        else:
            found.append(branch.get("additionalProperties"))
    return {"anyOf": [each for each in found if isinstance(each, dict)]}


def types(schema: Any, root: Schema) -> set[str]:
    """Name the types that a value may have. None are named if the schema leaves that open."""
    found: set[str] = set()
    for branch in branches(schema, root):
        if not (named := _own_types(branch)):
            return set()
        found |= named
    return found


def listed_values(branch: Schema) -> list[Any] | None:
    """Return the values of a `const` or an `enum`."""
    if "const" in branch:
        return [branch["const"]]
    if not isinstance(values := branch.get("enum"), list):
        return None
    count_steps(SCHEMAS, len(values) // 2)
    return values


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def _own_types(branch: Schema) -> set[str]:
    if (values := listed_values(branch)) is not None:
        return set(map(type_of, values))
    named = branch.get("type")
    return {str(x) for x in (named if isinstance(named, list) else [named]) if x in _TYPES.values()}


def _alternatives(schema: Schema, root: Schema) -> list[Any]:
    if isinstance(reference := schema.get("$ref"), str):
        return [_pointed_at(reference, root)]
    if _own_types(schema):
        return []
    unions = (schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
    return next((union for union in unions if isinstance(union, list)), [])


def _pointed_at(reference: str, root: Schema) -> Any:
    """A reference that is no pointer into the root allows anything here."""
    start, *steps = unquote(reference).split("/")
    target: Any = root if start == "#" else {}
    for step in steps:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"), {})
        elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return {}
    return target
