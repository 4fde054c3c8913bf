"""How much of the device the KV cache may have."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .host import available_host_bytes
from .setup import Setup


class Memory:
    """The cache gets `free_bytes() - peak_bytes(...) - reserve_bytes()`.

    The core asks once the weights are packed and the sampler is made. The default suits a device
    that computes in the host's memory.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def free_bytes(self) -> int:
        """What this engine may still take, given `options.memory_utilization`."""
        options = self.setup.options
        available = available_host_bytes() / options.placement.num_local_workers
        return int(available * options.memory_utilization)

    def peak_bytes(self, run: Callable[[], None]) -> int:
        """The temporaries of `run`, the largest steps that the scheduler can make.

        It is asked before `free_bytes`. A backend that knows the answer need not call `run`.
        If a bucket fails in `run`, the core drops it and asks again.
        """
        with Tally() as tally:
            run()
        return tally.peak_bytes

    def reserve_bytes(self) -> int:
        """What to keep for graphs and workspace that warm-up has yet to make."""
        return 0

    def hold(self, extra_bytes: int) -> None:
        """Keep from the device's other users what steps need, and `extra_bytes` between steps.

        It is called once, after warm-up, and lasts as long as this object.
        """

    def planned_reserve_bytes(self, free_bytes: int, peak_bytes: int) -> int:
        """What `reserve_bytes` would be after these two answers. It must not ask the device."""
        return self.reserve_bytes()


class Tally(TorchDispatchMode):
    """Follows the storage that operations make, on `device` or on any, until it is freed."""

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self._device = device
        self.live_bytes = self.peak_bytes = 0
        self._largest = 0, torch.Size([0]), torch.float32

    def largest(self) -> Tensor:
        """A tensor like the largest that was made, with no data."""
        _, shape, dtype = self._largest
        return torch.empty(shape, dtype=dtype, device="meta")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and self._device in (None, tensor.device):
                storage = tensor.untyped_storage()
                if not any(storage is each for each in given):
                    self._add(tensor.nbytes)  # a lazy tensor's storage says that it has none
                    weakref.finalize(storage, self._add, -tensor.nbytes)
                    if tensor.nbytes > self._largest[0]:
                        self._largest = tensor.nbytes, tensor.shape, tensor.dtype
        return result

    def _add(self, num_bytes: int) -> None:
        self.live_bytes += num_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
