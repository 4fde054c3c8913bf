"""Installs the stand-in for Intel's bridge, and takes every trace of it away again."""

import logging
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub.constants import HF_HOME

from ferrule_hpu.backend import HpuBackend
from tests.support.tiny_models import save_quick_llama

STAND_IN = Path(__file__).with_name("stand_in")


@contextmanager
def installed(mode, caches):
    """Yields the module `fake_gaudi`. Processes that start meanwhile find the stand-in too."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("VLLM_", "PT_"))} | {
        "PT_HPU_LAZY_MODE": str(int(mode == "lazy")),
        "PATH": f"{STAND_IN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(STAND_IN),
        "XDG_CACHE_HOME": str(caches),
        "HF_HOME": HF_HOME,  # or it would follow the line above
    }
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(sys, "path", [str(STAND_IN), *sys.path]),
        mock.patch.object(HpuBackend, "device", HpuBackend.device),
    ):
        import fake_gaudi

        try:
            yield fake_gaudi
        finally:
            fake_gaudi.stop()
            for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
                del sys.modules[name]
            if mode != "lazy" and "torch._dynamo" in sys.modules:
                sys.modules["torch._dynamo"].reset()


@pytest.fixture
def gaudi(request, tmp_path):
    """In lazy mode, unless a test's parameter says "eager"."""
    with installed(getattr(request, "param", "lazy"), tmp_path) as module:
        yield module


@pytest.fixture(scope="module")
def shared_gaudi(request, tmp_path_factory):
    with installed(getattr(request, "param", "lazy"), tmp_path_factory.mktemp("caches")) as module:
        yield module


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_quick_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def log(caplog):
    for name in ("ferrule", "ferrule_hpu"):
        caplog.set_level(logging.INFO, name)
    return caplog
