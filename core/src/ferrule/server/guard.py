"""API keys. The guard stands before the router, so a new route needs a key without asking."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from .endpoint import json_response

PROBES = ("/health", "/ping", "/metrics")
"""Open to all: orchestrators, routers and Prometheus send no key."""


class KeyGuard:
    def __init__(self, app: ASGIApp, keys: Sequence[str], root_path: str) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self._open_paths = {prefix + path for path in PROBES for prefix in ("", root_path)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not self._admits(scope):
            refusal = json_response({"error": "Unauthorized"}, 401, {"www-authenticate": "Bearer"})
            app = refusal if scope["type"] == "http" else WebSocketClose(1008)
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        """The time that this takes tells nothing about any key, not even its length."""
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        given = _digest(key.strip())
        num_matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return (num_matches > 0 and scheme.lower() == b"bearer") or (
            scope["path"] in self._open_paths
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
