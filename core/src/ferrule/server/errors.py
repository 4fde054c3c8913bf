"""Errors, in the form that vLLM's clients expect."""

import logging
from http import HTTPStatus
from typing import Any, Self

from ferrule.frontend.output_stream import EngineDeadError

logger = logging.getLogger(__name__)

_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, parameter: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter
        self.kind = kind or _TYPES.get(status) or HTTPStatus(status).phrase

    @classmethod
    def malformed(cls, message: str, parameter: str | None = None) -> Self:
        """The body does not have a request's form, as opposed to having a bad value."""
        return cls(400, message, parameter, "Bad Request")

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValueError):
            return cls(400, str(error), getattr(error, "parameter", None))
        if isinstance(error, EngineDeadError):
            return cls(503, str(error))
        logger.error("A request failed", exc_info=error)
        return cls(500, f"a bug in Ferrule ({type(error).__name__}); see the server's log")

    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="backslashreplace").decode()
        error = {"message": message, "type": self.kind, "param": self.parameter}
        return {"error": error | {"code": self.status}}


def client_left() -> ApiError:
    """Nobody will read this, but middleware expects every request to get a response."""
    return ApiError(499, "the client closed the connection", kind="Client Closed Request")
