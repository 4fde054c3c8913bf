"""Options and settings for every test area."""

import gc
import os
import signal
import sys

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if num_workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    for name in ("OMP_NUM_THREADS", "FERRULE_CPU_THREADS"):
        os.environ.setdefault(name, str(max((os.cpu_count() or 1) // num_workers, 1)))

NUM_FROZEN_MODULES = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        metavar="NAME",
        help="the backend for tests that take a `device`; may be repeated (default: cpu)",
    )
    parser.addoption("--model", metavar="FOLDER", help="for tests/cuda/test_real_model.py")
    parser.addoption("--measured", action="store_true", help="list what the tests measured")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have it ignored
    config.addinivalue_line("markers", "devices(*names): what `device` is without --device")
    config.addinivalue_line("markers", "xdist_group(name): tests that share one process")
    # Under plain `-n`, tests that share an engine would each start their own.
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "loadgroup"
    if getattr(config, "workerinput", {}).get("uses_groups"):
        config.option.loadgroup = True


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["uses_groups"] = node.config.option.dist == "loadgroup"


def pytest_generate_tests(metafunc):
    """Gives `device` to the tests marked `devices`."""
    if (marker := metafunc.definition.get_closest_marker("devices")) and (
        "device" in metafunc.fixturenames
    ):
        devices = metafunc.config.getoption("--device") or marker.args or ["cpu"]
        metafunc.parametrize("device", devices, scope="module")


def pytest_itemcollected(item):
    """`-m on_device` selects the tests that need a GPU, and the quick ones that follow --device."""
    marks = {mark.name for mark in item.iter_markers()}
    follows = "devices" in marks and "device" in item.fixturenames
    if "gpu" in marks or (follows and "slow" not in marks):
        item.add_marker("on_device")


@pytest.fixture(scope="module", autouse=True)
def _frozen_imports(request):
    """An engine collects garbage as it closes, and would walk torch and transformers each time."""
    stash = request.config.stash
    if len(sys.modules) > stash.get(NUM_FROZEN_MODULES, 0) + 100:
        stash[NUM_FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    """Other processes may share the card."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(f"needs an NVIDIA GPU, and torch {torch.__version__} finds none")


def pytest_terminal_summary(terminalreporter, config):
    """With --measured, -s or -v, lists what tests recorded as "measured"."""
    is_verbose = config.getoption("capture") == "no" or config.getoption("verbose") > 0
    if not (is_verbose or config.getoption("--measured")):
        return
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    lines = [text for r in reports for name, text in r.user_properties if name == "measured"]
    if lines:
        terminalreporter.section("measured")
        terminalreporter.line("\n".join(sorted(lines)))
