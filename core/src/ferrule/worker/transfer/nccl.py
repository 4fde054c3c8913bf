"""A bare NCCL communicator, which is what vLLM's sender has. No `ProcessGroup` can join one."""

import ctypes
import pickletools
import time
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache, partial

import torch
from torch import Tensor

from .groups import connect, within
from .messages import Meeting

# PyTorch has loaded one of these, which is then found by its name.
_LIBRARIES = ("libnccl.so.2", "librccl.so.1")
_ID_KEY = "broadcast_from/0/0"
_UINT8, _FLOAT32, _SUM = 1, 7, 0
_POLL_SECONDS, _ABORT_SECONDS = 0.001, 5


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_SIGNATURES = {
    "ncclCommInitRank": (POINTER(c_void_p), c_int, _UniqueId, c_int),
    "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclBroadcast": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclCommAbort": (c_void_p,),
}


class NcclGroup:
    """Any thread may make and use it."""

    def __init__(self, meeting: Meeting, rank: int, device: torch.device) -> None:
        self.device, self._timeout = device, meeting.timeout
        self._store, self._communicator = connect(meeting), c_void_p()
        unique_id = _UniqueId.from_buffer_copy(unique_id_in(self._store.get(_ID_KEY)))
        self._call(
            "ncclCommInitRank", byref(self._communicator), meeting.world_size, unique_id, rank
        )
        self._stream = torch.get_device_module(device).Stream(device)
        try:  # the sender greets with a sum
            self._run(
                "ncclAllReduce", torch.zeros(1, dtype=torch.float32, device=device), _FLOAT32, _SUM
            )
        except BaseException:
            self.close()
            raise

    def receive(self, buffer: Tensor, source: int) -> None:
        self._run("ncclBroadcast", buffer, _UINT8, source)

    def close(self) -> None:
        """It also ends a kernel that waits for a dead trainer."""
        with suppress(TimeoutError, ConnectionError):
            within(_ABORT_SECONDS, partial(self._call, "ncclCommAbort", self._communicator))

    def _run(self, name: str, tensor: Tensor, dtype: int, argument: int) -> None:
        """A collective in place. NCCL would wait for a dead trainer, but its store does not."""
        torch.accelerator.synchronize(self.device)  # other streams may have had this memory
        address, deadline = tensor.data_ptr(), time.monotonic() + self._timeout
        arguments = tensor.numel(), dtype, argument, self._communicator, self._stream.cuda_stream
        within(self._timeout, partial(self._call, name, address, address, *arguments))
        while not self._stream.query():
            self._store.check([_ID_KEY])
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLL_SECONDS)

    def _call(self, name: str, *arguments: object) -> None:
        with torch.accelerator.device_index(self.device.index):
            if code := getattr(library(), name)(*arguments):
                raise ConnectionError(f"{name}: {library().ncclGetErrorString(code).decode()}")


@cache
def library() -> ctypes.CDLL:
    for file in _LIBRARIES:
        with suppress(OSError):
            loaded = ctypes.CDLL(file)
            for name, argument_types in _SIGNATURES.items():
                getattr(loaded, name).argtypes = argument_types
            loaded.ncclGetErrorString.restype = c_char_p
            return loaded
    raise ValueError(f"neither {' nor '.join(_LIBRARIES)} is found; use the backend 'gloo'")


def unique_id_in(pickled: bytes) -> bytes:
    """The sender pickles its id. That is searched as data, and never run."""
    size = ctypes.sizeof(_UniqueId)
    with suppress(ValueError):
        for _, argument, _ in pickletools.genops(pickled):
            if isinstance(argument, bytes) and len(argument) == size:
                return argument
    raise ValueError(f"the trainer's store has no NCCL id of {size} bytes under {_ID_KEY!r}")
