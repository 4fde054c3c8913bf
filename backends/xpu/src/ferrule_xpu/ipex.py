"""Intel Extension for PyTorch, for those who ask: its RMS norm, among the ops' references.

IPEX is retired. Beside a torch of another minor version its import ends the process, past any
`except`, so its version is read from the package's metadata first.
"""

import importlib
import logging
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.backend import Coverage, Fields, Norm, Options, Setup

from .backend import PortableXpuBackend

logger = logging.getLogger(__name__)

_PACKAGE = "intel-extension-for-pytorch"
_COVERAGE = Coverage({Norm: Fields("size", "eps", kind=["rms"])})


class IpexBackend(PortableXpuBackend):
    def __init__(self, options: Options) -> None:
        self._rms_norm = _import().llm.functional.rms_norm
        super().__init__(options)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if not isinstance(module, Norm) or _COVERAGE.refusal(module) or module.bias is not None:
            return module
        has_one_dtype = module.weight.dtype == setup.dtype  # Gemma's gains are float32
        return _RmsNorm(module, self._rms_norm) if has_one_dtype else module


class _RmsNorm(nn.Module):
    def __init__(self, norm: Norm, kernel: Any) -> None:
        super().__init__()
        self._spec, self._weight, self._kernel = norm.spec, norm.weight, kernel

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self._spec.size).to(self._weight.dtype).contiguous()
        return self._kernel(rows, self._weight, self._spec.eps).view(x.shape).to(x.dtype)


def _import() -> Any:
    series = ".".join(torch.__version__.split(".")[:2])
    try:
        version = metadata.version(_PACKAGE)
    except metadata.PackageNotFoundError:
        version = "none"
    if not (version.startswith(f"{series}.") and version.endswith("+xpu")):
        raise RuntimeError(
            f"kernels='ipex' needs {_PACKAGE} {series}.*+xpu to match torch {torch.__version__}, "
            f"and found {version}; install that from Intel's index (the last is 2.10), or leave "
            "kernels at 'auto'"
        )
    logger.warning("IPEX is retired, and gets no security fixes")
    return importlib.import_module(_PACKAGE.replace("-", "_"))
