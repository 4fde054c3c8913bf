"""An engine in each of the processes that torchrun, or a launcher like it, has started.

With several ranks, each process schedules for itself. They agree, as long as they get the same
calls, because nothing in an engine then depends on time.
"""

import os
import zlib
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ferrule.api.engine_args import EngineArgs, asked_drafts
from ferrule.backend import Placement
from ferrule.ipc.channel import encode
from ferrule.scheduling.engine import Engine
from ferrule.text.checks import InputError
from ferrule.worker.protocol import LAUNCHED, DeferredSampling, Step, StepResult, WorkerConfig

from .loading import load_worker
from .worker_group import placed

if TYPE_CHECKING:
    from ferrule.worker.worker import Worker

_OPTION = "distributed_executor_backend"


def launched_placement(args: EngineArgs) -> Placement:
    """Each run of `tensor_parallel_size` processes holds one model."""
    size = args.tensor_parallel_size
    rank, world_size, local_rank = map(_variable, ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    for name, is_refused in {
        "pipeline_parallel_size": args.pipeline_parallel_size > 1,
        "data_parallel_size": args.data_parallel_size > 1,
        "speculative_config": size > 1 and asked_drafts(args),
    }.items():
        if is_refused:
            raise InputError(f"'external_launcher' cannot take this {name}; leave it out", name)
    if world_size % size:
        raise InputError(
            f"tensor_parallel_size={size} must divide the launcher's WORLD_SIZE={world_size}",
            "tensor_parallel_size",
        )
    return Placement(
        tensor_rank=rank % size,
        tensor_size=size,
        device_index=local_rank,
        num_local_workers=int(os.environ.get("LOCAL_WORLD_SIZE", world_size)),
    )


def start_in_lockstep(args: EngineArgs, config: WorkerConfig, **policy: Any) -> Engine:
    worker = load_worker(replace(placed(config, launched_placement(args)), rendezvous=LAUNCHED))
    executor: Any = _Lockstep(worker, args.tensor_parallel_size, args.distributed_timeout_seconds)
    return Engine(executor, waits_for_grammars=True, **policy)


class _Lockstep:
    """A worker that runs no step before its peers have come up with the very same."""

    def __init__(self, worker: "Worker", num_ranks: int, timeout: float) -> None:
        from ferrule.worker.ranks import Peers  # imports torch

        self._worker, self._timeout = worker, timeout
        self._peers = Peers(num_ranks, timedelta(seconds=timeout))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)

    def execute(self, step: Step) -> Callable[[], StepResult]:
        return self._worker.execute(self._agreed(step))

    def defer(self, step: Step) -> DeferredSampling:
        return self._worker.defer(self._agreed(step))

    def _agreed(self, step: Step) -> Step:
        way_out = "under 'external_launcher', make the same calls, with one seed, on each of them"
        try:
            digests = self._peers.gather([zlib.crc32(encode(step))])
        except RuntimeError as error:
            raise RuntimeError(
                f"a rank has ended, or took no step in {self._timeout:g} s; {way_out}"
            ) from error
        if digests.count(digests[0]) < len(digests):
            raise RuntimeError(f"the ranks were given different requests; {way_out}")
        return step


def _variable(name: str) -> int:
    if not (value := os.environ.get(name, "")).isdecimal():
        raise InputError(
            f"'external_launcher' needs a number in the variable {name}, which has {value!r:.40}; "
            f"start the program with torchrun, or leave {_OPTION} out",
            _OPTION,
        )
    return int(value)
