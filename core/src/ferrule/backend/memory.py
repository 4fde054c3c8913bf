"""How much of the device the KV cache may have."""

import weakref
from collections.abc import Callable
from typing import Any

import psutil
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        available = psutil.virtual_memory().available / options.placement.num_local_workers
        return int(available * options.memory_utilization)

    def peak_bytes(self, run: Callable[[], None]) -> int:
        """The temporaries of `run`, the largest steps that the scheduler can make.

        It is asked before `free_bytes`. A backend that knows the answer need not call `run`.
        If a bucket fails in `run`, the core drops it and asks again.
        """
        with _Tally() as tally:
            run()
        return tally.peak_bytes

    def reserve_bytes(self) -> int:
        """What to keep for graphs and workspace that warm-up has yet to make."""
        return 0

    def planned_reserve_bytes(self, free_bytes: int, peak_bytes: int) -> int:
        """What `reserve_bytes` would be after these two answers. It must not ask the device."""
        return self.reserve_bytes()


class _Tally(TorchDispatchMode):
    """Follows the storage that PyTorch operations allocate, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_view = op.is_view or op.__name__.startswith("_unsafe_view")
        if not is_view and not op._schema.is_mutable:
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    self._add(tensor.nbytes)
                    weakref.finalize(tensor.untyped_storage(), self._add, -tensor.nbytes)
        return result

    def _add(self, num_bytes: int) -> None:
        self.live_bytes += num_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
