"""Keeping web pages away from a server that was not meant for them.

A browser lets any page send a request to any address, and names the page in `Origin`. A page can
also point its own domain at this machine (DNS rebinding), and then only `Host` gives it away.
"""

from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from ferrule.text import checks

from ..args import ServerArgs
from ..errors import ApiError
from .refusals import refuse

# How containers on a desktop reach its loopback. Nobody can register these.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


class OriginGuard:
    def __init__(self, app: ASGIApp, args: ServerArgs, *, is_loopback: bool) -> None:
        self._app = app
        self._origins = args.allowed_origins
        self._has_key = bool(args.api_key)
        listed = [*(args.allowed_hosts or ()), args.host, *_CONTAINER_HOSTS]
        self._hosts = {_hostname(host) for host in listed} - {""}
        self._is_own = lru_cache(16)(self._is_own_host)
        self._checks_host = args.allowed_hosts is not None or (is_loopback and not self._has_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and (reason := self._refusal(Headers(scope=scope))):
            refusal = refuse(scope, ApiError(403, reason))
            app = refusal if scope["type"] == "http" else WebSocketClose(1008)
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and self._checks_host and not self._is_own(host):
            return (
                f"the request is for the host {checks.show(host)}, which is not this server's; "
                "ask for localhost, or list that name in --allowed-hosts"
            )
        if origin is not None and not self._allows(origin, host):
            return (
                f"the request comes from a web page at {checks.show(origin)}; to let that page "
                "use this server, list it in --allowed-origins"
            )
        return None

    def _is_own_host(self, host: str) -> bool:
        """An address needs no DNS, so it cannot be rebound."""
        name = _hostname(host)
        is_listed = name in self._hosts or "*" in self._hosts
        return is_listed or _is_loopback(name) or _address(name) is not None

    def _allows(self, origin: str, host: str) -> bool:
        site = origin.partition("://")[2]
        if site and site == host and (self._has_key or self._is_own(host)):
            return True  # a proxy serves the page and the API under one name
        if self._origins is None:
            return _is_loopback(_hostname(site))
        return origin in self._origins or "*" in self._origins


def _hostname(host: str) -> str:
    """Without its port, brackets or last dot. Empty if it is malformed."""
    with suppress(ValueError):
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    return ""


def _address(name: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(name)
    return None


def _is_loopback(name: str) -> bool:
    if name.rpartition(".")[2] == "localhost":
        return True
    return (address := _address(name)) is not None and address.is_loopback
