import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from ferrule.text.checks import InputError
from ferrule.text.pictures import read_picture
from tests.vision.tiny import file_bytes, picture

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)


def read(given, max_pixels=10_000):
    image = read_picture("image 1", given, max_pixels)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "left", "right"),
    [
        *((halves("RGB", RED, BLUE), f, {}, RED, BLUE) for f in ("PNG", "JPEG", "WEBP", "BMP")),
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
    slack = 4 if format in ("JPEG", "WEBP") else 0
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


def test_damaged_exif_is_passed_over():
    assert np.array_equal(read(file_bytes(picture(9, 7), exif=b"Exif\0\0no")), picture(9, 7))


def test_an_array_is_an_image():
    assert np.array_equal(read(np.asarray(picture(9, 7))), picture(9, 7))


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (b"", "not a file of any of the formats PNG, JPEG"),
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
