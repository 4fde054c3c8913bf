"""API keys. The guard stands before the router, so a new route needs a key without asking."""

import base64
import hashlib
import hmac
from collections.abc import Collection, Sequence
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from ..errors import ApiError
from .refusals import refuse


class KeyGuard:
    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not self._admits(scope):
            error = ApiError(401, "the API key is wrong or missing; send it as a bearer token")
            refusal = refuse(scope, error, {"www-authenticate": "Bearer"})
            app = refusal if scope["type"] == "http" else WebSocketClose(1008)
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        """The time that this takes tells nothing about any key, not even its length."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = (_key_in(scheme.lower(), token), headers.get(b"x-api-key", b""))
        given = [_digest(key.strip()) for key in keys]
        num_matches = sum(hmac.compare_digest(a, b) for a in given for b in self._digests)
        return num_matches > 0 or scope["path"] in self._open_paths


def _key_in(scheme: bytes, token: bytes) -> bytes:
    """A client with no setting for a key, such as TRL's, can have it in its URL, as a password."""
    if scheme == b"basic":
        with suppress(ValueError):
            return base64.b64decode(token.strip(), validate=True).partition(b":")[2]
    return token if scheme == b"bearer" else b""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
