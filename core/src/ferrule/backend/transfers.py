"""Moving a step's inputs to the device and its results back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .host_pages import HostPages
from .layout import Ints
from .setup import Setup


class Transfers:
    """The default copies at once. To overlap steps, a backend makes both ways asynchronous.

    At most `Backend.overlap + 1` steps are ever between their upload and the end of their wait.
    With `Graphs.retains_logits` a step may upload a second time, for the sampler alone.

    Attributes:
        can_bitcast: Whether `Tensor.view(dtype)` works inside a program. If not, floats are rebuilt
            instead.
    """

    can_bitcast: bool = True

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        if not self.can_bitcast:
            signs_and_exponents = torch.arange(512, dtype=torch.int32) << 23
            self._powers = setup.buffers.put("powers", signs_and_exponents.view(torch.float32))

    def upload(self, arrays: Sequence[Ints]) -> Tensor:
        """The arrays flattened and joined in one int32 tensor, which need last only one step."""
        joined = torch.cat([torch.from_numpy(array.ravel()) for array in arrays])
        return joined.to(self.setup.device)

    def as_float32(self, bits: Tensor) -> Tensor:
        """The floats whose bits are in a part of the upload. Subnormal ones may come out as 0."""
        if self.can_bitcast:
            return bits.view(torch.float32)
        leading = torch.bitwise_right_shift(bits, bits.new_full((), 23)) & 0x1FF
        powers = self._powers.index_select(0, leading.flatten()).view(bits.shape)
        return (1 + (bits & 0x7FFFFF).float() * 2.0**-23) * powers

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Start copying. The result waits for the arrays, which need last only to the next call."""
        arrays = [tensor.numpy(force=True).copy() for tensor in tensors]
        return lambda: arrays

    def host_pages(self, block_bytes: Sequence[int], num_pages: int) -> HostPages:
        """Asked for only with the feature "host_cache", and before the cache is sized.

        The default needs each cache to fill its own storage, block after block. A model with
        recurrent layers asks again, for its states.
        """
        return HostPages(self.setup, block_bytes, num_pages)
