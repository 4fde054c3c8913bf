"""Each error that a client gets: its response, its line in the log, and its count in `/metrics`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from prometheus_client import Counter
from starlette.responses import Response
from starlette.types import Scope

from ..errors import ApiError
from ..routes import HANDLERS, error_body

logger = logging.getLogger(__name__)

ERRORS = Counter(
    "ferrule:request_errors", "requests that ended in an error", ("route", "status"), registry=None
)
PROBES = ("/health", "/ping", "/metrics")
"""What orchestrators, routers and Prometheus ask for, again and again and with no key."""

_MAX_LOGGED_CHARS = 600
_RESPONSE_ID = re.compile(r"resp_[0-9a-f.]{8,}")  # a message may have shortened it with dots


def json_response(
    data: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def refuse(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    report(scope, error)
    return error_response(scope, error, headers)


def error_response(
    scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None
) -> Response:
    """Write the error in the form of the route's protocol."""
    retry = {"retry-after": "1"} if error.status == 429 else {}
    body = error_body(route_path(scope), error)
    return json_response(body, error.status, {**(headers or {}), **retry})


def report(scope: Scope, error: ApiError) -> None:
    path = route_path(scope)
    ERRORS.labels(path if path in HANDLERS else "other", error.status).inc()
    request = f"{scope.get('method', 'GET')} {path[:100]}" if path else "A request"
    line = f"{request} got {error.status}: {error.message}"
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line[:_MAX_LOGGED_CHARS])
    logger.log(logging.INFO if error.status == 499 else logging.WARNING, "%s", _redacted(line))


def route_path(scope: Scope) -> str:
    path, root = scope.get("path", ""), scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class AccessLogFilter(logging.Filter):
    """Leaves the probes that succeed out of uvicorn's access log."""

    def __init__(self, root_path: str) -> None:
        super().__init__()
        self._probes = {prefix + path for path in PROBES for prefix in ("", root_path)}

    def filter(self, record: logging.LogRecord) -> bool:
        match record.args:
            case (client, method, str(target), version, status):
                record.args = client, method, _redacted(target), version, status
                return status != 200 or target.partition("?")[0] not in self._probes
        return True


def _redacted(text: str) -> str:
    """A stored response's id is the right to read it, and logs travel."""
    return _RESPONSE_ID.sub("resp_...", text)
