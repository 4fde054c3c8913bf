"""A batch's input: one request a line, read a line at a time."""

import codecs
import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ferrule.server.args import ServerArgs
from ferrule.server.bodies import parse_json
from ferrule.server.errors import ApiError
from ferrule.text import checks
from ferrule.text.checks import InputError

# No encoding yields a lone surrogate, so one can mark the lines that have undecodable bytes.
_UNDECODABLE = "\udcff"
codecs.register_error("ferrule.mark", lambda error: (_UNDECODABLE, error.end))


@dataclass(frozen=True, slots=True)
class Request:
    line: int
    custom_id: str
    url: str
    body: Any

    @property
    def key(self) -> str:
        """The same wherever the line stands, and however it is spaced, ordered or encoded."""
        return digest([self.custom_id, self.url, self.body], num_bytes=12)


@dataclass(frozen=True, slots=True)
class BadLine:
    line: int
    custom_id: str | None
    code: str
    message: str
    parameter: str | None = None

    @property
    def key(self) -> str:
        return digest(self.line, num_bytes=12)


def digest(value: Any, *, num_bytes: int) -> str:
    """Output files hold these, and a later release must resume them: the rule cannot change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:num_bytes].hex()


@contextmanager
def open_input(path: Path) -> Iterator[IO[str]]:
    """Text that can be read twice, in the encodings and line ends that `read_text` takes."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        encoding = json.detect_encoding(file.read(4))
        yield stack.enter_context(io.TextIOWrapper(file, encoding, errors="ferrule.mark"))


def read_requests(file: IO[str], limits: ServerArgs) -> Iterator[Request | BadLine]:
    """One for each line that is not blank, from the start of the file."""
    file.seek(0)
    first_lines: dict[str, int] = {}
    for line, text in enumerate(_lines(file, limits.max_body_bytes), start=1):
        if text is None:
            message = f"the line is over {limits.max_body_bytes} characters; raise --max-body-bytes"
            yield BadLine(line, None, "line_too_long", message)
        elif text := text.lstrip("\ufeff").strip():  # joining files leaves a BOM in the middle
            entry = _parse(line, text, limits)
            name = entry.custom_id
            if name is not None and (first := first_lines.setdefault(name, line)) != line:
                message = f"custom_id {checks.show(name)} is that of line {first}; make it unique"
                # The row goes without it, lest it replace the first one's in a reader's table.
                entry = BadLine(line, None, "duplicate_custom_id", message, "custom_id")
            yield entry


def _lines(file: IO[str], max_chars: int) -> Iterator[str | None]:
    """None for a line that is too long, which is never held whole."""
    while text := file.readline(max_chars + 1):
        if len(text) <= max_chars or text.endswith("\n"):
            yield text
            continue
        while text and not text.endswith("\n"):
            text = file.readline(max_chars)
        yield None


def _parse(line: int, text: str, limits: ServerArgs) -> Request | BadLine:
    if _UNDECODABLE in text:
        message = "the line has bytes that are not text; save the file as UTF-8"
        return BadLine(line, None, "invalid_encoding", message)
    try:
        fields = parse_json(text, limits.max_json_depth + 1, limits.max_json_values)
    except ApiError as error:
        message = f"{error}; each line must be one whole JSON object"
        return BadLine(line, None, "invalid_json_line", message)

    custom_id = None
    try:
        if not isinstance(fields, dict):
            raise InputError(f"the line must be a JSON object, not {checks.show(fields)}")
        custom_id = checks.text("custom_id", fields.get("custom_id"))
        checks.choice("method", fields.get("method", "POST"), ["POST"])
        url = checks.text("url", fields.get("url"))
        return Request(line, custom_id, url, checks.mapping("body", fields.get("body")))
    except InputError as error:
        return BadLine(line, custom_id, "invalid_request", str(error), error.parameter)
