"""The page at `/` and the reference at `/docs`. They load nothing from elsewhere.

A browser sends no key when it opens a page, so these files are open to all. They are the same on
every server, and the chat asks for the key.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.resources import files

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from .reference import describe, openapi, render

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
_ASSETS = {
    "/assets/chat.js": "text/javascript",
    "/assets/gauges.js": "text/javascript",
    "/assets/style.css": "text/css",
    "/assets/icon.svg": "image/svg+xml",
}
PAGE_PATHS = ("/", "/docs", "/openapi.json", *_ASSETS)


def page_routes(api: Sequence[BaseRoute]) -> list[Route]:
    operations = describe(api)
    return [
        _route("/", "text/html", partial(_read, "index.html")),
        _route("/docs", "text/html", lambda: render(_read("docs.html"), operations)),
        _route(
            "/openapi.json", "application/json", lambda: msgspec.json.encode(openapi(operations))
        ),
        *(_route(path, kind, partial(_read, path[1:])) for path, kind in _ASSETS.items()),
    ]


def _route(path: str, media_type: str, make: Callable[[], str | bytes]) -> Route:
    content = cache(make)

    async def respond(_: Request) -> Response:
        return Response(content(), 200, _HEADERS, media_type)

    return Route(path, respond)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")
