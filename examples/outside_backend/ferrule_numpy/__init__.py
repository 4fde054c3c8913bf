"""A whole backend, in which NumPy stands in for a vendor's library of matrix products.

    pip install ./examples/outside_backend
    ferrule generate --device numpy "Why is the sky blue?"
    ferrule backend check numpy

Every start of Ferrule imports this file, so it leaves torch to `backend.py`.
"""

from importlib.metadata import version

from ferrule.backend import BackendRecord, hookimpl


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="numpy",
            api_version=2,
            priority=-1,  # used only when named
            probe=lambda: f"NumPy {version('numpy')}",
            factory="ferrule_numpy.backend:NumpyBackend",
        )
    ]
