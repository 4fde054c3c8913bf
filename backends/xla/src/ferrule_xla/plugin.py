"""Finding a TPU. Importing torch_xla on one asks a cloud server about it, so the probe does not."""

import os
import re
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from ferrule.backend import BackendRecord, Unavailable, hookimpl

_RELEASE = "2.9."
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = 0x1AE0
_TPUS = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76}


@hookimpl
def ferrule_backends() -> list[BackendRecord]:
    return [
        BackendRecord(
            name="xla",
            api_version=2,
            priority=80 if platform() == "TPU" else -1,
            probe=_probe,
            factory="ferrule_xla.backend:XlaBackend",
            planner="ferrule_xla.planning:PlannedBackend",
            ray_resource="TPU",
        )
    ]


def platform() -> str | None:
    return os.environ.get("PJRT_DEVICE") or ("TPU" if _count_tpus() else None)


def _probe() -> str:
    try:
        ours, torch = version("torch-xla"), version("torch")
    except PackageNotFoundError:
        raise Unavailable("torch_xla is not installed; install ferrule-xla[tpu]") from None
    if not (ours.startswith(_RELEASE) and torch.startswith(_RELEASE)):
        raise Unavailable(f"found torch_xla {ours} and torch {torch}; install 2.9 of both")

    name, num_tpus = platform(), _count_tpus()
    if name in (None, "TPU") and not num_tpus:
        raise Unavailable("no TPU is attached; to try XLA on the processor, set PJRT_DEVICE=CPU")
    if name not in ("TPU", "CPU"):
        raise Unavailable(f"PJRT_DEVICE is {name!r}; set it to TPU or CPU")
    kind = os.environ.get("TPU_ACCELERATOR_TYPE", "")
    if num_tpus and not re.fullmatch(r"(v|tpu)\d[A-Za-z]{0,7}-\d+", kind):
        raise Unavailable(  # torch_xla would fail as it is imported, and blame the metadata
            "Ferrule asks no metadata server which TPU is attached; set TPU_ACCELERATOR_TYPE to "
            f"its kind and size, such as v6e-1, and not {kind!r}"
        )
    if name == "CPU":
        return f"the processor, through torch_xla {ours}"
    if not (os.environ.get("TPU_LIBRARY_PATH") or find_spec("libtpu")):
        raise Unavailable("a TPU is attached, but libtpu is missing; install ferrule-xla[tpu]")
    return f"TPU {kind}, through torch_xla {ours}"


def _count_tpus() -> int:
    return sum(
        int(vendor.read_text(), 16) == _GOOGLE
        and int(vendor.with_name("device").read_text(), 16) in _TPUS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
