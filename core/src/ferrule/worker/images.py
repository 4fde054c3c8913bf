"""Encoding images, and handing their rows to the steps that reach them."""

import logging
import math
import zlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ferrule.backend import Setup
from ferrule.backend.buffers import torch_device
from ferrule.backend.layout import Ints
from ferrule.models.family import ImageEncoder
from ferrule.models.rotary import MRopeTable

from .protocol import Image, ImageSpan, Step

logger = logging.getLogger(__name__)

Pixels = NDArray[np.uint8]

_CACHED_ROWS = 16_384
_MAX_THREADS = 8


class Images:
    """Recent images stay encoded, for a prompt's next chunk, its other samples or a recompute."""

    def __init__(self, encoder: ImageEncoder, setup: Setup, embeddings: Tensor) -> None:
        """`embeddings` is the buffer of `Batch.embeddings`."""
        self._encoder, self._setup, self._embeddings = encoder, setup, embeddings
        self._encoded: OrderedDict[bytes, Tensor] = OrderedDict()

    def peak_bytes(self) -> int:
        """The encoder's temporaries, and a full cache."""
        cache_bytes = _CACHED_ROWS * self._embeddings.shape[1] * self._setup.dtype.itemsize
        return self._encoder.peak_bytes + cache_bytes

    def forget(self) -> None:
        self._encoded.clear()

    def fill(self, spans: Sequence[ImageSpan]) -> None:
        """An image that cannot be encoded gets NaN, which ends its own sequences and no other."""
        new = {image.digest: image for image, _, _ in spans if image.digest not in self._encoded}
        tiled = _tile_all(new) if len(new) > 1 else {}
        for image, first_row, tokens in spans:
            rows = self._rows(image, tiled)
            values = torch.tensor([torch.nan]) if rows is None else rows[first_row:][: len(tokens)]
            self._setup.buffers.write(self._embeddings, tokens, values.to(self._setup.dtype))

    def _rows(self, image: Image, tiled: Mapping[bytes, Pixels]) -> Tensor | None:
        if image.digest not in self._encoded:
            room = _CACHED_ROWS - len(image.positions)
            while self._encoded and sum(map(len, self._encoded.values())) > room:
                self._encoded.popitem(last=False)
            pixels = tiled[image.digest] if image.digest in tiled else _tiles(image)
            try:
                rows = self._encoder(torch.tensor(pixels, device=torch_device(self._setup.buffers)))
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


class ImageAngles:
    """Under M-RoPE, each token of an image gets its angles in a spare row of the rotary table."""

    def __init__(self, table: MRopeTable, setup: Setup) -> None:
        self._table, self._buffers = table, setup.buffers
        self._first_spare = len(table.cos_sin) - setup.limits.max_num_tokens

    def rotary_rows(self, step: Step) -> Ints:
        assert step.rotary_rows is not None
        rows = step.rotary_rows.copy()
        for span in step.images:
            rows[span.tokens] = self._first_spare + span.tokens
        return rows

    def write(self, step: Step) -> None:
        assert step.rotary_rows is not None
        for image, first_row, tokens in step.images:
            assert image.grid
            indices = first_row + np.arange(len(tokens))
            start, (down, across) = (
                step.rotary_rows[tokens] - indices,
                divmod(indices, image.grid[1]),
            )
            positions = torch.from_numpy(np.stack((start, start + down, start + across), axis=1))
            values = self._table.angles.cos_sin_at(positions)
            self._buffers.write(self._table.cos_sin, self._first_spare + tokens, values)


def horizons(step: Step) -> Ints:
    """`Batch.horizons`, unpadded."""
    positions = step.layout.positions.copy()
    for span in step.images:
        positions[span.tokens] = span.image.positions[-1]
    return positions


def _tile_all(images: Mapping[bytes, Image]) -> dict[bytes, Pixels]:
    """Tile a step's images side by side. Pillow and zlib let go of the GIL."""
    with ThreadPoolExecutor(_MAX_THREADS, "ferrule-tiling") as threads:
        return dict(zip(images, threads.map(_tiles, images.values()), strict=True))


def _tiles(image: Image) -> Pixels:
    import PIL.Image  # which only a model that takes images needs

    data = zlib.decompress(image.pixels, bufsize=math.prod(image.shape))
    pixels = np.frombuffer(data, np.uint8).reshape(image.shape)
    if image.tiling is None:
        return pixels
    return np.ascontiguousarray(image.tiling.apply(PIL.Image.fromarray(pixels)))
