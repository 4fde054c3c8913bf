"""The requests in a batch's input, and what is wrong with those that cannot run."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ferrule.server.args import ServerArgs
from ferrule.server.bodies import parse_json
from ferrule.server.errors import ApiError
from ferrule.text import checks
from ferrule.text.checks import InputError

from .input_file import Piece, Place

_UNDECODABLE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Request:
    place: Place
    custom_id: str
    url: str
    body: Any

    @property
    def key(self) -> str:
        """The same wherever the line stands, and however it is spaced, ordered or encoded."""
        return digest([self.custom_id, self.url, self.body], num_bytes=12)


@dataclass(frozen=True, slots=True)
class BadLine:
    place: Place
    custom_id: str | None
    code: str
    message: str
    parameter: str | None = None

    @property
    def key(self) -> str:
        return digest(self.place.number, num_bytes=12)


def digest(value: Any, *, num_bytes: int) -> str:
    """Output files hold these, and a later release must resume them: the rule cannot change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:num_bytes].hex()


def read_requests(pieces: Iterable[Piece], limits: ServerArgs) -> Iterator[Request | BadLine]:
    first_numbers: dict[str, int] = {}
    for place, text in pieces:
        entry = _parse(place, text, limits)
        name, (unit, number) = entry.custom_id, place
        if name is not None and (first := first_numbers.setdefault(name, number)) != number:
            message = f"custom_id {checks.show(name)} is that of {unit} {first}; make it unique"
            # The row goes without it, lest it replace the first one's in a reader's table.
            entry = BadLine(place, None, "duplicate_custom_id", message, "custom_id")
        yield entry


def _parse(place: Place, text: str | None, limits: ServerArgs) -> Request | BadLine:
    if text is None:
        message = f"it is over {limits.max_body_bytes} characters; raise --max-body-bytes"
        return BadLine(place, None, "line_too_long", message)
    if not text.isascii() and _UNDECODABLE.search(text):
        message = "it has bytes that are not text; save the file as UTF-8"
        return BadLine(place, None, "invalid_encoding", message)
    try:
        fields = parse_json(text, limits.max_json_depth + 1, limits.max_json_values)
    except ApiError as error:
        message = f"{error}; each {place.unit} must be one whole JSON object"
        return BadLine(place, None, "invalid_json_line", message)

    custom_id = None
    try:
        if not isinstance(fields, dict):
            raise InputError(f"it must be a JSON object, not {checks.show(fields)}")
        custom_id = checks.text("custom_id", fields.get("custom_id"))
        method = fields.get("method")
        if method is not None and str(method).strip().upper() != "POST":
            raise checks.invalid("method", method, "POST")
        url = checks.text("url", fields.get("url"))
        return Request(place, custom_id, url, checks.mapping("body", fields.get("body")))
    except InputError as error:
        return BadLine(place, custom_id, "invalid_request", str(error), error.parameter)
