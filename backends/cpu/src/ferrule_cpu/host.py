"""What this machine offers the engine, and the user's overrides. Nothing here imports torch."""

import os
import platform
import re
from pathlib import Path

from ferrule.backend import num_host_cores

from . import _native

_MAX_THREADS = 4096


def instruction_set() -> str:
    supported = _native.instruction_sets()
    isa = os.environ.get("FERRULE_CPU_ISA") or supported[0]
    if isa not in supported:
        raise ValueError(
            f"FERRULE_CPU_ISA={isa!r} is not supported by this CPU; "
            f"unset it, or use one of {', '.join(supported)}"
        )
    return isa


def num_threads(num_workers: int = 1) -> int:
    """One for each core that the process may use, within its quota, shared among the workers."""
    wanted = os.environ.get("FERRULE_CPU_THREADS")
    if not wanted:
        return max(1, num_host_cores() // num_workers)
    if not wanted.isdecimal() or not 1 <= int(wanted) <= _MAX_THREADS:
        raise ValueError(
            f"FERRULE_CPU_THREADS={wanted!r} is not a whole number from 1 to {_MAX_THREADS}; "
            "unset it for one thread a core"
        )
    return int(wanted)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)", info.read_text(), re.M) if info.exists() else None
    return match[1].strip() if match else platform.machine()
