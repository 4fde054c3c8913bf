"""Choosing the kernels. Triton and IPEX are each imported only once chosen."""

import logging
import os
import shutil

import torch

from ferrule.backend import Backend, Options

from ._gpu.parallel import FEATURES
from ._gpu.toolchain import missing_headers
from .backend import OPTION_NAMES, STEP_LIMITS, PortableXpuBackend

logger = logging.getLogger(__name__)

_KERNELS = ("auto", "triton", "portable", "ipex")


def create(options: Options) -> Backend:
    kernels, graphs = _settings(options)
    if kernels == "ipex":
        from .ipex import IpexBackend

        return IpexBackend(options)
    if kernels == "portable":
        return PortableXpuBackend(options)
    if problem := _triton_problem():
        if kernels == "triton" or graphs:
            raise RuntimeError(f"backend_options need the Triton kernels, but {problem}")
        logger.warning("The model runs in plain PyTorch, which is much slower: %s", problem)
        return PortableXpuBackend(options)

    from .fused import FusedXpuBackend

    return FusedXpuBackend(options, graphs=graphs)


def planned(options: Options, memory_bytes: int) -> Backend:
    """For "auto", that of a machine which has Intel's Triton."""
    kernels, graphs = _settings(options)
    if kernels in ("portable", "ipex"):
        backend = Backend(options)
        backend.device = torch.device("meta")
        backend.features |= FEATURES
        backend.max_num_batched_tokens, backend.max_num_seqs = STEP_LIMITS
    else:
        from ._gpu.planning import PlannedBackend

        backend = PlannedBackend(options, STEP_LIMITS, captures=graphs, reads_blocks=False)
    backend.option_names = OPTION_NAMES
    return backend


def _settings(options: Options) -> tuple[str, bool]:
    kernels = options.backend_options.get("kernels", "auto")
    graphs = options.backend_options.get("graphs", False)
    if kernels not in _KERNELS:
        raise ValueError(f"backend_options: kernels={kernels!r} must be one of {_KERNELS}")
    if not isinstance(graphs, bool):
        raise ValueError(f"backend_options: graphs={graphs!r} must be true or false")
    if graphs and kernels not in ("auto", "triton"):
        raise ValueError(f"backend_options: graphs need kernels='triton', not {kernels!r}")
    return kernels, graphs and not options.enforce_eager


def _triton_problem() -> str | None:
    try:
        from triton.backends import backends
    except ImportError as error:
        return f"Triton did not import ({error}); reinstall the +xpu build of torch"
    if "intel" not in backends:
        return "this Triton has no Intel target; uninstall it, and reinstall torch's +xpu build"
    if not (os.environ.get("CXX") or any(map(shutil.which, ("icpx", "g++", "clang++", "cl")))):
        return "Triton needs a C++ compiler; install g++"
    return missing_headers()
