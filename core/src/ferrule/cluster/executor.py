"""An engine whose model is in other processes, one for each rank."""

import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ferrule.engine.channel import Channel, encode
from ferrule.engine.engine import Engine
from ferrule.engine.request import Update
from ferrule.worker.protocol import Step, StepResult

from .crew import Crew
from .interrupts import whole
from .messages import Collect, Execute, Order, Result, answering_rank, num_held_steps
from .supervisor import Supervisor

# Room for a large step, which would otherwise be left to a thread. The system may grant less.
_SEND_BUFFER_BYTES = 1 << 22


class RankExecutor:
    """Every rank gets every step, and one answers. After any fault, all calls raise."""

    def __init__(self, crew: Crew, timeout: float) -> None:
        self._timeout, self._pid = timeout, os.getpid()
        for member in crew.members:
            member.steps.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._channels = [Channel[Result](member.steps, Result) for member in crew.members]
        place = crew.members[0].config.options.placement
        self._answers = self._channels[answering_rank(place.tensor_size, place.num_stages)]
        self._results: deque[Result] = deque()
        self._num_sent = self._num_late_compilations = 0
        self._supervisor = Supervisor(crew, timeout, on_end=self._answers.hang_up)
        try:
            self.info = self._supervisor.load()
        except BaseException:
            self.close()
            raise
        self._num_held = num_held_steps(self.info)

    def execute(self, step: Step) -> Callable[[], StepResult]:
        self.check()
        self._broadcast(Execute(self._num_sent + 1, step))
        return partial(self._wait, self._num_sent)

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

    def _broadcast(self, order: Order) -> None:
        frame = encode(order)
        with whole(self._supervisor.stop):
            self._num_sent = max(self._num_sent, order.serial)
            for channel in self._channels:
                channel.send_frame(frame)

    def _wait(self, serial: int) -> StepResult:
        self.check()
        if serial + self._num_held > self._num_sent:
            self._broadcast(Collect(serial))
        while True:
            while self._results:
                answer = self._results.popleft()
                if answer.serial == serial:  # or else nobody waits for it, after an interrupt
                    self._num_late_compilations = answer.num_late_compilations
                    return answer.result
            self._receive()

    def _receive(self) -> None:
        if not self._answers.poll(self._timeout):
            self._supervisor.time_out()
        with whole(self._supervisor.stop), suppress(EOFError):
            self._results += self._answers.receive()
            return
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
