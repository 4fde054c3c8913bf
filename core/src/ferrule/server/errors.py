"""Why a request has no answer. Each protocol writes that in a form of its own."""

import logging
from http import HTTPStatus
from typing import Any, Self

from ferrule.frontend.output_stream import EngineDeadError
from ferrule.scheduling.control import EngineNotReadyError
from ferrule.text.checks import ContextLengthError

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
        self.overflow: tuple[int, int] | None = None
        """For a prompt that outgrows the context: its tokens, and the limit."""
        self.frames: bytes | None = None
        """The stream to answer with, where a protocol's clients look for this error in one."""

    @property
    def message(self) -> str:
        return str(self).encode(errors="backslashreplace").decode()

    @classmethod
    def malformed(cls, message: str, parameter: str | None = None) -> Self:
        """The body does not have a request's form, as opposed to having a bad value."""
        return cls(400, message, parameter, "Bad Request")

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValueError):
            refusal = cls(400, str(error), getattr(error, "parameter", None))
            if isinstance(error, ContextLengthError):
                refusal.overflow = error.num_tokens, error.max_len
            return refusal
        if isinstance(error, EngineDeadError | EngineNotReadyError):
            return cls(503, str(error))
        logger.error("A request failed", exc_info=error)
        return cls(500, f"a bug in Ferrule ({type(error).__name__}); see the server's log")

    def body(self) -> dict[str, Any]:
        """The form of Completions. Clients know an overflow by OpenAI's code for it."""
        if self.status == 401:
            return {"error": "Unauthorized"}
        message = self.message + " (context_length_exceeded)" * bool(self.overflow)
        error = {"message": message, "type": self.kind, "param": self.parameter}
        return {"error": error | {"code": self.status}}


def client_left() -> ApiError:
    """Nobody will read this, but middleware expects every request to get a response."""
    return ApiError(499, "the client closed the connection", kind="Client Closed Request")
