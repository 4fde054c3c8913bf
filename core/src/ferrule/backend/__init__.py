"""All that a backend package imports from Ferrule.

Names load on first use, so a plugin's entry point can describe itself without importing torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
