"""A schema as llguidance takes it: without what it would refuse, so that it allows more."""

from typing import NamedTuple

from .patterns import without_assertions
from .structure import Schema, map_subschemas

# With no bound, a model that the grammar has cornered writes spaces until `max_tokens`.
WHITESPACE = r" |\n[ \t]{0,32}"

# llguidance enforces these in part or not at all. Its "lenient" mode passes over them.
_UNENFORCED = frozenset(
    (
        *("not", "oneOf", "if", "uniqueItems", "contains", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedItems", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    )
)
ENFORCED_FORMATS = ("date-time", "date", "time", "email", "ipv4", "ipv6", "uuid", "uri")
CHECKED_FORMATS = ("uri-reference", "idn-email", "regex")
"""Any other format that llguidance does not know is only a note, as the standard has it."""


class MaskSchema(NamedTuple):
    schema: Schema
    needs_check: bool
    """Whether a text that fits it may still fail the original."""


def for_mask(original: Schema, *, keeps_patterns: bool = True) -> MaskSchema:
    """Loosen a schema. One that llguidance still refuses may compile without its patterns."""
    needs_check = False

    def loosen(schema: Schema) -> Schema:
        nonlocal needs_check
        loose = dict(schema)
        if isinstance(pattern := schema.get("pattern"), str):
            loose["pattern"] = without_assertions(pattern) if keeps_patterns else ""
        if not keeps_patterns and loose.pop("patternProperties", None):
            loose.pop("additionalProperties", None)
        needs_check |= (
            loose != schema
            or schema.get("format") in CHECKED_FORMATS
            or not _UNENFORCED.isdisjoint(schema)
        )
        return loose

    schema, options = map_subschemas(original, loosen), original.get("x-guidance", {})
    if not isinstance(options, dict):
        return MaskSchema(schema, False)
    layout = {} if "whitespace_flexible" in options else {"whitespace_pattern": WHITESPACE}
    schema["x-guidance"] = layout | {"lenient": True} | options
    return MaskSchema(schema, needs_check and not is_lenient(original))


def is_lenient(schema: Schema) -> bool:
    """Say whether its author has asked that what a mask cannot enforce be ignored."""
    options = schema.get("x-guidance")
    return isinstance(options, dict) and bool(options.get("lenient"))
