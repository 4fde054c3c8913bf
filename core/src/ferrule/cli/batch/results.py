"""A batch's output, which is also its only record of progress.

A row is appended as soon as it is ready. Its id holds a digest of the model's settings and one of
the request, so a later run can tell what is done, and whether the file is this batch's at all.
"""

import fcntl
import json
import os
import re
import shutil
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, Self

import msgspec

from ferrule.server.errors import ApiError
from ferrule.server.routes import error_body
from ferrule.text import checks

from .input_file import Place
from .requests import BadLine, Request
from .settings import Settings

_ROW_ID = re.compile(r"batch_req_([0-9a-f]{8})_([0-9a-f]{24})")
_ROW_START = b'{"id": "batch_req_'


class _Span(NamedTuple):
    """Where a row's bytes are, without its line end."""

    start: int
    size: int


class Results:
    """Holds a lock on the file. Nothing that is in it changes before `settle`."""

    def __init__(self, path: Path, settings: Settings) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"the output {path} must be a regular file, so that a run can resume")
        self._path, self._settings = path, settings
        self._file = _open_locked(path)
        self._spans: dict[int, _Span] = {}  # by the input's line
        self._is_bare = False  # whether the file is known to hold those rows and nothing else
        self.num_dropped = 0
        self.has_rows_by_names = False
        """Whether some answers are known only by `Settings.key_by_names`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._spans)

    def __contains__(self, line: int) -> bool:
        return line in self._spans

    def resume(self, lines_by_key: Mapping[str, int]) -> None:
        """Keep the answers. Error rows and a torn last row are dropped, to be made again."""
        self._file.seek(0)
        end, self._is_bare = 0, True
        for number, raw in enumerate(self._file, start=1):
            start, end = end, end + len(raw)
            data = raw.removeprefix(BOM_UTF8).strip(b"\0 \t\r\n")  # a power cut can leave zeros
            self._is_bare &= bool(data) and raw == data + b"\n"
            if not data:
                continue
            settings_key, key, row = _identify(data)
            if not row and not raw.endswith(b"\n") and self._may_begin_a_row(data):
                self.num_dropped += 1
            elif not key:
                self._refuse(f"its line {number} is not a row that `ferrule run-batch` wrote")
            elif row.get("error") is not None:
                self.num_dropped += 1
            elif not any(settings_key == valid for valid in self._valid_keys()):
                self._refuse(
                    "it was made with another model, with other files or another commit of the "
                    "model or an adapter, or with other flags that change answers"
                )
            elif key not in lines_by_key:
                name = checks.show(row.get("custom_id"))
                self._refuse(f"its line {number} answers a request, {name}, that the input lacks")
            elif lines_by_key[key] in self._spans:
                self._refuse(f"its line {number} answers {checks.show(row.get('custom_id'))} again")
            else:
                self._spans[lines_by_key[key]] = _Span(start + raw.index(data), len(data))
                self.has_rows_by_names |= settings_key == self._settings.key_by_names
        self._is_bare &= not self.num_dropped

    def add_reply(self, request: Request, body: dict[str, Any]) -> None:
        self._add(request, (200, body), None)

    def add_refusal(self, request: Request, error: ApiError) -> None:
        response = error.status, error_body(request.url, error)
        self._add(
            request, response, _error(request.place, error.kind, error.message, error.parameter)
        )

    def add_bad_line(self, bad: BadLine) -> None:
        self._add(bad, None, _error(bad.place, bad.code, bad.message, bad.parameter))

    def settle(self) -> None:
        """Leave just the known rows, in the input's order. A crash leaves the old file or this."""
        lines = sorted(self._spans)
        is_empty = self._file.seek(0, os.SEEK_END) == 0
        if is_empty or (self._is_bare and lines == list(self._spans)):
            os.fsync(self._file.fileno())
        else:
            self._rewrite(lines)
        self._is_bare = True

    def _rewrite(self, lines: list[int]) -> None:
        path, spans = self._path.resolve(), {}
        draft_path = path.with_name(f".{path.name}.ferrule-draft")
        draft_path.unlink(missing_ok=True)
        draft = _open_locked(draft_path)
        try:
            shutil.copymode(path, draft_path)
            for line in lines:
                start, size = self._spans[line]
                spans[line] = _Span(draft.tell(), size)
                draft.write(os.pread(self._file.fileno(), size, start) + b"\n")
            draft.flush()
            os.fsync(draft.fileno())
            draft_path.replace(path)
            self._file, self._spans, draft = draft, spans, self._file
        finally:
            draft_path.unlink(missing_ok=True)
            draft.close()

    def _add(
        self,
        entry: Request | BadLine,
        reply: tuple[int, dict[str, Any]] | None,
        error: dict[str, Any] | None,
    ) -> None:
        key = entry.key
        row = {
            "id": f"batch_req_{self._settings.key}_{key}",
            "custom_id": entry.custom_id,
            "response": reply and {"status_code": reply[0], "request_id": key, "body": reply[1]},
            "error": error,
        }
        data = json.dumps(row, default=msgspec.json.decode).encode()  # vectors come as JSON already
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(data + b"\n")
        self._file.flush()
        self._spans[entry.place.number] = _Span(start, len(data))

    def _valid_keys(self) -> Iterator[str]:
        yield self._settings.key_by_names  # first, as it waits for no file
        yield self._settings.key

    def _may_begin_a_row(self, data: bytes) -> bool:
        starts = (_ROW_START + f"{key}_".encode() for key in self._valid_keys())
        return any(start.startswith(data[: len(start)]) for start in starts)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"cannot resume {self._path}: {reason}. The file is untouched; restore the input, the "
            "model and the flags, name another output, or pass --overwrite to start again"
        )


def _open_locked(path: Path) -> IO[bytes]:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # or was just replaced
    except OSError as error:
        is_ours = not isinstance(error, BlockingIOError)  # some network file systems have no locks
    if not is_ours:
        file.close()
        raise ValueError(f"another run is writing {path}; wait for it, or name another output")
    return file


def _identify(data: bytes) -> tuple[str | None, str | None, Any]:
    """The two keys in a row's id, if it has them, and the row, if it is JSON."""
    row = None
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        row = json.loads(data)
        if match := _ROW_ID.fullmatch(row["id"]):
            return match[1], match[2], row
    return None, None, row


def _error(place: Place, code: str, message: str, parameter: str | None) -> dict[str, Any]:
    message = f"{place}: {message}"
    return {"code": code, "message": message, "param": parameter, "line": place.number}
