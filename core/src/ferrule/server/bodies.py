"""JSON from a client. Its size is measured before any of it is built."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from .errors import ApiError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1
_MARKS_AT_ONCE = 2**18
_FEW_BYTES, _FEW_MARKS = 2**14, 256


@dataclass(slots=True)
class JsonSize:
    nbytes: int = 0
    depth: int = 0
    num_values: int = 0
    num_strings: int = 0
    num_containers: int = 0
    total_depth: int = 0
    """The sum of each value's."""


def parse_json(data: bytes | str, max_depth: int, max_values: int | None = None) -> Any:
    encoded = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    check_size(measure_json(encoded), max_depth, max_values)
    return decode_json(encoded)


def measure_json(data: bytes) -> JsonSize:
    """The counts are near enough. Parsing holds the GIL, and most of this does not."""
    size, level, num_quotes = JsonSize(len(data)), 0, 0
    if len(data) > _FEW_BYTES:
        data = b"".join(_without_words(data, x) for x in range(0, len(data), _MARKS_AT_ONCE))
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    structure = unescaped.translate(None, _NOT_STRUCTURE)
    if len(structure) <= _FEW_MARKS:
        return _measure_few(structure, size)
    all_marks = np.frombuffer(structure, np.uint8)
    for start in range(0, len(all_marks), _MARKS_AT_ONCE):
        marks = all_marks[start : start + _MARKS_AT_ONCE]
        is_quote = marks == ord('"')
        is_quoted = np.logical_xor.accumulate(is_quote) ^ bool(num_quotes % 2)
        steps = _NESTING[marks[~(is_quoted | is_quote)]]
        levels = level + steps.cumsum()
        of_values = levels[steps >= 0]
        size.depth = max(size.depth, int(of_values.max(initial=0)))
        size.num_values += len(of_values)
        size.num_containers += int(np.count_nonzero(steps > 0))
        size.total_depth += max(int(of_values.sum()), 0)
        level = int(levels[-1]) if len(levels) else level
        num_quotes += int(np.count_nonzero(is_quote))
    size.num_strings = num_quotes // 2
    return size


def _without_words(data: bytes, start: int) -> bytes:
    """Give a stretch's marks, backslashes and escaped bytes, which are all that is measured."""
    stretch = np.frombuffer(data, np.uint8)[start : start + _MARKS_AT_ONCE]
    is_backslash, folded = stretch == ord("\\"), stretch | 0x20  # [ and ] become { and }
    is_kept = is_backslash | (folded == ord("{")) | (folded == ord("}"))
    is_kept |= (stretch == ord('"')) | (stretch == ord(","))
    is_kept[1:] |= is_backslash[:-1]
    is_kept[0] = True  # the stretch before may end with a backslash
    return stretch.take(np.flatnonzero(is_kept)).tobytes()


def _measure_few(structure: bytes, size: JsonSize) -> JsonSize:
    """The same without numpy's fixed cost, which a history would pay for each of its calls."""
    parts, level = structure.split(b'"'), 0
    size.num_strings = (len(parts) - 1) // 2
    for mark in b"".join(parts[::2]):
        if mark in b"]}":
            level -= 1
            continue
        if mark in b"[{":
            level += 1
            size.num_containers += 1
        size.num_values += 1
        size.depth, size.total_depth = max(size.depth, level), size.total_depth + level
    size.total_depth = max(size.total_depth, 0)
    return size


def check_size(size: JsonSize, max_depth: int, max_values: int | None) -> None:
    if size.depth > max_depth:
        raise ApiError.malformed(
            f"the JSON nests {size.depth} deep and the limit is {max_depth}; flatten it, or raise "
            "--max-json-depth"
        )
    if max_values is not None and size.num_values > max_values:
        raise ApiError.malformed(
            f"the JSON has {size.num_values} values and the limit is {max_values}; split the "
            "request, or raise --max-json-values"
        )


def decode_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError.malformed(f"the request is not valid JSON in UTF-8: {error}") from None
