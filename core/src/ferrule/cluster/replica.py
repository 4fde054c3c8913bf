"""One replica, as the engine in front of it sees it."""

import logging
import select
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from ferrule.ipc.channel import Channel
from ferrule.scheduling.request import Request, Stats, Update
from ferrule.worker.protocol import WorkerInfo

from .engine_link import RequestSender
from .engine_messages import Event, Failure, Report, Steer, Steered

logger = logging.getLogger(__name__)


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class ReplicaProcess(Protocol):
    """An `Engine` in a process of its own, which may still be loading."""

    channel: Channel[Event]

    def wait_until_ready(self) -> WorkerInfo: ...

    def describe_end(self) -> str: ...

    def stop(self, *, at_once: bool = False) -> None: ...


class Replica:
    def __init__(self, index: int, process: ReplicaProcess, info: WorkerInfo) -> None:
        self.index = index
        self.process, self.info, self.channel = process, info, process.channel
        self.stats = Stats()
        self.num_requests = 0
        self.silence = 0.0
        """For how many seconds it has been waited for since its last word."""
        self.fault = ""
        """Why it is dead, if it is."""
        self.num_unanswered = 0
        self.answer: Steered | None = None
        """The latest. Any before it was to a question that an interrupt left."""
        self._sender = RequestSender()
        self._unsent: list[Request] = []

    def add(self, request: Request) -> None:
        """It waits for `flush`, so that prompts which come together can share their lists."""
        self._unsent.append(request)
        self.num_requests += 1

    def flush(self, vocabulary: list[bytes] | None) -> None:
        if self._unsent:
            requests, self._unsent = self._unsent, []
            for command in self._sender.commands(requests, vocabulary):
                self.channel.send(command)

    def ask(self, order: str, args: Sequence[Any]) -> None:
        self.channel.send(Steer("obey", {"order": order, "args": args}))
        self.num_unanswered += 1

    def read(self) -> list[Update]:
        try:
            events = self.channel.receive()
        except EOFError:
            self.fault = self.process.describe_end()
            return []
        self.silence = 0
        updates: list[Update] = []
        for event in events:
            match event:
                case Report():
                    updates += event.updates
                    self.stats = event.stats
                case Steered():
                    self.answer = event
                    self.num_unanswered -= 1
                case Failure(type_names, message, traceback):
                    logger.error("%s", traceback.rstrip())
                    self.fault = f"replica {self.index} failed ({type_names[0]}: {message})"
        return updates


def wait_for_all(processes: Sequence[ReplicaProcess]) -> list[Replica]:
    """Raises the first error as soon as it comes."""
    infos: dict[int, WorkerInfo] = {}
    while loading := [index for index in range(len(processes)) if index not in infos]:
        ready = readable((processes[index].channel for index in loading), None)
        for index in loading:
            if processes[index].channel.fileno() in ready:
                infos[index] = processes[index].wait_until_ready()
    return [Replica(index, process, infos[index]) for index, process in enumerate(processes)]


def readable(sources: Iterable[HasDescriptor], seconds: float | None) -> set[int]:
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(seconds and seconds * 1000)}
