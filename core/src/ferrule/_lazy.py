"""Imports that wait for their first use."""

import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

TRANSFORMERS_LOCK = threading.RLock()
"""Two threads that import one package can each be handed it half made."""


def lazy_exports(
    package: str, names_by_module: dict[str, str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__all__`, `__getattr__` and `__dir__`, given each module's names."""
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(homes[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return sorted(homes), get, lambda: sorted(homes)
