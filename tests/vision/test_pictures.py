import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from ferrule.text.checks import InputError
from ferrule.text.pictures import read_picture
from ferrule.text.work import metered
from tests.vision.tiny import file_bytes, picture

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "PPM")
LOSSY = {"JPEG", "MPO", "WEBP", "AVIF", "jpeg", "LAB"}


def read(given, max_pixels=10_000):
    image = read_picture("image 1", given, max_pixels)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def second_frame():
    return {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}


def palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "left", "right"),
    [
        *((halves("RGB", RED, BLUE), f, {}, RED, BLUE) for f in FORMATS),
        (halves("RGB", RED, BLUE), "MPO", second_frame(), RED, BLUE),
        (halves("RGB", RED, BLUE), "TIFF", second_frame(), RED, BLUE),
        (halves("RGB", RED, BLUE), "TIFF", {"compression": "jpeg"}, RED, BLUE),
        (halves("1", 0, 255), "TIFF", {"compression": "group4"}, 0, WHITE),
        (halves("I;16", 40 * 257, 180 * 257), "TIFF", {"compression": "tiff_lzw"}, 40, 180),
        (halves("I;16", 40 * 257, 180 * 257), "TIFF", {"tiffinfo": {262: 0}}, 215, 75),
        (halves("I;16", 40 * 257, 180 * 257), "PPM", {}, 40, 180),
        (halves("CMYK", (55, 225, 225, 0), (0, 0, 0, 255)), "TIFF", {}, RED, 0),
        (halves("LAB", (0, 128, 128), (255, 128, 128)), "TIFF", {}, 0, WHITE),
        (halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "TIFF", {}, RED, WHITE),
        (halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "AVIF", {}, RED, WHITE),
        (halves("1", 0, 1), "PNG", {}, 0, WHITE),
        (halves("L", 40, 180), "JPEG", {}, 40, 180),
        (halves("I;16", 40 * 257, 180 * 257), "PNG", {}, 40, 180),
        (halves("I;16", 40 * 257, 9), "PNG", {"transparency": 9}, 40, WHITE),
        (halves("CMYK", (55, 225, 225, 0), (0, 0, 0, 255)), "JPEG", {}, RED, 0),
        (palette(), "PNG", {}, RED, BLUE),
        (palette(), "PNG", {"transparency": 1}, RED, WHITE),
        (palette(), "GIF", {"transparency": 0}, WHITE, BLUE),
        (halves("RGB", RED, BLUE), "PNG", {"transparency": BLUE}, RED, WHITE),
        (halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "WEBP", {}, RED, WHITE),
        (halves("RGBA", (0, 0, 0, 128), (*BLUE, 0)), "PNG", {}, 127, WHITE),
        (halves("LA", (40, 255), (0, 0)), "PNG", {}, 40, WHITE),
    ],
)
def test_a_file_reads_as_a_person_sees_it(image, format, options, left, right):
    data = file_bytes(image, format, **options)
    slack = 4 if {format, options.get("compression"), image.mode} & LOSSY else 0
    for given in (data, Image.open(io.BytesIO(data))):
        pixels = read(given)
        assert abs(pixels[16, 8] - left).max() <= slack
        assert abs(pixels[16, 56] - right).max() <= slack


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_the_image_and_leaves_the_callers_alone(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = file_bytes(picture(30, 20), format, exif=exif)
    own = Image.open(io.BytesIO(data))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    for given in (data, own, own, upright):
        assert np.array_equal(read(given), upright)
    assert own.size == (30, 20)


@pytest.mark.parametrize("format", ["TIFF", "AVIF", "MPO", "HEIF"])
def test_a_photo_or_scan_is_turned_once(format):
    """These keep the orientation elsewhere too, or their reader applies it."""
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # the left side is the top
    more = second_frame() if format == "MPO" else {}
    data = file_bytes(halves("RGB", RED, BLUE), format, exif=exif.tobytes(), **more)
    own = Image.open(io.BytesIO(data))
    for pixels in map(read, (data, own, own)):
        assert pixels.shape == (64, 32, 3)
        assert abs(pixels[[8, 56], 16] - [RED, BLUE]).max() <= 4


def test_a_small_tiff_cannot_ask_for_a_huge_tile():
    data = file_bytes(picture(9, 7), "TIFF", tiffinfo={65000: 2**15, 65001: 2**15})
    for private, tile_side in ((65000, 322), (65001, 323)):  # which Pillow would not write
        data = data.replace(struct.pack("<HH", private, 3), struct.pack("<HH", tile_side, 3))
    with pytest.raises(InputError, match="a tile of image 1 has 32768 x 32768 pixels"):
        read(data)


def test_damaged_exif_is_passed_over():
    assert np.array_equal(read(file_bytes(picture(9, 7), exif=b"Exif\0\0no")), picture(9, 7))


def test_an_array_is_an_image():
    assert np.array_equal(read(np.asarray(picture(9, 7))), picture(9, 7))


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (b"", "not a file of any of the formats PNG, JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is in HEIC.*pillow-heif"),
        (b"<svg/>", "not a file of any"),
        (file_bytes(picture(9, 7), "EPS"), "not a file of any"),
        (file_bytes(picture(50, 50))[:200], "cannot be decoded"),
        (file_bytes(picture(500, 500))[:200], "500 x 500 pixels.*100000.*max_image_pixels"),
        (Image.new("L", (70_000, 1)), "from 1 to 65536"),
        (Image.new("L", (0, 5)), "from 1 to 65536"),
        (Image.new("F", (5, 5)), "what value is white"),
        (np.zeros((5, 5, 3)), "must be a PIL image"),
        (None, "must be a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_usable_image_is_refused(given, error):
    with pytest.raises(InputError, match=f"image 1 .*{error}"):
        read(given, 100_000)


def test_pixels_are_counted_before_they_are_decoded():
    def meter(what, num_steps):
        raise InputError(f"{num_steps} steps for {what}")

    cut_off = file_bytes(Image.new("1", (4096, 2048)), "PNG")[:100]
    with metered(meter), pytest.raises(InputError, match="4096 steps for the pixels"):
        read(cut_off, max_pixels=2**26)
