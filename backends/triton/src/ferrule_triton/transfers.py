"""Copies that the host does not wait for, through rings of pinned buffers."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import HostPages, Setup, Transfers

from .chip import power_of_two


class _Pinned:
    """A page-locked buffer of 32-bit words that grows when it must."""

    def __init__(self) -> None:
        self._words = torch.empty(0, dtype=torch.int32, device="cpu")

    def take(self, size: int) -> Tensor:
        if size > len(self._words):
            room = power_of_two(size)
            self._words = torch.empty(room, dtype=torch.int32, device="cpu", pin_memory=True)
        return self._words[:size]


class Landing:
    """Where uploads arrive on the device.

    The stream orders each after the program before it, so one buffer serves them all, and graphs
    read it where it lies.
    """

    def __init__(self, device: torch.device) -> None:
        self._words = torch.empty(0, dtype=torch.int32, device=device)

    def take(self, size: int) -> Tensor:
        if size > self._words.numel():
            self._words = self._words.new_empty(power_of_two(size))
        return self._words[:size]


class _StreamedPages(HostPages):
    """Copies on a stream of their own. The two streams wait for each other, and the host never."""

    pins_memory = True

    def __init__(self, setup: Setup, block_bytes: Sequence[int], num_pages: int) -> None:
        super().__init__(setup, block_bytes, num_pages)
        self._gpu = torch.get_device_module(setup.device)
        self._stream = self._gpu.Stream(setup.device)

    def save(
        self, caches: Sequence[Tensor], blocks: NDArray[np.int32], pages: NDArray[np.int32]
    ) -> None:
        with self._after_steps():
            super().save(caches, blocks, pages)

    def load(
        self, caches: Sequence[Tensor], blocks: NDArray[np.int32], pages: NDArray[np.int32]
    ) -> None:
        with self._after_steps():
            super().load(caches, blocks, pages)

    def wait(self) -> None:
        self._gpu.current_stream(self.setup.device).wait_stream(self._stream)

    def _after_steps(self) -> AbstractContextManager[object]:
        self._stream.wait_stream(self._gpu.current_stream(self.setup.device))
        return self._gpu.stream(self._stream)


class PinnedTransfers(Transfers):
    def __init__(self, setup: Setup, overlap: int, landing: Landing) -> None:
        super().__init__(setup)
        self._gpu = torch.get_device_module(setup.device)
        overlap = max(overlap, setup.options.placement.num_stages - 1)
        depth = overlap + 2  # the steps in flight, and the one whose results are being read
        self._uploads = itertools.cycle([_Pinned() for _ in range(depth)])
        self._downloads = itertools.cycle([(_Pinned(), self._gpu.Event()) for _ in range(depth)])
        self._landing = landing

    def upload(self, arrays: Sequence[NDArray[np.int32]]) -> Tensor:
        self._gpu.set_device(self.setup.device)  # each thread has a current device of its own
        size = sum(array.size for array in arrays)
        staged = next(self._uploads).take(size)
        np.concatenate(arrays, axis=None, out=staged.numpy())
        return self._landing.take(size).copy_(staged, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        buffer, arrived = next(self._downloads)
        sizes = [tensor.nbytes // 4 for tensor in tensors]
        copies = [
            words.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
            for words, tensor in zip(buffer.take(sum(sizes)).split(sizes), tensors, strict=True)
        ]
        arrived.record()

        def wait() -> list[NDArray[Any]]:
            arrived.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def host_pages(self, block_bytes: Sequence[int], num_pages: int) -> HostPages:
        return _StreamedPages(self.setup, block_bytes, num_pages)
