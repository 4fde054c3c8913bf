"""How a package adds families to the zoo. Nothing here imports torch."""

import logging
import sys
from importlib.metadata import EntryPoint, entry_points

import pluggy

from ferrule.backend.plugin import hookimpl as hookimpl
from ferrule.backend.plugin import hookspec

logger = logging.getLogger(__name__)


@hookspec
def ferrule_families() -> dict[str, str]:
    """For each `model_type`, the `"module:name"` of its `Family`, imported when a model needs it.

    The package's entry point in `ferrule.families` names the module that has this hook.
    """
    raise NotImplementedError


def installed_families() -> dict[str, set[str]]:
    """All that claim each `model_type`. A broken package is named in a warning, and left out."""
    found: dict[str, set[str]] = {}
    for point in entry_points(group="ferrule.families"):
        try:
            for model_type, family in _load(point).items():
                found.setdefault(model_type, set()).add(family)
        except (Exception, SystemExit) as error:
            logger.warning(
                "The families of %s are left out, as %s failed to load: %s: %s",
                *(point.name, point.value, type(error).__name__, error),
            )
    return found


def _load(point: EntryPoint) -> dict[str, str]:
    manager = pluggy.PluginManager("ferrule")
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(point.load())
    families = {k: v for each in manager.hook.ferrule_families() for k, v in each.items()}
    if not families:
        raise LookupError("its ferrule_families hook is missing or lists nothing")
    if not all(isinstance(text, str) for pair in families.items() for text in pair):
        raise TypeError("its ferrule_families hook must map each model_type to 'module:name'")
    return families
