"""A file or a caller's image becomes RGB pixels, as a person would see them."""

import io
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TILELENGTH, TILEWIDTH

from ferrule._locks import ForkSafe

from . import checks
from .checks import InputError
from .work import IMAGES, count_steps

# Not those whose reader runs a program, as EPS's does, or decodes before it tells the size.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
_MAX_SIDE = 2**16  # resizing takes memory by the side's length, however thin the image
_PIXELS_PER_STEP = 2048  # far below their cost, so that a prompt may have hundreds of photos
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Requests in several threads may share a caller's image that has yet to read its file.
_loading = ForkSafe()


def read_picture(name: str, given: object, max_pixels: int) -> Image.Image:
    """Upright, and on white where it is transparent. The caller's image stays as it is."""
    try:
        image = _open(name, given)
        _check_size(name, *image.size, max_pixels)
        if (tags := _tiff_tags(image)) and TILEWIDTH in tags:  # a tile may exceed its image
            _check_size(f"a tile of {name}", tags[TILEWIDTH], tags[TILELENGTH], max_pixels)
        count_steps(IMAGES, image.width * image.height // _PIXELS_PER_STEP)
        if image is given:
            with _loading:
                orientation = _load(image)
        else:
            orientation = _load(image)
        image = _in_rgb(name, image)
        return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
    except InputError:
        raise
    except UnidentifiedImageError:
        problem = f"is not a file of any of the formats {', '.join(_FORMATS)}; convert it"
        if isinstance(given, bytes) and given.startswith(_HEIC_BRANDS, 4):
            problem = "is in HEIC; convert it to JPEG, or install pillow-heif beside Ferrule"
    except Image.DecompressionBombError:
        problem = f"has more pixels than the limit of {max_pixels}, or Pillow's own; scale it down"
    except Exception as error:  # a damaged file can raise anything
        problem = f"cannot be decoded ({type(error).__name__}: {error}); send an intact file"
    raise InputError(f"{name} {problem}", "image")


def _open(name: str, given: object) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, bytes):
        return Image.open(io.BytesIO(given), formats=_formats())
    if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] == (3,):
        return Image.fromarray(given)
    kinds = "a PIL image, a URL, a file's bytes or a uint8 array [height, width, 3]"
    raise InputError(f"{name} must be {kinds}, not {checks.show(given)}", "image")


@cache
def _formats() -> list[str]:
    """List those that this installation reads. HEIC, which iPhones save, needs a plugin."""
    with suppress(ModuleNotFoundError):
        import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in (*_FORMATS, "HEIF") if name in Image.OPEN]


def _tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _check_size(name: str, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        limit = f"the limit is {max_pixels} in all; scale it down, or raise max_image_pixels"
    elif not 0 < min(width, height) <= max(width, height) <= _MAX_SIDE:
        limit = f"a side must have from 1 to {_MAX_SIDE}; resize it"
    else:
        return
    raise InputError(f"{name} has {width} x {height} pixels and {limit}", "image")


def _load(image: Image.Image) -> object:
    """Gives the EXIF orientation. Viewers show a file whose EXIF is damaged, and so do we."""
    image.load()
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return None


def _in_rgb(name: str, image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = _in_eight_bits(image)
    elif image.mode in ("I", "F"):
        raise InputError(
            f"{name} has mode {image.mode!r}, which does not say what value is white; convert it "
            "to 'L' or 'RGB'",
            "image",
        )
    if image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deeper grey, which Pillow would clip at 255."""
    levels, tags = np.asarray(image), _tiff_tags(image)
    num_bits, *_ = tags.get(BITSPERSAMPLE, (16,))
    grey = (levels >> num_bits - 8).astype(np.uint8)
    if tags.get(PHOTOMETRIC_INTERPRETATION) == 0:  # 0 is white, as some scanners have it
        grey = ~grey
    if (clear := image.info.get("transparency")) is not None:
        grey[levels == clear] = 255
    return Image.fromarray(grey)
