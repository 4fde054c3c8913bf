"""What a GPU backend does with its card, whatever its kernels. Nothing here imports Triton."""

import weakref
from typing import ClassVar

import torch

from ferrule.backend import Backend, Collectives, Setup, Transfers

from .memory import release_spare_memory
from .parallel import DeviceBinding
from .transfers import Landing, PinnedTransfers


class GpuDevice(Backend):
    """A subclass makes `_binding` first, and calls `bind` once it knows its device."""

    overlap = 1
    _binding: DeviceBinding

    def bind(self, device: torch.device) -> None:
        self.device, self._runtime = device, torch.get_device_module(device)
        self._runtime.empty_cache()
        self._foreign_bytes: int = self._runtime.memory_reserved(device)
        self._landings = weakref.WeakValueDictionary[torch.device, Landing]()

    def transfers(self, setup: Setup) -> Transfers:
        """A drafting worker's many share one buffer on the device, which goes when they do."""
        landing = self._landings.setdefault(setup.device, Landing(setup.device))
        return PinnedTransfers(setup, self.overlap, landing)

    def collectives(self, setup: Setup) -> Collectives:
        return self._binding.collectives(setup)

    def release_memory(self) -> None:
        self._runtime.synchronize(self.device)
        self._free_workspaces()
        release_spare_memory(self.device)

    def close(self) -> None:
        self.release_memory()

    def _free_workspaces(self) -> None:
        """Hand the allocator what the vendor's libraries keep between calls."""


class TorchCudaDevice(GpuDevice):
    """NVIDIA's or AMD's: `torch.cuda` drives both."""

    _open: ClassVar[weakref.WeakSet["TorchCudaDevice"]] = weakref.WeakSet()

    def bind(self, device: torch.device) -> None:
        super().bind(device)
        self._open.add(self)

    def close(self) -> None:
        self._open.discard(self)
        super().close()

    def _free_workspaces(self) -> None:
        if self._open <= {self}:  # another engine's graphs may hold the address of a workspace
            torch._C._cuda_clearCublasWorkspaces()
