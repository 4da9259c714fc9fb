"""Images as people have them, and what is refused."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from nebulajax import RequestError
from nebulajax.images.files import as_file, checked_size, decode_image

RED, GREEN, BLUE, BLACK, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0), (255,) * 3
QUARTERS = np.array([[RED, GREEN], [BLUE, BLACK]], np.uint8)
UPRIGHT = QUARTERS.repeat(16, 0).repeat(32, 1)
# What a camera stores for each of EXIF's orientations.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def saved(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def assert_shows(content, quarters):
    pixels = np.asarray(decode_image(content))
    assert checked_size(content) == (64, 32) and pixels.shape == (32, 64, 3)
    np.testing.assert_allclose(pixels[8::16, 16::32], np.array(quarters, float), atol=6)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_it_is_turned_upright(form, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(Image.fromarray(STORED[orientation]), form, exif=exif, quality=95)
    assert_shows(content, QUARTERS)
    assert_shows(as_file(Image.open(io.BytesIO(content))), QUARTERS)


@pytest.mark.parametrize(
    ("mode", "form", "options"),
    [("CMYK", "JPEG", {}), ("RGB", "JPEG", {"progressive": True}), ("P", "GIF", {})],
)
def test_other_ways_to_store_colour(mode, form, options):
    assert_shows(saved(Image.fromarray(UPRIGHT).convert(mode), form, **options), QUARTERS)


@pytest.mark.parametrize(
    ("dtype", "form"), [(np.uint8, "JPEG"), (np.uint8, "PNG"), (np.uint16, "PNG")]
)
def test_grey(dtype, form):
    greys = np.array([[0, 60], [130, 255]])
    stored = (greys * (np.iinfo(dtype).max // 255)).astype(dtype).repeat(16, 0).repeat(32, 1)
    assert_shows(saved(Image.fromarray(stored), form), np.dstack([greys] * 3))


def test_what_is_transparent_is_white():
    alpha = np.array([[255, 128], [255, 0]], np.uint8).repeat(16, 0).repeat(32, 1)
    image = Image.fromarray(np.dstack([UPRIGHT, alpha]))
    for content in (saved(image, "PNG"), saved(image, "WEBP", lossless=True), as_file(image)):
        assert_shows(content, [[RED, (127, 255, 127)], [BLUE, WHITE]])
    keyed = saved(Image.fromarray(UPRIGHT), "PNG", transparency=BLACK)
    assert_shows(keyed, [[RED, GREEN], [BLUE, WHITE]])


def claiming(width, height):
    """A PNG whose header has that size."""
    content = saved(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
REFUSED = {
    "empty": (b"", "no JPEG"),
    "a web page": (b"<!doctype html>", "no JPEG"),
    "a TIFF": (saved(NOISE, "TIFF"), "no JPEG"),
    "a moving GIF": (saved(NOISE, "GIF", save_all=True, append_images=[NOISE.rotate(9)]), "animat"),
    "huge": (claiming(9000, 9000), "80,000,000 pixels"),
    "vast": (claiming(90_000, 90_000), "80,000,000 pixels"),
    "a sliver": (claiming(2010, 10), "2010 by 10"),
} | {f"cut {form}": (saved(NOISE, form)[:-700], "damaged") for form in ("JPEG", "PNG", "WEBP")}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(name):
    content, cause = REFUSED[name]
    with pytest.raises(RequestError, match=cause):
        checked_size(content)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "GIF"])
def test_whatever_passes_the_check_decodes_to_the_size_that_it_gave(form):
    rng = random.Random(0)
    for _ in range(150):
        content = bytearray(saved(NOISE, form))
        content[rng.randrange(rng.choice([200, len(content)]))] = rng.randrange(256)
        try:
            size = checked_size(bytes(content))
        except RequestError:
            continue
        assert decode_image(bytes(content)).size == size


def test_an_odd_exif_tag_does_not_keep_it_from_being_turned():
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert_shows(saved(Image.fromarray(STORED[6]), "JPEG", exif=exif, quality=95), QUARTERS)
