"""Ferrule's log lines go to stderr, unless the program has set up logging of its own."""

import logging
import os
import sys
from importlib.metadata import entry_points

from tqdm import tqdm

from ferrule.text import checks

LEVEL_VARIABLE = "FERRULE_LOGGING_LEVEL"
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers:  # the record is on its way to them
            return
        try:
            tqdm.write(self.format(record), sys.stderr)  # above any progress bar
        except Exception:
            self.handleError(record)


_handler = _Stderr()
_handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))


def show_logs() -> None:
    """For the core and each installed backend. A level that the program has set stays."""
    level = os.environ.get(LEVEL_VARIABLE, "").upper() or "INFO"
    checks.choice(LEVEL_VARIABLE, level, _LEVELS)
    backends = {point.module.partition(".")[0] for point in entry_points(group="ferrule.backends")}
    for logger in map(logging.getLogger, {"ferrule", *backends}):
        if not logger.handlers:
            logger.addHandler(_handler)
        if logger.level == logging.NOTSET:
            logger.setLevel(level)


def show_logs_of(library: str) -> None:
    """Its lines look like ours. Its level is its own affair."""
    logging.getLogger(library).addHandler(_handler)
