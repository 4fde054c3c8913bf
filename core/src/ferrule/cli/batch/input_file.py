"""A batch's input as text: JSON Lines, or JSON that spans lines, such as an indented array."""

import json
import os
import re
import shutil
import tempfile
from array import array
from collections.abc import Iterator
from itertools import count, zip_longest
from pathlib import Path
from typing import IO, NamedTuple, Self

# An array of objects, or an indented object, as `jq` writes them.
_SPANS_LINES = re.compile(r"\s*(\[\s*[{\]]|\{\s*\n)")
_BETWEEN_ITEMS = re.compile(r"[\s\ufeff,\[\]]*")
_HEAD_CHARS = 4096


class Place(NamedTuple):
    unit: str
    """"line", or "item" where JSON spans lines."""
    number: int

    def __str__(self) -> str:
        return f"{self.unit} {self.number}"


class Piece(NamedTuple):
    place: Place
    text: str | None
    """None if it is too long. Bytes that are not text are lone surrogates."""


class InputFile:
    """It can be read many times, and every reading must find what the first one did."""

    def __init__(self, path: Path, max_chars: int) -> None:
        self._path, self._max_chars = path, max_chars
        self._hashes: array[int] | None = None
        self._file: IO[bytes] = path.open("rb")
        if not self._file.seekable():
            with self._file as pipe:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(pipe, self._file)
                self._file.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Piece]:
        if self._hashes is None:
            hashes = array("q")
            for piece in self._read():
                hashes.append(hash(piece))
                yield piece
            self._hashes = hashes
            return
        try:
            for found, known in zip_longest(self._read(), self._hashes):
                if found is None or hash(found) != known:
                    raise self._changed()
                yield found
        except ValueError as error:  # it was readable before
            raise self._changed() from error

    def check_unchanged(self) -> None:
        for _ in self:
            pass

    def _read(self) -> Iterator[Piece]:
        descriptor = self._file.fileno()
        encoding = json.detect_encoding(os.pread(descriptor, 4, 0))
        with open(descriptor, encoding=encoding, errors="surrogateescape", closefd=False) as file:
            try:
                file.seek(0)
                spans_lines = _SPANS_LINES.match(file.read(_HEAD_CHARS))
                file.seek(0)
                yield from self._items(file.read()) if spans_lines else self._lines(file)
            except UnicodeError as error:
                raise ValueError(f"{self._path} is not text ({error}); save it as UTF-8") from None

    def _lines(self, file: IO[str]) -> Iterator[Piece]:
        """Those that are not blank. One that is too long is never held whole."""
        for number, text in enumerate(iter(lambda: file.readline(self._max_chars + 1), ""), 1):
            if len(text) > self._max_chars and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = file.readline(self._max_chars)
                yield Piece(Place("line", number), None)
            elif text := text.lstrip("\ufeff").strip():  # joining files leaves a BOM in the middle
                yield Piece(Place("line", number), text)

    def _items(self, text: str) -> Iterator[Piece]:
        """Nothing says where an item starts after a broken one, so that is the file's error."""
        decoder, end, depth = json.JSONDecoder(), 0, 0
        try:
            for number in count(1):
                gap = _BETWEEN_ITEMS.match(text, end)
                assert gap
                depth += gap[0].count("[") - gap[0].count("]")
                if (start := gap.end()) == len(text) and not depth:
                    return
                _, end = decoder.raw_decode(text, start)
                is_short = end - start <= self._max_chars
                yield Piece(Place("item", number), text[start:end] if is_short else None)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{self._path} begins as a JSON array or as indented JSON, but is not valid JSON "
                f"({error}); mend it, or save it with one request on each line"
            ) from None

    def _changed(self) -> RuntimeError:
        return RuntimeError(
            f"the input {self._path} changed during the run. The answers so far are kept; once the "
            "file is whole again, the same command resumes"
        )
