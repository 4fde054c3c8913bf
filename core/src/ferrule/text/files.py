"""Reading a text file that any editor on any system may have saved."""

import json
import os
from pathlib import Path

from .checks import InputError


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """UTF-8, 16 or 32, with or without a BOM. Every line end becomes a newline."""
    data = Path(path).expanduser().read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # by its BOM or its zero bytes, else UTF-8
    except UnicodeDecodeError as error:
        raise InputError(f"{what} {path} is not text ({error}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
