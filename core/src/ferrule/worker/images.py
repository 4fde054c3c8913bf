"""Encoding images, and handing their rows to the steps that reach them."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Memory, Setup
from ferrule.models.family import ImageEncoder

from .protocol import Image, ImageSpan

_CACHED_ROWS = 16_384


class Images:
    """Recent images stay encoded, for a prompt's next chunk, its other samples or a recompute."""

    def __init__(self, encoder: ImageEncoder, setup: Setup, hidden_size: int) -> None:
        self._encoder, self._setup, self._hidden_size = encoder, setup, hidden_size
        self._encoded: OrderedDict[bytes, Tensor] = OrderedDict()

    def peak_bytes(self) -> int:
        """The encoder's temporaries, and a full cache."""
        pixels = torch.zeros(
            self._encoder.largest_shape, dtype=torch.uint8, device=self._setup.device
        )

        def encode() -> None:
            self._encoder(pixels)

        cache_bytes = _CACHED_ROWS * self._hidden_size * self._setup.dtype.itemsize
        return Memory(self._setup).peak_bytes(encode) + cache_bytes

    def fill(self, embeddings: Tensor, spans: Iterable[ImageSpan]) -> None:
        for image, first_row, tokens in spans:
            rows = self._rows(image)[first_row : first_row + len(tokens)]
            embeddings[torch.from_numpy(tokens).to(embeddings.device)] = rows

    def _rows(self, image: Image) -> Tensor:
        if image.digest not in self._encoded:
            room = _CACHED_ROWS - len(image.positions)
            while self._encoded and sum(map(len, self._encoded.values())) > room:
                self._encoded.popitem(last=False)
            pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.shape)
            self._encoded[image.digest] = self._encoder(
                torch.tensor(pixels, device=self._setup.device)
            )
        self._encoded.move_to_end(image.digest)
        return self._encoded[image.digest]
