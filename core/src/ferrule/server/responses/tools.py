"""The kinds of tool in Responses. To the model, each is a function."""

from typing import Any, NamedTuple

from ferrule.text import checks

from ..replies import Json
from ..translation import drop_web_search, field, function_tool, objects

SEARCH = "tool_search"
INPUT = "input"
"""The one argument of a custom tool's function."""

_CALL_ITEMS = {
    "function": "function_call",
    "custom": "custom_tool_call",
    SEARCH: "tool_search_call",
}
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {INPUT: {"type": "string", "description": "The whole input, as plain text."}},
    "required": [INPUT],
    "additionalProperties": False,
}
_MAX_NAMESPACE_CHARS = 128


class Target(NamedTuple):
    """What a call of a function stands for."""

    kind: str
    """The type of the item that reports the call."""
    name: str
    namespace: str | None = None


def function_name(where: str, name: str, namespace: object) -> str:
    if namespace is None:
        return name
    if len(prefix := checks.text(f"{where}'s namespace", namespace)) > _MAX_NAMESPACE_CHARS:
        raise checks.invalid(
            where, prefix, f"a namespace of up to {_MAX_NAMESPACE_CHARS} characters"
        )
    return f"{prefix.removesuffix('__')}__{name}"


class Toolbox:
    """A request's tools, by the names of their functions."""

    def __init__(self, given: list[Any]) -> None:
        self.functions: dict[str, Json] = {}
        self.targets: dict[str, Target] = {}
        listed = [tool for _, tool in objects("tools", given)]
        # Only a client's search can load a deferred tool. Without one, all are shown at once.
        self._may_defer = any(_is_clients_search(tool) for tool in listed)
        self._has_own = any(not str(tool.get("type")).startswith("web_search") for tool in listed)
        self.add("tools", listed, is_late=False)

    def add(self, name: str, given: object, *, is_late: bool) -> list[Json]:
        """Give their functions. Late ones can be called, and stay out of the prompt's list."""
        added = []
        for where, tool in objects(name, given):
            kind = field(where, tool, "type")
            if kind == "namespace":
                namespace, about = field(where, tool, "name"), tool.get("description")
                for place, inner in objects(f"{where}['tools']", tool.get("tools")):
                    if about:  # it has no other place, so the first tool says it for all
                        own = inner.get("description") or ""
                        inner, about = inner | {"description": f"{about}\n\n{own}"}, None
                    added.append(self._add(place, inner, namespace, is_late))
            elif kind.startswith("web_search"):
                drop_web_search(where, kind, has_other_tools=self._has_own or name != "tools")
            elif kind != SEARCH or _is_clients_search(tool):
                added.append(self._add(where, tool, None, is_late))
        return added

    def choice(self, given: str | Json | None) -> str | Json | None:
        """Write `tool_choice` as Chat Completions has it."""
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            return self._named("tool_choice", given)
        tools = [self._named(*each) for each in objects("tool_choice['tools']", given.get("tools"))]
        return {
            "type": "allowed_tools",
            "allowed_tools": {"mode": given.get("mode"), "tools": tools},
        }

    def _named(self, where: str, given: Json) -> Json:
        kind = checks.choice(f"{where}['type']", given.get("type"), _CALL_ITEMS)
        name = SEARCH if kind == SEARCH else field(where, given, "name")
        name = function_name(where, name, given.get("namespace"))
        return {"type": "function", "function": {"name": name}}

    def _add(self, where: str, tool: Json, namespace: str | None, is_late: bool) -> Json:
        if (kind := field(where, tool, "type")) not in _CALL_ITEMS:
            raise checks.unsupported(f"{where}['type']", kind, "a tool built into the API")
        own_name = SEARCH if kind == SEARCH else field(where, tool, "name")
        name = function_name(where, own_name, namespace)
        if name in self.functions and not is_late:
            raise checks.invalid(f"{where}['name']", own_name, "unique")
        is_deferred = is_late or (self._may_defer and bool(tool.get("defer_loading")))
        schema = _CUSTOM_SCHEMA if kind == "custom" else tool.get("parameters")
        function = function_tool(where, name, tool, schema, is_deferred=is_deferred)
        if kind == "custom" and (grammar := _read_grammar(where, tool)):
            function["function"]["format"] = grammar
        self.functions.setdefault(name, function)  # a search may find a tool again
        self.targets.setdefault(name, Target(_CALL_ITEMS[kind], own_name, namespace))
        return function


def _is_clients_search(tool: Json) -> bool:
    return tool.get("type") == SEARCH and tool.get("execution") == "client"


def _read_grammar(where: str, tool: Json) -> Json | None:
    where = f"{where}['format']"
    given = checks.mapping(where, tool.get("format") or {"type": "text"})
    if checks.choice(f"{where}['type']", given.get("type"), ("text", "grammar")) == "text":
        return None
    syntax = checks.choice(f"{where}['syntax']", given.get("syntax"), ("lark", "regex"))
    return {"type": "grammar", "syntax": syntax, "definition": field(where, given, "definition")}
