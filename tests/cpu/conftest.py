import pytest
import torch

from ferrule.backend import Options
from ferrule_cpu import _native
from ferrule_cpu.backend import CpuBackend


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """The references are tiny, and PyTorch's threads would only wait for each other."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(num_threads)


@pytest.fixture(params=_native.instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_ISA", request.param)
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def make_backend(monkeypatch):
    backends = []

    def make(num_threads=2, **options):
        monkeypatch.setenv("FERRULE_CPU_THREADS", str(num_threads))
        backends.append(CpuBackend(Options(backend_options=options)))
        return backends[-1]

    yield make
    for backend in backends:
        backend.close()


@pytest.fixture
def backend(isa, make_backend):
    return make_backend()
