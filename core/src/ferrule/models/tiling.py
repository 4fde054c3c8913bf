"""Resizing an image and cutting it into tiles, in the front end or in a worker. No torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image

Size = tuple[int, int]
"""Width and height."""
Layout = Literal["stacked", "padded", "padded and transposed"]
"""Stacked is [num_tiles, height, width, 3], where several tiles end with an overview. Padded is
[height, width, 3], with white above and below up to whole tiles."""


class Tiling(NamedTuple):
    """The steps from an image to the pixels that an encoder takes."""

    sizes: tuple[Size, ...]
    """The image is resized to each in turn."""
    resample: int
    tile_size: int
    layout: Layout

    def apply(self, image: Image.Image) -> NDArray[np.uint8]:
        image = self._resized(image, self.sizes)
        if self.layout == "stacked":
            return np.stack([np.asarray(tile) for tile in self._tiles(image)])
        spare = -image.height % self.tile_size
        margins = ((spare // 2, spare - spare // 2), (0, 0), (0, 0))
        pixels = np.pad(np.asarray(image), margins, constant_values=255)
        return pixels if self.layout == "padded" else pixels.swapaxes(0, 1)

    def compact(self, image: Image.Image) -> tuple[NDArray[np.uint8], Tiling | None]:
        """Go as far as the step at which the image is smallest. Return it, and the steps left.

        A worker's time is dearer than the front end's, so it is left none unless that saves half.
        """
        areas = [width * height for width, height in (image.size, *self.sizes)]
        if 2 * min(areas) > areas[-1]:
            return self.apply(image), None
        num_done = areas.index(min(areas))
        smallest = self._resized(image, self.sizes[:num_done])
        return np.asarray(smallest), self._replace(sizes=self.sizes[num_done:])

    def _resized(self, image: Image.Image, sizes: tuple[Size, ...]) -> Image.Image:
        for size in sizes:
            image = image if image.size == size else image.resize(size, self.resample)
        return image

    def _tiles(self, image: Image.Image) -> list[Image.Image]:
        size = self.tile_size
        if image.size == (size, size):
            return [image]
        corners = (
            (x, y) for y in range(0, image.height, size) for x in range(0, image.width, size)
        )
        tiles = [image.crop((x, y, x + size, y + size)) for x, y in corners]
        return [*tiles, image.resize((size, size), self.resample)]
