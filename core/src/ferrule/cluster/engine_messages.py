"""What a front end and the engine's process say to each other."""

import builtins
import traceback
from contextlib import suppress
from typing import Any, Self

import msgspec

from ferrule.scheduling.control import Status
from ferrule.scheduling.pooling import Pooled
from ferrule.scheduling.request import Request, Stats, Update
from ferrule.weights.adapter import Piece
from ferrule.worker.protocol import WorkerInfo
from ferrule.worker.texts import Texts


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    engine_args: dict[str, Any]
    log_level: int


class Add(_Message):
    requests: list[Request]
    """Each has passed `check_fit`, and has an id that was never used before."""
    like: dict[int, int]
    """The places of those that come without lists and grammar, and of the one that has them."""


class AddTexts(_Message):
    """A job for a pooling model, under an id that was never used before."""

    job_id: str
    texts: Texts


class AddPiece(_Message):
    """Of an adapter that a later `Add` names."""

    digest: bytes
    index: int
    piece: Piece


class DropAdapter(_Message):
    digest: bytes


class Abort(_Message):
    samples: list[tuple[str, int | None]]
    """A request's id, and one sample's index or None for all."""


class ResetPrefixCache(_Message):
    pass


class Steer(_Message):
    """A call of a method of `Control`."""

    action: str
    arguments: dict[str, Any]


class Ready(_Message):
    info: WorkerInfo


class Report(_Message):
    """One step's news."""

    updates: list[Update]
    stats: Stats
    time: float
    """By `time.monotonic`, which all processes of a machine share."""


class PoolingReport(_Message):
    finished: list[Pooled]
    stats: Stats


class PrefixCacheReset(_Message):
    is_done: bool


class Failure(_Message):
    """The engine's last message. It names built-in types, so reading it imports nothing."""

    type_names: list[str]
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        names = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"]
        texts = str(error) or type(error).__name__, "".join(traceback.format_exception(error))
        return cls(names, *(text.encode(errors="backslashreplace").decode() for text in texts))

    def as_error(self) -> Exception:
        """Of the nearest built-in type that can be made from a message alone."""
        error: Exception = RuntimeError(self.message)
        for name in self.type_names:
            with suppress(TypeError):
                if issubclass(kind := getattr(builtins, name, RuntimeError), Exception):
                    error = kind(self.message)
                    break
        error.add_note(f"In the engine's process:\n{self.traceback}")
        return error


class Steered(_Message):
    status: Status
    value: Any
    failure: Failure | None = None


Command = Start | Add | AddTexts | AddPiece | DropAdapter | Abort | ResetPrefixCache | Steer
Event = Ready | Report | PoolingReport | PrefixCacheReset | Steered | Failure
