"""The core's moves around drafts, each as one kernel."""

import torch
from torch import Tensor

from ferrule.backend import DraftOps

from .chip import Launcher, cdiv
from .kernels import drafts as kernels
from .kernels.movement import gather, scatter

_CELLS, _IDS, _CHANNELS = 128, 1024, 4096  # that a program takes at once


class FusedDraftOps(DraftOps):
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def take_rows(self, kept: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return gather(self._launch, [kept], rows, dtype)

    def put_rows(self, kept: Tensor, rows: Tensor, x: Tensor) -> None:
        scatter(self._launch, x, kept, rows)

    def spread_logits(self, logits: Tensor, columns: Tensor) -> Tensor:
        (num_rows, width), vocab_size = logits.shape, len(columns)
        out = logits.new_empty(num_rows, vocab_size)
        self._launch(
            kernels.spread_logits,
            (num_rows, cdiv(vocab_size, _IDS)),
            *(logits.contiguous(), columns, out),
            WIDTH=width,
            VOCAB=vocab_size,
            BLOCK=_IDS,
        )
        return out

    def accept(
        self, drafts: Tensor, guesses: Tensor, token_ids: Tensor, hidden: Tensor, lags: Tensor
    ) -> None:
        num_seqs, stride = drafts.shape
        arguments = drafts, stride, guesses, token_ids, hidden, lags
        self._launch(
            kernels.accept, (num_seqs,), *arguments, WIDTH=hidden.shape[1], BLOCK=_CHANNELS
        )

    def pick(self, upload: Tensor, num_cells: int, num_lags: int, lags: Tensor) -> None:
        start = upload.numel() - num_cells * (2 + num_lags)
        arguments = upload, start, num_cells, num_lags, lags
        self._launch(kernels.pick, (cdiv(num_cells, _CELLS),), *arguments, BLOCK=_CELLS)
