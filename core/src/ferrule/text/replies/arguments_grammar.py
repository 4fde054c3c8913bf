"""The grammar of arguments that are written one by one, in the order of their schema.

A string is plain text, so only its listed values, length and pattern are enforced. Any other value
is JSON. The finished call is checked against the whole schema.
"""

import json
from typing import Any

from ..markers import quote
from ..schemas.patterns import as_whole_match
from ..schemas.structure import Schema, branches, detached, listed_values, types
from .formats import Literals, Tagged
from .lark import ANYTHING, LarkWriter, Part, Rule, regex, without
from .matching import can_fill

_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_JSON_WORDS = {"boolean": ("true", "false"), "null": ("null",)}


class ArgumentsGrammar:
    def __init__(self, lark: LarkWriter) -> None:
        self._lark = lark

    def rule(self, format: Tagged | Literals, root: Schema, *, is_spaced: bool) -> Rule:
        """With `is_spaced`, whitespace may come before the first argument."""
        lark, schema = self._lark, _only_branch(root)
        listed, required = schema.get("properties"), schema.get("required")
        required = (
            [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        )
        others = schema.get("additionalProperties", True)
        properties = dict(listed) if isinstance(listed, dict) else {}
        properties |= {key: others for key in required if key not in properties}

        def argument(lead: str, key: str | None) -> Rule:
            value = others if key is None else properties[key]
            return self._argument(format, lead, key, value, root)

        first_lead = " " * is_spaced
        if not properties:
            if others is False or (isinstance(format, Tagged) and format.is_nested):
                return Rule("")
            return lark.choice(
                [f"({argument(first_lead, None)} {argument(format.separator, None)}*)?"]
            )
        # What may still come if nothing has yet, and if something has:
        as_first = as_later = ""
        for key in reversed(properties):
            if properties[key] is False or not can_fill(format.before, "{key}", key):
                continue
            first, later = argument(first_lead, key), argument(format.separator, key)
            if key in required:
                as_first, as_later = f"{first} {as_later}", f"{later} {as_later}"
            else:
                skipped = f"| {as_first}" if as_first else ""
                as_first = f"({first} {as_later} {skipped}){'' if as_first else '?'}"
                as_later = f"{later}? {as_later}"
            as_first, as_later = lark.choice([as_first]), lark.choice([as_later])
        return Rule(as_first)

    def _argument(
        self, format: Tagged | Literals, lead: str, key: str | None, schema: Any, root: Schema
    ) -> Rule:
        lark = self._lark
        before = lark.pattern(lead + format.before.rstrip(), key=key or "")
        allowed = types(schema, root)
        if isinstance(format, Tagged):
            before += lark.exact(format.before[len(format.before.rstrip()) :])
            after = format.after.replace("{key}", key or "")
            if not allowed or "string" in allowed:
                text = self._text(schema, root, after.lstrip())
                return lark.rule([lark.rule(before), text, *lark.exact(after)])
            return lark.rule([*before, self._json(schema, root), *lark.exact(after)])
        if format.quote and "string" in allowed:
            mark = lark.exact(format.quote)
            strings = {"anyOf": [x for x in branches(schema, root) if "string" in types(x, root)]}
            choices = [lark.rule([*mark, self._text(strings, root, format.quote), *mark])]
            if rest := allowed - {"string"}:
                choices.append(self._json({"allOf": [schema, {"type": sorted(rest)}]}, root))
            return lark.rule([*before, lark.choice(choices)])
        return lark.rule([*before, self._json(schema, root)])

    def _json(self, schema: Any, root: Schema) -> Rule:
        """Write a value as JSON, or as one of Python's words for the same."""
        value = self._lark.json(detached(schema, root) | {"x-guidance": root["x-guidance"]})
        plain = [each for each in branches(schema, root) if listed_values(each) is None]
        kinds = {kind for each in plain for kind in types(each, root)}
        words = [quote(word) for kind in sorted(kinds) for word in _PYTHON_WORDS.get(kind, ())]
        return self._lark.choice([value, *words])

    def _text(self, schema: Any, root: Schema, ending: str) -> Part:
        choices = [each for branch in branches(schema, root) for each in _spellings(branch, root)]
        listed = " | ".join(dict.fromkeys(choices)) or ANYTHING
        return self._lark.terminal(f"({listed}) & {without([ending])}")


def _only_branch(root: Schema) -> Schema:
    """Look through a reference at the top. The arguments of a union are left to the check."""
    found = branches(root, root)
    return found[0] if len(found) == 1 else {}


def _spellings(branch: Schema, root: Schema) -> list[str]:
    if (values := listed_values(branch)) is not None:
        return [quote(each if isinstance(each, str) else json.dumps(each)) for each in values]
    spellings = []
    for kind in sorted(types(branch, root)) or ["any"]:
        if kind == "string":
            spellings.append(_string(branch))
        elif kind in _JSON_WORDS:
            spellings += map(quote, _JSON_WORDS[kind] + _PYTHON_WORDS[kind])
        else:
            spellings.append(ANYTHING)
    return spellings


def _string(branch: Schema) -> str:
    low, high = branch.get("minLength", 0), branch.get("maxLength", "")
    is_counted = isinstance(low, int) and (high == "" or isinstance(high, int))
    limits = [f"/(?s:.{{{low},{high}}})/" if is_counted else ANYTHING]
    if isinstance(pattern := branch.get("pattern"), str) and (whole := as_whole_match(pattern)):
        limits.append(regex(whole))
    return f"({' & '.join(limits)})"
