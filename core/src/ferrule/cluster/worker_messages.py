"""What the engine and a worker's process say to each other, over two sockets.

One carries steps and results. The other is the lifeline, which a thread at each end attends to
whatever the step loop is doing.
"""

from typing import Any

import msgspec

from ferrule.worker.phases import Phase
from ferrule.worker.protocol import Bias, Step, StepResult, WorkerConfig, WorkerInfo
from ferrule.worker.texts import Floats, Texts

from .engine_messages import Failure, Ready

PULSE_SECONDS = 0.25


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Execute(_Message):
    serial: int
    step: Step


class Defer(_Message):
    serial: int
    step: Step


class Sample(_Message):
    """The biases of the step whose sampling is deferred."""

    serial: int
    biases: list[Bias]


class Pool(_Message):
    """The step of a pooling model."""

    serial: int
    texts: Texts


class Collect(_Message):
    """The engine waits for this step, and will send no other meanwhile."""

    serial: int


class Result(_Message):
    serial: int
    result: StepResult
    num_late_compilations: int


class PoolResult(Result):
    result: Floats  # type: ignore[assignment]


class Call(_Message):
    """Of a worker's method. Every rank answers."""

    serial: int
    method: str
    args: list[Any]
    kwargs: dict[str, Any]


class Return(_Message):
    serial: int
    value: Any
    failure: Failure | None = None


class Load(_Message):
    config: WorkerConfig
    log_level: int


class Pulse(_Message):
    phase: Phase = Phase.BEFORE
    stall: str = ""
    """Where a rank that warms up has waited since its last pulse."""


class Log(_Message):
    logger: str
    level: int
    text: str


Order = Execute | Defer | Sample | Pool | Collect | Call
Answer = Result | PoolResult | Return
News = Ready | Pulse | Log | Failure


def answering_rank(tensor_size: int, num_stages: int) -> int:
    """The one that sends results: the first of the last stage."""
    return tensor_size * (num_stages - 1)


def num_steps_ahead(info: WorkerInfo) -> int:
    """How many steps a worker leaves running until the next comes, or `Collect`.

    A pipeline's overlap is among its stages, not within one.
    """
    return info.overlap if info.num_stages == 1 else 0
