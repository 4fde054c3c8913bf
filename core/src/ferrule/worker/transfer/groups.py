"""The group that a trainer and the workers share. No wait in it outlasts the meeting's timeout."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ferrule.backend.buffers import HOST

from .messages import Meeting

_Result = TypeVar("_Result")
_MARK = torch.tensor(list(b"\xffnever\x00received\xff"), dtype=torch.uint8, device=HOST)


class Group(Protocol):
    device: torch.device

    def receive(self, buffer: Tensor, source: int) -> None:
        """Fill these bytes with a broadcast. After an error, the group is of no more use."""

    def close(self) -> None: ...


class GlooGroup:
    """The trainer's side is a plain `ProcessGroupGloo` on its store."""

    device = HOST

    def __init__(self, meeting: Meeting, rank: int) -> None:
        gloo: Any = dist.ProcessGroupGloo  # its stub is incomplete
        options = gloo._Options()
        options._timeout = timedelta(seconds=meeting.timeout)
        options._devices = [gloo.create_device(_address_towards(meeting))]
        self._group = gloo(connect(meeting), rank, meeting.world_size, options)

    def receive(self, buffer: Tensor, source: int) -> None:
        """Gloo accepts a broadcast that is too short, which only a mark left at the end shows."""
        end = buffer[-len(_MARK) :]
        end.copy_(_MARK[: len(end)])
        self._group.broadcast(buffer, source).wait()
        if torch.equal(end, _MARK):
            raise ConnectionError(
                f"it sent fewer than the {len(buffer)} bytes that dtype_names, shapes and the "
                "packing come to"
            )

    def close(self) -> None:
        del self._group


def connect(meeting: Meeting) -> "dist.Store":
    timeout = timedelta(seconds=meeting.timeout)
    return dist.TCPStore(meeting.host, meeting.port, meeting.world_size, timeout=timeout)


def within(seconds: float, work: Callable[[], _Result]) -> _Result:
    """For a call that may never return. It is then left behind, in a thread of its own."""
    outcome = Future[_Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="ferrule-trainer", daemon=True).start()
    return outcome.result(seconds)


def _address_towards(meeting: Meeting) -> str:
    """Gloo listens on this alone, so on loopback for a trainer there. Nothing is sent."""
    family, kind, *_, address = socket.getaddrinfo(
        meeting.host, meeting.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
