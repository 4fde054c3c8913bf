"""Progress of start-up's long parts: a bar on a terminal, and lines in the log elsewhere."""

import io
import logging
import sys
import time
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

_FIRST_LINE_SECONDS, _NEXT_LINE_SECONDS = 1.0, 10.0
_LINE = "{desc}: {n_fmt} of {total_fmt} after {elapsed}"


class Progress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        self._is_logged = not sys.stderr.isatty()
        self._due_at = time.monotonic() + _FIRST_LINE_SECONDS
        if self._is_logged:
            options |= {"file": io.StringIO(), "bar_format": _LINE, "leave": False}
            options |= {"miniters": 1, "mininterval": 0}  # `display` keeps the time
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if not self._is_logged:
            return super().display(msg, pos)
        if msg is None and self.n and (now := time.monotonic()) >= self._due_at:
            self._due_at = now + _NEXT_LINE_SECONDS
            logger.info("%s", str(self))
        return False
