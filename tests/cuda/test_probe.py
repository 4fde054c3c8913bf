"""Each reason for declining, against a made-up driver."""

import ctypes
import sysconfig

import pytest
import torch

from ferrule.backend import Unavailable
from ferrule_cuda.plugin import ferrule_backends


class Driver:
    def __init__(self, *, status=0, capability=(9, 0), version=13_000):
        self.cuInit = lambda flags: status
        self.cuDeviceGet = self._answering(lambda index: 0)
        self.cuDeviceGetAttribute = self._answering(lambda which, _: capability[which - 75])
        self.cuDriverGetVersion = self._answering(lambda: version)

    def cuDeviceGetName(self, name, size, device):
        name.value = b"NVIDIA H100"
        return 0

    @staticmethod
    def _answering(answer):
        return lambda result, *args: setattr(result._obj, "value", answer(*args)) or 0


@pytest.fixture
def probe(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))

    def probe(driver, cuda="13.0", hip=None, targets="sm_80 sm_90"):
        def load(name):
            if driver is None:
                raise OSError(name)
            return driver

        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
        return ferrule_backends()[0].probe()

    return probe


def test_a_usable_gpu_is_described(probe):
    assert probe(Driver()) == "NVIDIA H100, compute capability 9.0"


@pytest.mark.parametrize(
    ("driver", "build", "reason"),
    [
        (None, {}, "no NVIDIA driver"),
        (None, {"cuda": None, "hip": "7.0"}, "no NVIDIA driver"),
        (Driver(status=100), {}, "no NVIDIA GPU is visible"),
        (Driver(status=803), {}, "error 803"),
        (Driver(capability=(7, 5)), {}, "7.5, and the kernels need 8.0"),
        (Driver(), {"cuda": None}, "has an NVIDIA H100, but torch .* install a CUDA build"),
        (Driver(), {"cuda": None, "hip": "7.0"}, "is built for ROCm"),
        (Driver(version=12_040), {}, "built for CUDA 13.0 and the driver runs up to 12.4"),
        (Driver(capability=(12, 0)), {}, "has kernels only for sm_80, sm_90; install a build"),
        (Driver(capability=(8, 0)), {"targets": "sm_86 compute_90"}, "has kernels only for"),
        (Driver(capability=(10, 3)), {"targets": "sm_100a compute_90a"}, "has kernels only for"),
    ],
)
def test_declining_gives_the_reason(probe, driver, build, reason):
    with pytest.raises(Unavailable, match=reason):
        probe(driver, **build)


def test_a_missing_compiler_is_named(probe, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(Unavailable, match="C compiler"):
        probe(Driver())


@pytest.mark.parametrize(("capability", "targets"), [((8, 9), "sm_86"), ((12, 0), "compute_90")])
def test_kernels_for_an_earlier_chip_may_serve(probe, capability, targets):
    assert "compute capability" in probe(Driver(capability=capability), targets=targets)


def test_missing_headers_are_named(probe, tmp_path):
    (tmp_path / "Python.h").unlink()
    with pytest.raises(Unavailable, match=r"Python\.h, .* install python3-dev"):
        probe(Driver())
