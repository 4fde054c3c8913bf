"""Moving a step's inputs to the device and its results back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .layout import Ints
from .setup import Setup


class Transfers:
    """The default copies at once. To overlap steps, a backend makes both ways asynchronous.

    At most `Backend.overlap + 1` steps are ever between their upload and the end of their wait.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def upload(self, arrays: Sequence[Ints]) -> Tensor:
        """The arrays flattened and joined in one int32 tensor, which need last only one step."""
        joined = torch.cat([torch.from_numpy(array.ravel()) for array in arrays])
        return joined.to(self.setup.device)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Start copying. The result waits for the arrays, which need last only to the next call."""
        arrays = [tensor.numpy(force=True).copy() for tensor in tensors]
        return lambda: arrays
