"""The core's sampler, on the fused kernels."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Sampler, Samples, Sampling, Setup

from .chip import Launcher
from .kernels.logprobs import score
from .kernels.sampling import resolve, sample, unmask


class FusedSampler(Sampler):
    """Each row branches on its own settings, so a graph has every stage and pays for none."""

    def __init__(self, setup: Setup, launch: Launcher) -> None:
        super().__init__(setup)
        self._launch = launch
        # With the whole vocabulary allowed, these are too large for each graph to own a pair.
        shape = (setup.limits.max_num_seqs, setup.max_logprobs)
        self._top = [setup.buffers.zeros(shape, dtype) for dtype in (torch.int32, torch.float32)]

    def set_bias(
        self, row: int, token_ids: NDArray[np.int32], values: NDArray[np.float32], others: float
    ) -> None:
        self.bias[row].fill_(others).index_put_((self._send(token_ids),), self._send(values))

    def set_masks(self, rows: NDArray[np.int32], masks: NDArray[np.uint8]) -> None:
        unmask(self._launch, self._send(rows), self._send(masks), self.bias)

    def set_history(
        self, row: int, prompt_ids: NDArray[np.int32], output_ids: NDArray[np.int32]
    ) -> None:
        token_ids = np.concatenate((np.unique(prompt_ids), output_ids))
        counts = np.full(len(token_ids), 2, np.int32)
        counts[: len(token_ids) - len(output_ids)] = 1
        self.history[row].zero_().index_add_(0, self._send(token_ids), self._send(counts))

    def resolve(self, token_ids: Tensor) -> Tensor:
        return resolve(self._launch, token_ids, self.last_token_ids)

    def sample(self, logits: Tensor, sampling: Sampling) -> Samples:
        logits = logits.contiguous()
        token_ids = sample(
            self._launch, logits, sampling, self.bias, self.history, self.last_token_ids
        )
        top_ids, top_logprobs = (buffer[: len(logits)] for buffer in self._top)
        logprobs, ranks = score(
            self._launch, logits, token_ids, sampling.num_logprobs, top_ids, top_logprobs
        )
        return Samples(token_ids, logprobs, ranks, top_ids, top_logprobs)

    def _send(self, array: NDArray[Any]) -> Tensor:
        """A copy from pageable memory would wait for the step that is running."""
        dtype, is_pinned = getattr(torch, array.dtype.name), torch.accelerator.is_available()
        staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
        staged.numpy()[:] = array  # PyTorch's own copy would wake its threads
        return staged.to(self.setup.device, non_blocking=True)
