"""Reading a text file that any editor on any system may have saved."""

import io
import json
import os
from pathlib import Path

from .checks import InputError


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """Read UTF-8, 16 or 32, with or without a BOM. Every line end becomes a newline."""
    data = Path(path).expanduser().read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise InputError(f"{what} {path} is not text ({error}); save it as UTF-8") from None
