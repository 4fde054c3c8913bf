"""The CPU with states over its blocks. Its kernels need them contiguous, so the references run."""

from ferrule.backend import Attention, Backend
from ferrule_cpu.backend import CpuBackend


def overlay_on_the_cpu(setattr):
    setattr(CpuBackend, "lower", Backend.lower)
    setattr(CpuBackend, "attention", Backend.attention)
    setattr(Attention, "overlays_states", True)


def __getattr__(name):
    """As `worker_extension_cls`, this reaches a worker in a process of its own."""
    if name != "Extension":
        raise AttributeError(name)
    overlay_on_the_cpu(setattr)
    return type(name, (), {})
