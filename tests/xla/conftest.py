import os
from importlib.util import find_spec
from unittest import mock

import pytest


@pytest.fixture(scope="session")
def runtime():
    """XLA on the processor. Nothing else here may import torch_xla before this has."""
    if find_spec("torch_xla") is None:
        pytest.skip("needs torch_xla and torch 2.9: ./run nox -s xla")
    with mock.patch.dict(os.environ, PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1"):
        from ferrule_xla import runtime

        yield runtime
