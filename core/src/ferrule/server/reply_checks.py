"""Checking a reply's calls and its answer against their schemas, before the client has them."""

from typing import TYPE_CHECKING

from ferrule.frontend.replies import ANSWER

from .errors import ApiError

if TYPE_CHECKING:
    from ferrule.text.schemas.check import SchemaChecks


class ReplyChecks:
    """Readers `add` texts on the event loop. A thread runs their checks, which may take seconds."""

    def __init__(self, checks: "SchemaChecks") -> None:
        self._checks = checks
        self.pending: list[tuple[str, str]] = []
        """A tool's name, and the text for its schema."""

    def add(self, name: str, text: str) -> None:
        if name in self._checks:
            self.pending.append((name, text))

    def run_next(self) -> None:
        name, text = self.pending.pop(0)
        if fault := self._checks.fault(name, text):
            what = "the answer" if name == ANSWER else f"the call of {name!r}"
            raise ApiError(500, f"{what} is not valid: {fault}")
