"""The worker processes of one replica, and starting them on this machine."""

import os
import socket
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import psutil

from ferrule.backend.setup import Placement
from ferrule.ipc.processes import Process, describe_end, start_module
from ferrule.worker.protocol import WorkerConfig

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_MAIN_MODULE = "ferrule.cluster.worker_main"
_LEAST_WORKER_BYTES = 2**28  # torch, with no model


@dataclass(frozen=True, kw_only=True)
class ParallelSizes:
    """The sizes of an engine, and which of its replicas is meant."""

    tensor_size: int = 1
    num_stages: int = 1
    num_replicas: int = 1
    replica: int = 0

    def __str__(self) -> str:
        return (
            f"tensor_parallel_size={self.tensor_size}, pipeline_parallel_size={self.num_stages} "
            f"and data_parallel_size={self.num_replicas}"
        )

    @property
    def num_ranks(self) -> int:
        return self.tensor_size * self.num_stages

    @property
    def num_workers(self) -> int:
        return self.num_ranks * self.num_replicas

    def placement(self, rank: int) -> Placement:
        """With every replica on one machine."""
        stage, tensor_rank = divmod(rank, self.tensor_size)
        return Placement(
            tensor_rank=tensor_rank,
            tensor_size=self.tensor_size,
            stage=stage,
            num_stages=self.num_stages,
            device_index=self.replica * self.num_ranks + rank if self.num_workers > 1 else None,
            num_local_workers=self.num_workers,
        )

    def check_fits_here(self) -> None:
        """Only a started worker knows the model's limits, and too many would exhaust memory."""
        if self.num_workers == 1:
            return
        if not sys.platform.startswith("linux"):
            raise ValueError(f"{self} need Linux, and this is {sys.platform}; set all three to 1")
        if self.num_workers > (most := psutil.virtual_memory().total // _LEAST_WORKER_BYTES):
            raise ValueError(
                f"{self} need {self.num_workers} processes, and this machine's memory holds at "
                f"most {most}; lower those sizes, or pass distributed_executor_backend='ray'"
            )

    def bundle_width(self, node_sizes: Sequence[int], resource: str) -> int:
        """The most ranks of a stage that can stay together, on nodes with so many devices."""
        for width in range(min(self.tensor_size, max(node_sizes, default=0)), 0, -1):
            room = sum(size // width * width for size in node_sizes)
            if self.tensor_size % width == 0 and room >= self.num_workers:
                return width
        raise ValueError(
            f"{self} need {self.num_workers} of Ray's resource {resource!r}, and the cluster has "
            f"{sum(node_sizes)} (by node: {', '.join(map(str, node_sizes))}); add nodes, or lower "
            "those sizes"
        )


class Member(NamedTuple):
    """A process that waits to be told its `config`."""

    config: WorkerConfig
    whereabouts: str
    steps: socket.socket
    lifeline: socket.socket


class WorkerGroup(Protocol):
    @property
    def members(self) -> Sequence[Member]:
        """By rank."""

    def describe_end(self, rank: int) -> str: ...

    def stop(self) -> None:
        """Once it returns, the devices' memory is free."""


class LocalWorkerGroup:
    """Its ranks meet in a file with no name, and then listen on loopback alone."""

    def __init__(self, config: WorkerConfig, sizes: ParallelSizes) -> None:
        self.members: list[Member] = []
        self._processes: list[Process] = []
        try:
            with tempfile.TemporaryFile() as store:
                config = replace(config, rendezvous=f"file:///proc/self/fd/{store.fileno()}")
                for rank in range(sizes.num_ranks):
                    self._start(placed(config, sizes.placement(rank)), store.fileno())
        except BaseException:
            self.stop()
            raise

    def describe_end(self, rank: int) -> str:
        return describe_end(self._processes[rank])

    def stop(self) -> None:
        stop_workers(self._processes)

    def _start(self, config: WorkerConfig, store: int) -> None:
        (steps, far_steps), (lifeline, far_lifeline) = socket.socketpair(), socket.socketpair()
        loopback = dict.fromkeys(INTERFACE_VARIABLES, "lo")
        self._processes.append(process := start_worker(far_steps, far_lifeline, [store], loopback))
        self.members.append(Member(config, f"process {process.pid}", steps, lifeline))


def placed(config: WorkerConfig, placement: Placement) -> WorkerConfig:
    return replace(
        config,
        options=replace(config.options, placement=placement),
        show_progress=config.show_progress and placement.rank == 0,
    )


def start_worker(
    steps: socket.socket, lifeline: socket.socket, shared: Iterable[int], env: Mapping[str, str]
) -> Process:
    """It takes the two sockets over, and inherits the `shared` descriptors."""
    with steps, lifeline:
        ends = steps.fileno(), lifeline.fileno()
        return start_module(_MAIN_MODULE, *ends, os.getpid(), descriptors=[*ends, *shared], env=env)


def stop_workers(processes: Sequence[Process]) -> None:
    """A worker has nothing to save, and may be stuck in a collective."""
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
