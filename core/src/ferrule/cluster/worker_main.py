"""A worker's process: `python -m ferrule.cluster.worker_main STEPS_FD LIFELINE_FD PARENT_PID`."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, cast

from ferrule.ipc.channel import Channel
from ferrule.ipc.processes import keep_from_forks
from ferrule.worker.phases import Phase, enter, phase
from ferrule.worker.protocol import ControlledExecutor, DeferringExecutor, Executor
from ferrule.worker.texts import PoolingExecutor

from .engine_messages import Failure, Ready
from .loading import load_worker
from .pooling import load_pooling_worker
from .stalls import StallWatch
from .worker_messages import (
    PULSE_SECONDS,
    Call,
    Collect,
    Defer,
    Execute,
    Load,
    Log,
    Order,
    Pool,
    PoolResult,
    Pulse,
    Result,
    Return,
    Sample,
    answering_rank,
    num_steps_ahead,
)


def main() -> None:
    steps_fd, lifeline_fd, parent_pid = map(int, sys.argv[1:])
    # A supervisor may signal every process of a service, and the engine needs this one to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    steps = Channel[Order](keep_from_forks(socket.socket(fileno=steps_fd)), Order)
    lifeline = Channel[Load](keep_from_forks(socket.socket(fileno=lifeline_fd)), Load)
    try:
        (load,) = lifeline.receive(wait=True)
    except EOFError:
        return
    keeper = threading.Thread(target=_keep, args=[lifeline, parent_pid])
    keeper.start()
    _forward_logs(lifeline, load.log_level)
    place = load.config.options.placement
    try:
        worker: Any = (load_pooling_worker if load.config.pooling else load_worker)(load.config)
        gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
        enter(Phase.READY)
        lifeline.send(Ready(worker.info))
        _serve(worker, steps, place.rank == answering_rank(place.tensor_size, place.num_stages))
    except BaseException as error:
        lifeline.send(Failure.of(error))
    keeper.join()  # while this process lives, its peers have no lost connection to report


def _serve(worker: Executor, steps: Channel[Order], answers: bool) -> NoReturn:
    """Starts steps and waits for them in the order that an engine in this process would."""
    running: deque[tuple[int, Callable[[], Any]]] = deque()
    num_ahead, answer = num_steps_ahead(worker.info), PoolResult if worker.info.pooling else Result
    while True:
        for order in steps.receive(wait=True):
            if isinstance(order, Execute):
                wait = worker.execute(order.step)
                if not order.step.handover:  # hundreds may come in a row, with nobody reading
                    running.append((order.serial, wait))
                if order.step.graph != "model":  # it leads up to one, so nothing more is due
                    continue
            elif isinstance(order, Pool):
                running.append((order.serial, cast(PoolingExecutor, worker).pool(order.texts)))
            elif isinstance(order, Defer):
                sample = cast(DeferringExecutor, worker).defer(order.step)
            elif isinstance(order, Sample):
                running.append((order.serial, sample(order.biases)))
            elif isinstance(order, Call):
                _answer(cast(ControlledExecutor, worker), order, steps)
            due = order.serial - (0 if isinstance(order, Collect) else num_ahead)
            while running and running[0][0] <= due:
                serial, wait = running.popleft()
                result = wait()
                if answers:
                    steps.send(answer(serial, result, worker.num_late_compilations()))


def _answer(worker: ControlledExecutor, call: Call, steps: Channel[Order]) -> None:
    try:
        (value,) = worker.call(call.method, call.args, call.kwargs, None)
        steps.send(Return(call.serial, value))
    except Exception as error:
        steps.send(Return(call.serial, None, Failure.of(error)))


def _keep(lifeline: Channel[Load], parent_pid: int) -> NoReturn:
    """Ends the process once the engine hangs up, or the parent is gone."""
    watch = StallWatch(threading.main_thread())
    while not lifeline.poll(PULSE_SECONDS) and os.getppid() == parent_pid:
        lifeline.send(Pulse(phase(), watch.stall() if phase() == Phase.WARMING_UP else ""))
    os._exit(1)


def _forward_logs(lifeline: Channel[Load], level: int) -> None:
    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.name.startswith("ferrule") or record.levelno >= logging.WARNING:
                text = self.format(record).encode(errors="backslashreplace").decode()
                lifeline.send(Log(record.name, record.levelno, text))

    logging.basicConfig(level=level, format="%(message)s", handlers=[Forward()])


if __name__ == "__main__":
    main()
