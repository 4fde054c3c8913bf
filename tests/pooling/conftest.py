import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Closing an engine collects garbage, and would spend most of a test's time on transformers."""
    gc.freeze()
    yield
    gc.unfreeze()
