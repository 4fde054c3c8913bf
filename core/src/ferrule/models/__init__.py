"""The model zoo, one file a family, and all that a package imports from it to add one.

Names load on first use, so a plugin's entry point can list its families without importing torch.
"""

from typing import TYPE_CHECKING

from ferrule._lazy import lazy_exports

if TYPE_CHECKING:
    from ferrule.backend.plugin import hookimpl as hookimpl
    from ferrule.weights.stored import Matrix as Matrix

    from .config import ModelConfig as ModelConfig
    from .family import Family as Family
    from .llama import Llama as Llama
    from .loader import Loader as Loader
    from .rotary import Rotary as Rotary

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "ferrule.backend.plugin": "hookimpl",
        "ferrule.weights.stored": "Matrix",
        ".config": "ModelConfig",
        ".family": "Family",
        ".llama": "Llama",
        ".loader": "Loader",
        ".rotary": "Rotary",
    },
)
