"""Loading a worker in this process."""

import gc
import os
from typing import TYPE_CHECKING

from ferrule.backend.host import num_host_cores
from ferrule.worker.protocol import WorkerConfig

if TYPE_CHECKING:
    from ferrule.worker.worker import Worker


def load_worker(config: WorkerConfig) -> "Worker":
    return import_worker(config)(config)


def import_worker(config: WorkerConfig) -> "type[Worker]":
    if (num_workers := config.options.placement.num_local_workers) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(num_host_cores() // num_workers, 1)))
    was_collecting = gc.isenabled()
    gc.disable()  # the import makes next to no garbage, and a sixth of its time would go to looking
    try:
        from ferrule.worker.worker import Worker  # imports torch, which reads that variable
    finally:
        if was_collecting:
            gc.enable()
    return Worker
