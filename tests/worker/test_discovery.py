"""Discovery through real entry points, of packages written for each test."""

import logging
import sys
from importlib import metadata

import pytest

from ferrule.backend import Options
from ferrule.worker import discovery

PLUGIN = """
from ferrule.backend import BackendRecord, Unavailable, hookimpl

def probe():
    {probe}

def create(options):
    return "the {name} backend"

@hookimpl
def {hook}():
    return [BackendRecord(name="{name}", api_version={api_version}, priority={priority},
                          probe=probe, factory=__name__ + ":create")]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds a backend package, on a path that holds no other."""

    def entry_points(group):
        found = metadata.distributions(path=[str(tmp_path)])
        return [point for dist in found for point in dist.entry_points.select(group=group)]

    def install(name, source=PLUGIN, package=None, **fields):
        defaults = {"probe": "return 'a chip'", "hook": "ferrule_backends", "api_version": 2}
        module = f"plugin_{package or name}"
        info = tmp_path / f"{module}-1.dist-info"
        source = source.format(name=name, **defaults | {"priority": 0} | fields)
        (tmp_path / f"{module}.py").write_text(source)
        info.mkdir()
        (info / "entry_points.txt").write_text(f"[ferrule.backends]\n{name} = {module}\n")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(discovery, "entry_points", entry_points)
    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)
    yield install
    for module in [name for name in sys.modules if name.startswith("plugin_")]:
        del sys.modules[module]


def create(device):
    return discovery.create_backend(device, Options())[1]


def test_with_no_backend_the_error_says_what_to_install(install):
    with pytest.raises(RuntimeError, match=r"no backend is installed.*pip install \./backends/"):
        create("auto")


def test_a_backend_that_is_not_installed_is_named_in_the_way_out(install):
    install("slow")
    with pytest.raises(ValueError, match=r"\(slow\).*`\./backends/NAME` for hpu, rocm"):
        create("hpu")


def test_auto_takes_the_best_usable_one_and_says_why_the_others_lost(install, caplog):
    install("slow")
    install("fast", priority=10)
    install("absent", priority=20, probe="raise Unavailable('no card')")
    with caplog.at_level(logging.INFO, "ferrule"):
        assert create("auto") == "the fast backend"
    assert "slow is not used: it has a lower priority" in caplog.text
    assert "absent is not used: no card" in caplog.text
    assert create("slow") == "the slow backend"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"source": "import no_such_driver"}, "No module named 'no_such_driver'"),
        ({"source": "raise SystemExit(127)"}, "SystemExit: 127"),
        ({"source": ""}, "hook is missing"),
        ({"hook": "ferrule_backend"}, "unknown hook 'ferrule_backend'"),
        ({"probe": "raise OSError('driver too old')"}, "probe failed: OSError: driver too old"),
        ({"api_version": 99}, "backend API 99 and this Ferrule has 2; upgrade Ferrule"),
        ({"api_version": 1}, "API 1 and this Ferrule has 2; upgrade its package, or port it"),
    ],
)
def test_a_broken_plugin_is_loud_and_breaks_nothing_else(install, caplog, fault, reason):
    install("good")
    install("bad", priority=10, **fault)
    assert create("auto") == "the good backend"
    (warning,) = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert "bad IS BROKEN" in warning
    assert reason in warning
    with pytest.raises(RuntimeError, match=f"device='bad' cannot be used.*{reason}"):
        create("bad")


@pytest.mark.parametrize("fields", [{}, {"probe": "raise Unavailable('no card')"}])
def test_two_plugins_with_one_name_are_loud_and_neither_is_used(install, caplog, fields):
    install("good")
    install("chip", priority=10)
    install("chip", package="fork", priority=20, **fields)
    assert create("auto") == "the good backend"
    clash = "both plugin_chip and plugin_fork claim that name; uninstall one"
    assert f"chip IS BROKEN, so good is used: {clash}" in caplog.text
    for choose in (create, discovery.find_record):
        with pytest.raises(RuntimeError, match=f"device='chip' cannot be used: {clash}"):
            choose("chip")


def test_an_unknown_device_lists_the_installed_ones(install):
    install("good")
    with pytest.raises(ValueError, match=r"device='god' is not among .*\(good\)"):
        create("god")


def test_a_negative_priority_is_used_only_by_name(install):
    install("strict", priority=-1)
    with pytest.raises(RuntimeError, match="strict: only used when named"):
        create("auto")
    assert create("strict") == "the strict backend"
