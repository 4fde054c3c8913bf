"""A prompt's images: read, cut into tiles, and given their places among its tokens."""

import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from ferrule._locks import ForkSafe
from ferrule.backend.layout import Ints
from ferrule.worker.protocol import Image

from . import checks
from .checks import InputError
from .fetch import Fetcher, FetchError
from .pictures import read_picture
from .tilers import Tiled, Tiler
from .work import IMAGES, count_steps

# Many threads may wait for hosts, but a decoded image can take a gigabyte.
_MAX_DECODING = 2
_NUM_SAMPLES, _SAMPLE_BYTES = 32, 4096


class _Packed(NamedTuple):
    image: Image
    """It has no positions yet."""
    token_ids: list[int]


class ImageReader:
    """Several threads may use it at once."""

    def __init__(
        self,
        tiler: Tiler,
        new_fetcher: Callable[[], Fetcher],
        *,
        options: Mapping[str, Any] | None,
        max_images: int | None,
        max_pixels: int,
        max_model_len: int,
    ) -> None:
        self.tiler, self._new_fetcher = tiler, new_fetcher
        self._max_images, self._max_pixels = max_images, max_pixels
        self._max_model_len = max_model_len
        self._decoding = ForkSafe(lambda: threading.Semaphore(_MAX_DECODING))
        self._defaults = tiler.defaults
        self._defaults = self.options(options)

    def options(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """A prompt's `mm_processor_kwargs`, over the engine's, over the model's."""
        options = self._defaults | {k: v for k, v in (given or {}).items() if v is not None}
        for key in given or ():
            checks.choice("a key of mm_processor_kwargs", key, self._defaults)
        for key, value in options.items():
            self.tiler.check_option(f"mm_processor_kwargs[{key!r}]", key, value)
        return options

    def check_placeholders(self, text: str, num_images: int) -> None:
        self._check_count(num_images)
        found = self.tiler.placeholders(text)
        wanted = [self.tiler.placeholder(number + 1) for number in range(num_images)]
        if found != wanted:
            raise InputError(
                f"the prompt has the image placeholders {checks.show(found)}, and with "
                f"{num_images} images it needs {checks.show(wanted)}; give one for each image",
                "prompt",
            )

    def insert(
        self,
        token_ids: Ints,
        pictures: Sequence[object],
        options: Mapping[str, Any] | None,
        cache_salt: str | None,
    ) -> tuple[Ints, tuple[Image, ...]]:
        """`token_ids` has one placeholder for each picture, or all of their tokens already."""
        self._check_count(len(pictures))
        places = np.flatnonzero(token_ids == self.tiler.token_id)
        if len(places) < len(pictures):
            raise self._mismatch(len(places), len(pictures))
        images = self._read(pictures, self.options(options), cache_salt)
        counts = [image.token_ids.count(self.tiler.token_id) for image in images]
        if len(places) == len(images):
            first, *others = np.split(token_ids, places)
            pieces = [first]
            for image, piece in zip(images, others, strict=True):
                pieces += [np.array(image.token_ids, np.int32), piece[1:]]
            token_ids = np.concatenate(pieces)
            places = np.flatnonzero(token_ids == self.tiler.token_id)
        if len(places) != sum(counts):
            raise self._mismatch(len(places), len(pictures), f", or all {sum(counts)} of theirs")
        positions = np.split(places.astype(np.int32), np.cumsum(counts[:-1], dtype=int))
        return token_ids, tuple(
            each.image._replace(positions=own) for each, own in zip(images, positions, strict=True)
        )

    def _read(
        self, pictures: Sequence[object], options: Mapping[str, Any], cache_salt: str | None
    ) -> list[_Packed]:
        """One at a time, and no further than the context could hold."""
        fetcher, images, num_tokens = self._new_fetcher(), [], 0
        for number, picture in enumerate(pictures, 1):
            name = f"image {number}"
            try:
                given = fetcher.fetch(picture) if isinstance(picture, str) else picture
            except FetchError as error:
                raise InputError(f"{name} {error}", "image_url") from None
            with self._decoding:
                images.append(
                    _pack(
                        self.tiler.cut(read_picture(name, given, self._max_pixels), options),
                        cache_salt,
                    )
                )
            count_steps(IMAGES, images[-1].image.nbytes // 200)
            num_tokens += len(images[-1].token_ids)
            if num_tokens >= self._max_model_len:
                raise checks.ContextLengthError(
                    f"the images up to {name} make {num_tokens} tokens, and the maximum context "
                    f"length is {self._max_model_len} tokens; send fewer, raise max_model_len, or "
                    f"make fewer tiles with mm_processor_kwargs, which are {options}",
                    "prompt",
                    num_tokens,
                    self._max_model_len,
                )
        return images

    def _check_count(self, num_images: int) -> None:
        if self._max_images is not None and num_images > self._max_images:
            raise InputError(
                f"the prompt has {num_images} images and the limit is {self._max_images}; send "
                "fewer, or raise limit_mm_per_prompt (--limit-mm-per-prompt)",
                "prompt",
            )

    def _mismatch(self, num_places: int, num_images: int, or_else: str = "") -> InputError:
        return InputError(
            f"the prompt has the image placeholder, token {self.tiler.token_id}, {num_places} "
            f"times for {num_images} images; give one for each image{or_else}",
            "prompt",
        )


def _pack(tiled: Tiled, cache_salt: str | None) -> _Packed:
    """Put an image in the small form in which it waits for the encoder.

    The salt keeps one tenant from learning, by the time taken, what images another has sent.
    """
    pixels, tiling = tiled.tiling.compact(tiled.image)
    data = pixels.tobytes()
    digest = sha256(repr((cache_salt, pixels.shape, tiling)).encode())
    digest.update(data)
    packed = zlib.compress(data, level=1 if _compresses_well(data) else 0)
    image = Image(digest.digest(), np.empty(0, np.int32), pixels.shape, packed, tiling, tiled.grid)
    return _Packed(image, tiled.token_ids)


def _compresses_well(data: bytes) -> bool:
    """Try a sample. Screenshots and drawings do, and quickly; photos would only cost time."""
    starts = range(0, len(data), len(data) // _NUM_SAMPLES + _SAMPLE_BYTES)
    sample = b"".join(data[start : start + _SAMPLE_BYTES] for start in starts)
    return 4 * len(zlib.compress(sample, level=1)) < len(sample)
