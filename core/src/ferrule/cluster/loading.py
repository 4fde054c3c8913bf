"""Loading a worker in this process."""

import os
import pkgutil
from contextlib import suppress
from typing import TYPE_CHECKING

from ferrule._garbage import importing_torch
from ferrule.backend.host import num_host_cores
from ferrule.worker.discovery import discover
from ferrule.worker.protocol import WorkerConfig

if TYPE_CHECKING:
    from ferrule.worker.worker import Worker


def load_worker(config: WorkerConfig) -> "Worker":
    return import_worker(config)(config)


def import_worker(config: WorkerConfig) -> "type[Worker]":
    if (num_workers := config.options.placement.num_local_workers) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(num_host_cores() // num_workers, 1)))
    worker = _plain_worker()  # imports torch, which reads that variable
    return _extended(worker, config.extension) if config.extension else worker


def import_backend(device: str) -> None:
    """With all that its worker needs, such as torch and a compiler."""
    _plain_worker()
    usable = (each.record for each in discover() if each.record and device in ("auto", each.name))
    if record := next(usable, None):
        with suppress(Exception):  # the worker will meet the same fault, and report it
            pkgutil.resolve_name(record.factory)


def _plain_worker() -> "type[Worker]":
    with importing_torch():
        from ferrule.worker.worker import Worker
    return Worker


def _extended(worker: "type[Worker]", name: str) -> "type[Worker]":
    try:
        extension = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"worker_extension_cls={name!r} cannot be imported: {error}") from error
    if not isinstance(extension, type):
        raise ValueError(f"worker_extension_cls={name!r} is no class; name one, as module.Class")
    if taken := [x for x in dir(extension) if not x.startswith("__") and hasattr(worker, x)]:
        raise ValueError(f"{name}.{taken[0]} would hide the worker's own; give it another name")
    return type(worker.__name__, (worker, extension), {})
