"""An engine whose model is in other processes, one for each rank."""

import itertools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from ferrule.ipc.channel import Channel, encode
from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Update
from ferrule.worker.protocol import Bias, DeferredSampling, Step, StepResult

from .broadcast import Broadcaster
from .supervisor import Supervisor
from .worker_group import WorkerGroup
from .worker_messages import (
    Answer,
    Call,
    Collect,
    Defer,
    Execute,
    Result,
    Return,
    Sample,
    answering_rank,
    num_steps_ahead,
)

_Work = TypeVar("_Work")

# Room for a large step, which would otherwise be left to a thread. The system may grant less.
_SEND_BUFFER_BYTES = 1 << 22


class RankExecutor:
    """Every rank gets every step, and one answers. After any fault, all calls raise."""

    def __init__(self, group: WorkerGroup, timeout: float) -> None:
        self._timeout, self._pid = timeout, os.getpid()
        for member in group.members:
            member.steps.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._channels = [Channel[Answer](member.steps, Answer) for member in group.members]
        place = group.members[0].config.options.placement
        self._answers = self._channels[answering_rank(place.tensor_size, place.num_stages)]
        self._serials = itertools.count(1)  # an interrupt may skip one
        self._last_sent = self._num_late_compilations = 0
        self._supervisor = Supervisor(group, timeout, on_end=self._answers.hang_up)
        self._ranks = Broadcaster(self._channels, self._supervisor.stop)
        try:
            self.info = self._supervisor.load()
        except BaseException:
            self.close()
            raise
        self._num_ahead = num_steps_ahead(self.info)

    def execute(self, step: Step) -> Callable[[], StepResult]:
        return partial(self._wait, self._start(Execute, step))

    def defer(self, step: Step) -> DeferredSampling:
        serial = self._start(Defer, step)

        def sample(biases: list[Bias]) -> Callable[[], StepResult]:
            self._ranks.send(encode(Sample(serial, biases)))
            return partial(self._wait, serial)

        return sample

    def call(
        self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], timeout: float | None
    ) -> list[Any]:
        self.check()
        serial = next(self._serials)
        self._ranks.send(encode(Call(serial, method, list(args), dict(kwargs))))
        returns = [
            cast(Return, self._receive(channel, serial, timeout or self._timeout))
            for channel in self._channels
        ]
        if failure := next((each.failure for each in returns if each.failure), None):
            raise failure.as_error()
        return [each.value for each in returns]

    def num_late_compilations(self) -> int:
        return self._num_late_compilations

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("this engine belongs to the process that made it; make a new one")
        self._supervisor.check()

    def close(self) -> None:
        if os.getpid() == self._pid:  # or else a fork is exiting, and they are not its to end
            self._supervisor.stop("the engine was shut down")
            for channel in self._channels:
                channel.close()

    def _start(self, order: Callable[[int, _Work], object], step: _Work) -> int:
        self.check()
        serial = next(self._serials)
        self._ranks.send(encode(order(serial, step)))
        if not isinstance(step, Step) or step.graph == "model":
            self._last_sent = serial
        return serial

    def _wait(self, serial: int) -> StepResult:
        self.check()
        if serial + self._num_ahead > self._last_sent:
            self._ranks.send(encode(Collect(serial)))
        answer = self._receive(self._answers, serial, self._timeout)
        assert isinstance(answer, Result)
        self._num_late_compilations = answer.num_late_compilations
        return answer.result

    def _receive(self, channel: Channel[Answer], serial: int, timeout: float) -> Answer:
        """Answers are waited for in order, so an earlier one is one that an interrupt left."""
        try:
            while True:
                answer = channel.receive_one(timeout) or self._supervisor.time_out()
                if answer.serial == serial:
                    return answer
        except EOFError:
            self._supervisor.raise_verdict()


class RankEngine(Engine):
    def __init__(self, executor: RankExecutor, **policy: Any) -> None:
        super().__init__(executor, **policy)
        self._ranks = executor

    def step(self) -> list[Update]:
        updates = super().step()
        if not updates:
            self._ranks.check()
        return updates

    def close(self) -> None:
        self._ranks.close()  # first, so that no step in flight is waited for
        super().close()
