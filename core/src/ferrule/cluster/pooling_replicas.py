"""Several engines of a pooling model behind the interface of one."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ferrule.scheduling.pooling import AnyPoolingEngine, Pooled
from ferrule.scheduling.request import Stats
from ferrule.worker.texts import Texts

from .engine_messages import Abort, AddTexts, Failure, PoolingReport
from .interrupts import whole
from .replica import HasDescriptor, ReplicaProcess, readable, wait_for_all

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


@dataclass(eq=False)
class _Replica:
    process: ReplicaProcess
    stats: Stats = field(default_factory=Stats)
    jobs: dict[str, Texts] = field(default_factory=dict)
    silence: float = 0.0
    """For how many seconds it has been waited for since its last word."""


class PoolingReplicas(AnyPoolingEngine):
    """A job goes to the replica with the fewest tokens to do, and to another if that one dies."""

    def __init__(self, start: Callable[[int], ReplicaProcess], count: int, timeout: float) -> None:
        self._pid, self._timeout, self._end = os.getpid(), timeout, ""
        self._replicas: list[_Replica] = []
        self._alive: list[_Replica] = []
        self._alarms: list[HasDescriptor] = []
        try:
            self._replicas += (_Replica(start(index)) for index in range(count))
            infos = [each.info for each in wait_for_all([x.process for x in self._replicas])]
        except BaseException:
            self.close()
            raise
        self._alive += self._replicas
        self.info = replace(infos[0], max_num_seqs=sum(info.max_num_seqs for info in infos))

    @property
    def has_unfinished(self) -> bool:
        return any(replica.jobs for replica in self._alive)

    def wake_for(self, source: HasDescriptor) -> None:
        """`pool` returns as soon as this can be read, so that a new job waits for no step."""
        self._alarms.append(source)

    def add_texts(self, job_id: str, texts: Texts) -> None:
        self._check_alive()
        replica = min(self._alive, key=lambda x: sum(len(t.token_ids) for t in x.jobs.values()))
        with whole(self._stop):
            replica.jobs[job_id] = texts
            replica.process.channel.send(AddTexts(job_id, texts))

    def abort(self, request_id: str, index: int | None = None) -> None:
        with whole(self._stop):
            for replica in self._alive:
                if replica.jobs.pop(request_id, None) is not None:
                    replica.process.channel.send(Abort([(request_id, None)]))

    def pool(self) -> list[Pooled]:
        """Waits a while for any replica's news, and gives all that has come."""
        self._check_alive()
        began, seconds = time.monotonic(), _POLL_SECONDS * self.has_unfinished
        ready = readable([*(x.process.channel for x in self._alive), *self._alarms], seconds)
        waited = min(time.monotonic() - began, seconds)  # more, if we were suspended too
        results: list[Pooled] = []
        with whole(self._stop):
            faults = {}
            for replica in self._alive:
                replica.silence += waited * bool(replica.jobs)
                if replica.process.channel.fileno() in ready:
                    faults[replica] = self._read(replica, results)
                elif replica.silence > self._timeout:
                    limit = f"distributed_timeout_seconds={self._timeout:g}"
                    faults[replica] = f"a replica stopped responding for {limit}"
            orphans = [job for x, fault in faults.items() if fault for job in self._bury(x, fault)]
        self._check_alive()
        for job in orphans:
            self.add_texts(*job)
        return results

    def clear(self) -> None:
        if os.getpid() == self._pid:
            for job_id in [job_id for replica in self._alive for job_id in replica.jobs]:
                self.abort(job_id)

    def stats(self) -> Stats:
        return Stats.total([replica.stats for replica in self._replicas])

    def close(self) -> None:
        if os.getpid() == self._pid:  # or else a fork is exiting, and they are not its to end
            self._stop("the engine was shut down")

    def _read(self, replica: _Replica, results: list[Pooled]) -> str:
        """Returns why it is dead, if it is."""
        try:
            events = replica.process.channel.receive()
        except EOFError:
            return replica.process.describe_end()
        replica.silence = 0
        for event in events:
            match event:
                case PoolingReport(finished, stats):
                    replica.stats = stats
                    results += (x for x in finished if replica.jobs.pop(x.job_id, None))
                case Failure(type_names, message, traceback):
                    logger.error("%s", traceback.rstrip())
                    return f"a replica failed ({type_names[0]}: {message})"
        return ""

    def _bury(self, replica: _Replica, fault: str) -> list[tuple[str, Texts]]:
        self._alive.remove(replica)
        logger.error("%s; %d of %d left", fault, len(self._alive), len(self._replicas))
        self._end = f"no replica is left; {fault}"
        replica.stats = replace(replica.stats, num_running=0, num_waiting=0)
        replica.process.stop(at_once=True)
        replica.process.channel.close()
        return list(replica.jobs.items())

    def _check_alive(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("this engine belongs to the process that made it; make a new one")
        if not self._alive:
            raise RuntimeError(self._end)

    def _stop(self, reason: str) -> None:
        self._end = reason
        self._alive.clear()
        for replica in self._replicas:
            replica.process.channel.close()
        for replica in self._replicas:
            replica.process.stop()
