"""Finding a usable GPU. The kernel driver's topology is read, which starts no runtime."""

import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ferrule.backend import BackendRecord, Unavailable, hookimpl

from ._gpu.toolchain import missing_tool

_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
_DRIVER = Path("/dev/kfd")

SUPPORTED = "gfx90a, gfx942, gfx950, gfx11 or gfx12"


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="rocm",
            api_version=2,
            priority=90,
            probe=_probe,
            factory="ferrule_rocm.backend:RocmBackend",
            planner="ferrule_rocm.backend:planned",
            ray_resource="GPU",
        )
    ]


def is_supported(arch: str) -> bool:
    """Whether it has matrix units for both 16-bit types."""
    return bool(re.fullmatch("gfx(90a|942|950|1[12]..)", arch))


def _probe() -> str:
    archs = _archs()
    if not archs:
        raise Unavailable("the amdgpu driver is not loaded, or lists no GPU")
    description = f"AMD {', '.join(dict.fromkeys(archs))}"
    if not any(map(is_supported, archs)):
        raise Unavailable(f"found {description}, and the kernels need {SUPPORTED}")
    if not os.access(_DRIVER, os.R_OK | os.W_OK):
        raise Unavailable(
            f"found {description}, but {_DRIVER} cannot be opened; join the render group, or "
            "give the container that device and /dev/dri"
        )

    import torch

    if not torch.version.hip:
        raise Unavailable(
            f"found {description}, but torch {torch.__version__} is not built for ROCm; "
            "install a ROCm build of torch"
        )
    if not torch.cuda.device_count():
        raise Unavailable(
            f"found {description}, but torch sees no GPU; check ROCR_VISIBLE_DEVICES, "
            "HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES"
        )
    if not find_spec("triton"):
        raise Unavailable(f"found {description}, but no Triton; reinstall the ROCm build of torch")
    if problem := missing_tool():
        raise Unavailable(f"found {description}, but {problem}")
    return description


def _archs() -> list[str]:
    """A node's version is 0 for a processor, and 90010 for gfx90a."""
    archs = []
    for path in sorted(_TOPOLOGY.glob("*/properties")):
        with suppress(OSError):  # a container may not read the nodes of GPUs that are not its own
            if found := re.search(r"^gfx_target_version ([1-9]\d*)$", path.read_text(), re.M):
                version = int(found[1])
                archs.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return archs
