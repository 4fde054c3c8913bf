"""The one place that imports torch_xla, which reads its environment as it loads."""

import os
from importlib.metadata import version

import platformdirs

from .plugin import platform

IS_TPU = platform() == "TPU"

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
if IS_TPU:  # on the processor XLA writes programs that it cannot load again
    _programs = platformdirs.user_cache_path("ferrule") / f"xla-{version('torch-xla')}"
    os.environ.setdefault("XLA_PERSISTENT_CACHE_PATH", str(_programs))

import torch_xla  # noqa: E402
from torch_xla import backends as precision  # noqa: E402
from torch_xla._internal import pjrt  # noqa: E402
from torch_xla.core import xla_builder, xla_model  # noqa: E402
from torch_xla.debug import metrics  # noqa: E402

native = torch_xla._XLAC
"""What torch_xla's own `torch.compile` backend is built on. It is why the probe pins a release."""

__all__ = [
    "IS_TPU",
    "metrics",
    "native",
    "pjrt",
    "precision",
    "torch_xla",
    "xla_builder",
    "xla_model",
]
