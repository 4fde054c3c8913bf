"""`ferrule doctor`: a report to paste into a bug report.

It prints only what is listed here, never the environment as a whole, and no host name, user name
or install URL.
"""

import argparse
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from typing import Any

import psutil

from ferrule import __version__
from ferrule.backend import API_VERSION
from ferrule.worker.discovery import HOW_TO_INSTALL, discover

from .backends import format_backends
from .table import format_table

# Settings whose values are numbers, switches and device lists.
_SHOWN = re.compile(
    r"FERRULE_(LOGGING_LEVEL|CPU_ISA|CPU_THREADS)"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|HABANA_VISIBLE_MODULES|ZE_AFFINITY_MASK|PJRT_DEVICE"
    r"|HSA_OVERRIDE_GFX_VERSION|PT_HPU_LAZY_MODE|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|TRITON_INTERPRET"
    r"|VLLM_(PROMPT|DECODE)_(BS|QUERY|SEQ|CTX|BLOCK)_BUCKET_(MIN|STEP|MAX)"
    r"|VLLM_(BUCKETING_STRATEGY|GRAPH_RESERVED_MEM|GRAPH_PROMPT_RATIO|SKIP_WARMUP)"
    r"|VLLM_(EXPONENTIAL_BUCKETING|PROMPT_USE_FUSEDSDPA|FP32_SOFTMAX)|TPU_ACCELERATOR_TYPE"
    r"|JAX_PLATFORMS|OMP_NUM_THREADS|HF_HUB_OFFLINE"
)
# Of these, only that they are set.
_NOTED = ("HF_TOKEN", "HF_HOME", "HF_ENDPOINT", "HTTPS_PROXY", "https_proxy", "LD_PRELOAD")

# They come with a vendor's build of PyTorch, so no package requires them.
_VENDOR_PACKAGES = re.compile(
    r"(pytorch-)?triton(-\w+)?|habana-torch-plugin|jaxlib|libtpu|onnxruntime(-\w+)?"
)

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_MIN_SECRET_LEN = 6  # shorter values, such as "1" or "false", are switches


def add_commands(commands: Any) -> None:
    summary = "print versions, devices and each backend's state, for a bug report"
    commands.add_parser("doctor", help=summary, description=summary).set_defaults(run=_run)


def _run(_: argparse.Namespace) -> int:
    backends = [replace(c, reason=scrub(c.reason)) for c in discover()]
    print(
        format_table(("System", ""), list(system())),
        format_table(("Package", "Version"), versions()),
        format_backends(backends) if backends else f"No backend is installed; {HOW_TO_INSTALL}",
        format_table(("Variable", "Value"), list(_variables()) or [("none that matter", "")]),
        sep="\n\n",
    )
    return 0


def system() -> Iterator[tuple[str, str]]:
    memory = psutil.virtual_memory()
    yield "Ferrule", f"{__version__}, backend API {API_VERSION}"
    yield "Python", f"{platform.python_implementation()} {platform.python_version()}"
    yield "OS", " ".join((platform.system(), platform.release(), *platform.libc_ver())).strip()
    yield "Processor", f"{platform.machine()}, {os.cpu_count()} threads"
    yield "Memory", f"{memory.total / 2**30:.1f} GiB, {memory.available / 2**30:.1f} available"
    yield "PyTorch", _torch()


def _torch() -> str:
    try:
        import torch

        kind = torch.accelerator.current_accelerator()
        found = f"{torch.accelerator.device_count()} {kind} devices" if kind else "no accelerator"
    except Exception as error:  # a broken install is what this command is for
        return scrub(f"broken: {type(error).__name__}: {error}")
    return f"{torch.__version__}, {found}"


def versions() -> list[tuple[str, str]]:
    return [(name, _version(name)) for name in _packages()]


def _packages() -> list[str]:
    """The core, the backends, all that they require, and those of their extras that are here."""
    points = metadata.entry_points(group="ferrule.backends")
    owners = [*metadata.distributions(name="ferrule"), *(p.dist for p in points if p.dist)]
    names = {owner.name for owner in owners}
    for requirement in (line for owner in owners for line in owner.requires or []):
        name = re.split(r"[^\w.-]", requirement)[0]  # the rest may be a private URL
        if ";" not in requirement or any(metadata.distributions(name=name)):
            names.add(name)
    installed = (_canonical(each.name or "") for each in metadata.distributions())
    return sorted({*map(_canonical, names), *filter(_VENDOR_PACKAGES.fullmatch, installed)})


def _canonical(name: str) -> str:
    return re.sub("[_.]", "-", name.lower())


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def _variables() -> Iterator[tuple[str, str]]:
    for name, value in sorted(os.environ.items()):
        if _SHOWN.fullmatch(name):
            yield name, scrub(value) or "(empty)"
        elif name in _NOTED:
            yield name, "(set)"


def scrub(text: str) -> str:
    """For words that others wrote, such as a plugin's error, which may quote anything."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LEN:
            text = text.replace(secret, "(hidden)")
    text = re.sub(r"\b[a-z][a-z0-9+]*://\S+|\bhf_[A-Za-z0-9]{20,}", "(hidden)", text)
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(rf"{re.escape(home)}\b", "~", text)
    return " ".join(text.split())
