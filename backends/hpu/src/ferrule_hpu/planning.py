"""The backend with no bridge under it, for `ferrule plan`: kernels that only make their results."""

from typing import Any

import torch
from torch import Tensor

from ferrule.backend import Options

from .backend import HpuBackend
from .bridge import Bridge


def plan(options: Options, memory_bytes: int) -> HpuBackend:
    return HpuBackend(options, _NoBridge(memory_bytes))


class _NoBridge(Bridge):
    def __init__(self, memory_bytes: int) -> None:
        self.is_lazy = True  # so that nothing goes to torch.compile
        self._memory_bytes = memory_bytes

    def start(self, index: int | None = None) -> None:
        pass

    def mark_step(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def host_fallbacks(self) -> set[str]:
        return set()

    def memory(self) -> tuple[int, int]:
        return 0, self._memory_bytes

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch.empty_like(x)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.empty_like(heads)

    def sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softmax: str
    ) -> Tensor:
        return torch.empty_like(query)

    def experts(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.empty_like(x)
