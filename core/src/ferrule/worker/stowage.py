"""Weights that have left the device while the engine sleeps."""

import torch
from torch import Tensor, UntypedStorage

from ferrule.backend.buffers import HOST

_CHUNK_BYTES = 2**24  # PyTorch rounds each piece of pinned memory up to a power of two


class Stowage:
    """The tensors stay, with no memory behind them. They come back at other addresses."""

    def __init__(self) -> None:
        self._away: dict[UntypedStorage, tuple[int, list[Tensor]]] = {}

    def put(self, tensor: Tensor, *, keeps_values: bool) -> None:
        """It takes all views of the same memory along."""
        storage = tensor.untyped_storage()
        if storage in self._away:
            if not keeps_values:
                self._away[storage][1].clear()
        elif storage.resizable():  # a mapped file is not, and costs the device nothing
            copies = list(map(_on_host, _chunks(storage))) if keeps_values else []
            self._away[storage] = storage.nbytes(), copies
            storage.resize_(0)

    def restore(self) -> None:
        """Values that were not kept are zeros. If memory runs out, a later call goes on."""
        for storage, (num_bytes, copies) in list(self._away.items()):
            storage.resize_(num_bytes)
            for index, chunk in enumerate(_chunks(storage)):
                if copies:
                    chunk.copy_(copies[index], non_blocking=True)
                else:
                    chunk.zero_()
            del self._away[storage]


def _chunks(storage: UntypedStorage) -> tuple[Tensor, ...]:
    return (
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(_CHUNK_BYTES)
    )


def _on_host(chunk: Tensor) -> Tensor:
    return torch.empty(len(chunk), dtype=torch.uint8, pin_memory=chunk.device != HOST).copy_(chunk)
