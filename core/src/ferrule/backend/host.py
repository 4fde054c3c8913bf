"""What this process may use of its host, in a container or not. Nothing here imports torch."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from . import cgroups

_SIBLINGS = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def available_host_bytes() -> int:
    """The memory that the process can still take, within its cgroups' limits."""
    return int(min(psutil.virtual_memory().available, cgroups.free_bytes()))


def num_host_cores(*, logical: bool = False) -> int:
    """The cores that the process can keep busy, given its affinity and its cgroups' quota.

    Hardware threads of one core share its vector units, so they count once unless `logical`.
    """
    return max(int(min(_num_allowed(logical), cgroups.cpu_quota())), 1)


def _num_allowed(logical: bool) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical) or 1
    cpus = os.sched_getaffinity(0)
    if not logical:
        with suppress(OSError):
            return len({Path(_SIBLINGS.format(i)).read_text() for i in cpus})
    return len(cpus)
