from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Transfers


class CpuTransfers(Transfers):
    """Copies with NumPy: a large copy in PyTorch would set its own threads spinning."""

    def upload(self, arrays: Sequence[NDArray[np.int32]]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays, axis=None))

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        arrays = [tensor.numpy() for tensor in tensors]  # the sampler never reuses its results
        return lambda: arrays
