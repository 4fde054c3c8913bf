"""Encoding images, and handing their rows to the steps that reach them."""

import logging
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Setup
from ferrule.models.family import ImageEncoder

from .protocol import Image, ImageSpan

logger = logging.getLogger(__name__)

_CACHED_ROWS = 16_384


class Images:
    """Recent images stay encoded, for a prompt's next chunk, its other samples or a recompute."""

    def __init__(self, encoder: ImageEncoder, setup: Setup, hidden_size: int) -> None:
        self._encoder, self._setup, self._hidden_size = encoder, setup, hidden_size
        self._encoded: OrderedDict[bytes, Tensor] = OrderedDict()

    def peak_bytes(self) -> int:
        """The encoder's temporaries, and a full cache."""
        cache_bytes = _CACHED_ROWS * self._hidden_size * self._setup.dtype.itemsize
        return self._encoder.peak_bytes + cache_bytes

    def fill(self, embeddings: Tensor, spans: Iterable[ImageSpan]) -> None:
        """An image that cannot be encoded gets NaN, which ends its own sequences and no other."""
        for image, first_row, tokens in spans:
            rows, places = self._rows(image), torch.from_numpy(tokens).to(embeddings.device)
            embeddings[places] = torch.nan if rows is None else rows[first_row:][: len(tokens)]

    def _rows(self, image: Image) -> Tensor | None:
        if image.digest not in self._encoded:
            room = _CACHED_ROWS - len(image.positions)
            while self._encoded and sum(map(len, self._encoded.values())) > room:
                self._encoded.popitem(last=False)
            pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.shape)
            try:
                rows = self._encoder(torch.tensor(pixels, device=self._setup.device))
            except torch.OutOfMemoryError:
                logger.error("No memory is left to encode an image; lower gpu_memory_utilization")
                return None
            self._encoded[image.digest] = rows
        self._encoded.move_to_end(image.digest)
        rows = self._encoded[image.digest]
        if len(rows) != len(image.positions):
            logger.error(
                "An image encodes to %d rows, and its prompt has %d places for them; check that "
                "the model's config, processor files and tokenizer belong together",
                len(rows),
                len(image.positions),
            )
            return None
        return rows
