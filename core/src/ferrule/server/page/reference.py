"""The API's reference, made from the routes' docstrings and the types of their bodies."""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2
import msgspec
from starlette.routing import BaseRoute, Route

from ferrule import __version__
from ferrule.api.sampling_params import SamplingParams

from ..protocol import Body, Sampling
from ..replies import Json
from ..routes import HANDLERS


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    body: type[Body] | None
    path_parameters: list[str]


def describe(routes: Sequence[BaseRoute]) -> list[Operation]:
    operations = []
    for route in routes:
        assert isinstance(route, Route)
        handler = HANDLERS.get(route.path)
        summary = (inspect.getdoc(handler or route.endpoint) or "").replace("`", "")
        body, names = handler.BODY if handler else None, list(route.param_convertors)
        for method in sorted((route.methods or set()) - {"HEAD"}):
            operations.append(Operation(method, route.path_format, summary, body, names))
    return operations


def render(template: str, operations: Sequence[Operation]) -> str:
    page = jinja2.Template(template, autoescape=True)
    return page.render(routes=operations, fields=_fields, version=__version__)


def openapi(operations: Sequence[Operation]) -> Json:
    bodies = list(dict.fromkeys(each.body for each in operations if each.body))
    references, schemas = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, Json] = {}
    for method, path, summary, body, names in operations:
        in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation: Json = {
            "summary": summary,
            "parameters": [{"name": name} | in_path for name in names],
            "responses": {"200": {"description": "The answer"}},
        }
        if body:
            content = {"application/json": {"schema": references[bodies.index(body)]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Ferrule", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas},
    }


def _fields(body: type[Body]) -> Iterator[tuple[str, str, str]]:
    """Give each field's name, types and meaning. The route's own come first."""
    schema = msgspec.json.schema(body)["$defs"][body.__name__]
    meanings = {each.name: each.metadata["help"] for each in dataclasses.fields(SamplingParams)}
    depth = {name: i for i, x in enumerate(body.__mro__) for name in inspect.get_annotations(x)}
    for name in sorted(schema["properties"], key=lambda x: (x not in schema["required"], depth[x])):
        choices = schema["properties"][name].get("anyOf") or [schema["properties"][name]]
        kinds = (each.get("type", "object") for each in choices)
        meaning = meanings.get(name, "") if name in Sampling.__struct_fields__ else ""
        is_required = name in schema["required"]
        yield (
            name,
            " or ".join(x for x in kinds if x != "null"),
            "required" * is_required or meaning,
        )
