"""The model zoo, one file a family, and all that a package imports from it to add one.

Names load on first use, so a plugin's entry point can list its families without importing torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
