"""The backends on others' compilers. Each test runs on those that this environment has."""

import gc
import importlib
import os
from collections.abc import Callable
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import pytest
import torch

_PACKAGES = {
    "onnx": "ferrule_onnx",
    "jax": "ferrule_jax",
    "xla": "torch_xla",
    "hpu-lazy": "ferrule_hpu",
    "hpu-eager": "ferrule_hpu",
}


class Chip(NamedTuple):
    """`count` is of compilations, and `held` of bytes: by its own books, where it keeps any."""

    device: str
    count: Callable[[], int]
    held: Callable[[], int] | None = None

    @contextmanager
    def compiling_nothing(self):
        before = self.count()
        assert before, "start-up compiles, so this counts in the wrong place"
        yield
        assert self.count() == before


@contextmanager
def _onnx(folder):
    from ferrule_onnx.runtime import ort

    with (
        _building_each_key_once("ferrule_onnx.backend", "to_onnx"),
        mock.patch.object(ort, "InferenceSession", _counted(ort.InferenceSession)) as sessions,
    ):
        yield Chip("onnx", lambda: sessions.count)


@contextmanager
def _jax(folder):
    os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    def listen(event, seconds, **_):
        events.append(event)

    events = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with _building_each_key_once("ferrule_jax.backend", "to_stablehlo"):
        yield Chip(
            "jax",
            lambda: sum(event.endswith("backend_compile_duration") for event in events),
            lambda: sum(array.nbytes for array in jax.live_arrays()),
        )
    jax.monitoring.unregister_event_duration_listener(listen)
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()


@contextmanager
def _xla(folder):
    with mock.patch.dict(os.environ, PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1"):
        from ferrule_xla.runtime import metrics

        def held():
            return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor and x.is_xla)

        yield Chip("xla", lambda: metrics.metric_data("CompileTime")[0], held)


@contextmanager
def _hpu(folder, mode):
    from tests.hpu.conftest import installed

    with installed(mode, folder) as gaudi:
        yield Chip(
            "hpu",
            lambda: len(gaudi.card.recipes) + len(gaudi.card.traces),
            lambda: gaudi.card.used_bytes if gaudi.card else 0,
        )


def _counted(function):
    def counted(*args, **kwargs):
        counted.count += 1
        return function(*args, **kwargs)

    counted.count = 0
    return counted


_built = {}


def _building_each_key_once(module, name):
    """That saves minutes, and a key that stood for two computations would fail a check."""
    module = importlib.import_module(module)
    build = getattr(module, name)

    def once(step, *args):
        if step.key not in _built:
            _built[step.key] = build(step, *args)
        return _built[step.key]

    return mock.patch.object(module, name, once)


@pytest.fixture
def unshared_builds():
    """For a test that changes what a key stands for."""
    with mock.patch.dict(_built, clear=True):
        yield


@pytest.fixture(
    scope="module", params=[name for name, package in _PACKAGES.items() if find_spec(package)]
)
def chip(request, tmp_path_factory):
    device, *mode = request.param.split("-")
    start = {"onnx": _onnx, "jax": _jax, "xla": _xla, "hpu": _hpu}[device]
    with start(tmp_path_factory.mktemp("caches"), *mode) as chip:
        yield chip


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is slow, but on the chips that its `quick` mark names."""
    for item in items:
        if "chip" in getattr(item, "fixturenames", ()):
            quick = [name for mark in item.iter_markers("quick") for name in mark.args]
            if item.callspec.params["chip"] not in quick:
                item.add_marker(pytest.mark.slow)
