"""What Triton needs to build its launchers. The probes ask, so nothing here imports torch."""

import os
import shutil
import sysconfig
from pathlib import Path


def missing_tool() -> str | None:
    """What is missing, and how to get it."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    return missing_headers()


def missing_headers() -> str | None:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    folder = Path(sysconfig.get_path("include", scheme))
    if not (folder / "Python.h").is_file():
        return f"Triton needs Python.h, which is not in {folder}; install python3-dev"
    return None
