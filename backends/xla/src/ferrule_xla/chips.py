"""Which chip a worker takes. It must be said before the runtime starts."""

import os
from functools import cache


def take_chip(index: int) -> None:
    """Hide all but that one of the chips that the process was given, by the user or by Ray."""
    given = _given_chips()
    if given and index >= len(given):
        raise ValueError(
            f"a worker needs chip number {index + 1} and TPU_VISIBLE_CHIPS lists {len(given)} "
            f"({','.join(given)}); lower the parallel sizes, or list more"
        )
    os.environ["TPU_VISIBLE_CHIPS"] = given[index] if given else str(index)


@cache
def _given_chips() -> list[str]:
    """Read once: a draft model takes its chip after the target has narrowed the list."""
    return os.environ.get("TPU_VISIBLE_CHIPS", "").replace(",", " ").split()
