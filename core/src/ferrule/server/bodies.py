"""JSON from a client. Its size is measured before any of it is built."""

from typing import Any

import msgspec
import numpy as np

from .errors import ApiError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


def parse_json(data: bytes | str, max_depth: int, max_values: int | None = None) -> Any:
    encoded = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    depth, num_values = _measure(encoded)
    if depth > max_depth:
        raise ApiError.malformed(
            f"the JSON nests {depth} deep and the limit is {max_depth}; flatten it, or raise "
            "--max-json-depth"
        )
    if max_values is not None and num_values > max_values:
        raise ApiError.malformed(
            f"the JSON has {num_values} values and the limit is {max_values}; split the request, "
            "or raise --max-json-values"
        )
    try:
        return msgspec.json.decode(encoded.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError.malformed(f"the request is not valid JSON in UTF-8: {error}") from None


def _measure(data: bytes) -> tuple[int, int]:
    """The depth, and about how many values. Parsing holds the GIL, and most of this does not."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    steps = _NESTING[marks]
    return int(steps.cumsum(dtype=np.int32).max(initial=0)), int(np.count_nonzero(steps >= 0))
