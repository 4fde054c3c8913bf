"""The limits that Linux control groups, v1 or v2, put on this process."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")

# For each version: the limits, the usage, and the part of it that the kernel can reclaim.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", "(?:in)?active_file"),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def free_bytes(process: Path = _PROCESS) -> float:
    """The least room left under any memory limit, or infinity."""
    room = math.inf
    for folder in _folders(process, "memory"):
        for limit_names, usage_name, cached_names in _MEMORY_FILES:
            limit = min(_limit(_read(folder / name)) for name in limit_names)
            cached = re.findall(rf"^{cached_names} (\d+)$", _read(folder / "memory.stat"), re.M)
            used = int(_read(folder / usage_name) or 0) - sum(map(int, cached))
            room = min(room, limit - max(used, 0))
    return max(room, 0)


def cpu_quota(process: Path = _PROCESS) -> float:
    """How many CPUs' worth of time the process may use, or infinity."""
    cpus = math.inf
    for folder in _folders(process, "cpu"):
        quota, period = _read(folder / "cpu.max").split() or (
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        )
        cpus = min(cpus, _limit(quota) / int(period or 1))
    return cpus


def _folders(process: Path, controller: str) -> Iterator[Path]:
    """The process's group and all its ancestors that are mounted, since each one's limit binds."""
    groups = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for line in _read(process / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        # A container may see its own group as the mount's root, under the host's name for it.
        group = groups[kind]
        inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount_point, part) for part in (inner, *inner.parents))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _limit(text: str) -> float:
    """No limit is spelt "max" or "-1", or has no file."""
    return int(text) if text.isdigit() else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
