"""Loading a worker in this process."""

import os
import pkgutil
from typing import TYPE_CHECKING

from ferrule._garbage import importing_torch
from ferrule.backend.host import num_host_cores
from ferrule.worker.protocol import WorkerConfig

if TYPE_CHECKING:
    from ferrule.worker.worker import Worker


def load_worker(config: WorkerConfig) -> "Worker":
    return import_worker(config)(config)


def import_worker(config: WorkerConfig) -> "type[Worker]":
    if (num_workers := config.options.placement.num_local_workers) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(num_host_cores() // num_workers, 1)))
    with importing_torch():
        from ferrule.worker.worker import Worker  # imports torch, which reads that variable
    return _extended(Worker, config.extension) if config.extension else Worker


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
