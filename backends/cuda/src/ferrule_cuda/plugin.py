"""Finding a usable GPU. The driver is asked directly: that needs no context, and no torch."""

import ctypes
import re
from typing import NamedTuple

from ferrule.backend import BackendRecord, Unavailable, hookimpl

from ._gpu.toolchain import missing_tool

_OLDEST_CAPABILITY = (8, 0)
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_CAPABILITY_ATTRIBUTES = (75, 76)


class _GPU(NamedTuple):
    name: str
    capability: tuple[int, int]
    driver_version: tuple[int, int]
    """The newest CUDA that the driver runs."""


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="cuda",
            api_version=2,
            priority=100,
            probe=_probe,
            factory="ferrule_cuda.backend:CudaBackend",
            planner="ferrule_cuda.backend:planned",
            ray_resource="GPU",
        )
    ]


def _probe() -> str:
    gpu = _first_gpu()
    description = "{}, compute capability {}.{}".format(gpu.name, *gpu.capability)
    if gpu.capability < _OLDEST_CAPABILITY:
        raise Unavailable(f"found {description}, and the kernels need 8.0 (Ampere) or later")

    import torch

    if torch.version.hip or not torch.version.cuda:
        build = "ROCm" if torch.version.hip else "no GPU"
        raise Unavailable(
            f"this machine has an {gpu.name}, but torch {torch.__version__} is built for {build}; "
            "install a CUDA build of torch"
        )
    if int(torch.version.cuda.split(".")[0]) > gpu.driver_version[0]:
        raise Unavailable(
            "torch is built for CUDA {} and the driver runs up to {}.{}; upgrade the driver, or "
            "install a torch for an older CUDA".format(torch.version.cuda, *gpu.driver_version)
        )
    targets = torch.cuda.get_arch_list()
    if targets and not any(_runs_on(target, gpu.capability) for target in targets):
        raise Unavailable(
            f"found {description}, but torch {torch.__version__} has kernels only for "
            f"{', '.join(targets)}; install a build of torch for this card"
        )
    if problem := missing_tool():
        raise Unavailable(f"found {description}, but {problem}")
    return description


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Machine code runs on later chips of its generation, and PTX on all later ones."""
    if not (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", target)):
        return True
    kind, built_for, suffix = found[1], (int(found[2]), int(found[3])), found[4]
    if suffix == "a":
        return built_for == capability
    is_portable = kind == "compute" and not suffix
    return built_for <= capability and (is_portable or built_for[0] == capability[0])


def _first_gpu() -> _GPU:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Unavailable("no NVIDIA driver is installed (libcuda.so.1 did not load)") from None

    def ask(function: str, *args: int) -> int:
        answer = ctypes.c_int()
        check(getattr(driver, function)(ctypes.byref(answer), *args))
        return answer.value

    def check(status: int) -> None:
        if status == _NO_DEVICE:
            raise Unavailable("no NVIDIA GPU is visible; check CUDA_VISIBLE_DEVICES")
        if status:
            raise Unavailable(f"the NVIDIA driver answered with error {status}; try nvidia-smi")

    check(driver.cuInit(0))
    device, name = ask("cuDeviceGet", 0), ctypes.create_string_buffer(256)
    check(driver.cuDeviceGetName(name, len(name), device))
    major, minor = (ask("cuDeviceGetAttribute", each, device) for each in _CAPABILITY_ATTRIBUTES)
    version = ask("cuDriverGetVersion")
    return _GPU(name.value.decode(), (major, minor), (version // 1000, version % 1000 // 10))
