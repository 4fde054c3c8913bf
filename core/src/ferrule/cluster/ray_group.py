"""A worker group on a Ray cluster. Ray places and starts the workers, and carries no message."""

import logging
import os
import secrets
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ferrule.weights.source import ModelSource
from ferrule.worker.discovery import find_record
from ferrule.worker.protocol import WorkerConfig

from .ray_host import Host, connect, is_listening
from .worker_group import Member, ParallelSizes, placed

try:
    import ray
    from ray.exceptions import GetTimeoutError, RayError
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ImportError(
        "distributed_executor_backend='ray' needs Ray, the extra `ferrule[ray]`: "
        "`pip install ray` on every node, or leave the argument out to use this machine alone"
    ) from error

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS = 10
_START_SECONDS = 120  # of an actor
_PROBE_SECONDS = 0.5
_ANSWER_SECONDS = 2
_SECRET_BYTES = 32
# Ray's options for the two resources that it does not take by name.
_OWN_OPTIONS = ("num_cpus", "num_gpus")


class Fit(NamedTuple):
    device: str
    resource: str
    bundle_width: int
    largest_node_size: int


def check_cluster(device: str, sizes: ParallelSizes) -> Fit:
    """Raises if the cluster could not hold all replicas even if it were idle."""
    record = find_record(device)
    if not (resource := record.ray_resource):
        raise ValueError(
            f"the {record.name} backend names no Ray resource; leave "
            "distributed_executor_backend out to use this machine alone"
        )
    _join_cluster()
    node_sizes = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    return Fit(record.name, resource, sizes.bundle_width(node_sizes, resource), max(node_sizes))


class RayWorkerGroup:
    """A bundle of the placement group is a stage, or an equal part of one if no node holds it."""

    def __init__(self, config: WorkerConfig, sizes: ParallelSizes) -> None:
        device, resource, width, node_size = check_cluster(config.device, sizes)
        self.members: list[Member] = []
        self._hosts: list[Any] = []
        self._width = width
        self._nodes: list[tuple[str, int]] = []  # where each bundle's node listens
        if width < sizes.tensor_size:
            logger.warning(
                "The nodes cannot hold %d ranks each, so all-reduce will cross the network; "
                "tensor_parallel_size=%d with more pipeline stages would not",
                sizes.tensor_size,
                width,
            )
        option = f"num_{resource.lower()}s"
        demand = {option: width} if option in _OWN_OPTIONS else {"resources": {resource: width}}
        self._placement_group = ray.util.placement_group(
            [{resource: width}] * (sizes.num_ranks // width),
            "SPREAD" if option == "num_cpus" else "PACK",  # workers on one node share its cores
        )
        try:
            self._wait_for_room(sizes, resource)
            self._nodes = _nodes_of(self._placement_group)
            config = replace(config, device=device, source=_for_other_nodes(config.source))
            self._start(config, sizes, demand, node_size)
        except BaseException as error:
            for member in self.members:
                member.steps.close()
                member.lifeline.close()
            stopping = threading.Thread(target=self.stop, daemon=True)  # Ray's head may be gone
            stopping.start()
            stopping.join(_ANSWER_SECONDS)
            if isinstance(error, RayError | OSError):
                self._check_nodes()
                raise RuntimeError(
                    "the workers could not be started; every node needs this version of Ferrule, "
                    f"and must be reachable from this one ({error})"
                ) from error
            raise

    def describe_end(self, rank: int) -> str:
        host, index = divmod(rank, self._width)
        try:
            return ray.get(self._hosts[host].describe_end.remote(index), timeout=_ANSWER_SECONDS)
        except RayError:
            return "was lost with its Ray node or actor"

    def stop(self) -> None:
        if not ray.is_initialized():  # any call would start a new cluster
            return
        with suppress(RayError):
            stops = [host.stop.remote() for host in self._hosts]
            ray.wait(stops, num_returns=len(stops), timeout=_ANSWER_SECONDS)
            ray.util.remove_placement_group(self._placement_group)

    def _wait_for_room(self, sizes: ParallelSizes, resource: str) -> None:
        if not self._placement_group.wait(_PLACEMENT_SECONDS):
            free = ray.available_resources().get(resource, 0)
            raise RuntimeError(
                f"{sizes.num_ranks} ranks need as many of Ray's resource {resource!r}, "
                f"{self._width} to a node, and after {_PLACEMENT_SECONDS} s the cluster has "
                f"{free:g} of its {ray.cluster_resources().get(resource, 0):g} free; "
                "end the jobs that hold the rest, or add nodes"
            )

    def _start(
        self, config: WorkerConfig, sizes: ParallelSizes, demand: dict[str, Any], node_size: int
    ) -> None:
        width = self._width
        for bundle in range(sizes.num_ranks // width):
            strategy = PlacementGroupSchedulingStrategy(self._placement_group, bundle)
            options = {"num_cpus": 0, **demand, "scheduling_strategy": strategy}
            self._hosts.append(ray.remote(Host).options(**options).remote())
        first, *others = self._hosts
        listening = [first.listen.remote(True), *(host.listen.remote(False) for host in others)]
        doors = self._get(listening)
        config = replace(config, rendezvous=doors[0][2])
        num_bundles = Counter(address for address, _, _ in doors)

        for host, (address, port, _) in zip(self._hosts, doors, strict=True):
            keys = [secrets.token_bytes(_SECRET_BYTES) for _ in range(2 * width)]
            starting = host.start.remote(keys)
            ends = [connect(address, port, key) for key in keys]
            # The other replicas place themselves, and may all have come to this node.
            num_local = min(num_bundles[address] * width * sizes.num_replicas, node_size)
            for index, pid in enumerate(self._get(starting)):
                place = sizes.placement(len(self.members))
                place = replace(place, device_index=index, num_local_workers=num_local)
                whereabouts = f"process {pid} on {address}"
                self.members.append(
                    Member(placed(config, place), whereabouts, *ends[2 * index : 2 * index + 2])
                )

    def _get(self, answers: Any) -> Any:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            with suppress(GetTimeoutError):
                return ray.get(answers, timeout=_PROBE_SECONDS)
            self._check_nodes()
        raise TimeoutError(f"Ray's actors did not answer within {_START_SECONDS} s")

    def _check_nodes(self) -> None:
        """Until the workers have lifelines. Ray itself takes many seconds to miss a node."""
        for bundle, (address, port) in enumerate(self._nodes):
            if not is_listening(address, port):
                raise RuntimeError(
                    f"rank {bundle * self._width} (on {address}) was lost with its Ray node before "
                    f"it had started; check that node, and that this one can reach its port {port}"
                )


def _nodes_of(group: Any) -> list[tuple[str, int]]:
    nodes = {n["NodeID"]: (n["NodeManagerAddress"], n["NodeManagerPort"]) for n in ray.nodes()}
    ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return [nodes[ids[bundle]] for bundle in sorted(ids)]


def _for_other_nodes(source: ModelSource) -> ModelSource:
    """With absolute paths, and no token: the link is not encrypted, so each node uses its own."""
    is_relative = not source.commit and not source.name.startswith("~")
    name = os.path.abspath(source.name) if is_relative else source.name
    folder = source.download_dir and os.path.abspath(os.path.expanduser(source.download_dir))
    token = False if source.token is False else None
    return replace(source, name=name, download_dir=folder, token=token)


def _join_cluster() -> None:
    if ray.is_initialized():
        return
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address="auto", logging_level=logging.WARNING)
    except ConnectionError as error:
        raise RuntimeError(
            "no Ray cluster was found; start one with `ray start --head` or set RAY_ADDRESS, or "
            "leave distributed_executor_backend out to use this machine alone"
        ) from error
    if on_terminate is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray's own would not let a server drain
