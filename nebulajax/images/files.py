"""Reads an image's file as a viewer would show it: upright, in RGB, and on white."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from nebulajax.errors import RequestError, one_line

MAX_IMAGE_BYTES = 32 << 20
MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
# By EXIF's orientation. Pillow's own function also rewrites the EXIF data, and fails on an odd tag.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def checked_size(content: bytes) -> tuple[int, int]:
    """Its width and height when it is upright. It raises `RequestError` unless it can be read."""
    with _opened(content) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG's damage shows as well at an eighth of its size.
        image.load()
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
    return (height, width) if is_sideways else (width, height)


def decode_image(content: bytes) -> Image.Image:
    with _opened(content) as image:
        return _in_rgb(_upright(image))


def as_file(image: Image.Image) -> bytes:
    """For an image in memory. Nothing is lost, and little time goes into compressing it."""
    _check_size(*image.size)
    file = io.BytesIO()
    with _naming_damage():
        _in_rgb(_upright(image)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def media_type_of(content: bytes) -> str:
    with _opened(content) as image:
        return Image.MIME.get(image.format or "", "image/jpeg")


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    with _naming_damage(), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        _check_size(*image.size)
        # A phone's JPEG may have further pictures, such as a map of depths.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise RequestError("The image is an animation; send one of its frames.", "image")
        yield image


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        message = "The image is damaged, or is no JPEG, PNG, WebP or GIF file; convert it to one."
        raise RequestError(message, "image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large() from None
    except Exception as error:  # Each decoder has its own.
        message = f"The image is damaged ({one_line(error)}); save it again."
        raise RequestError(message, "image") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large()
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height) or not width:
        raise RequestError(
            f"The image has {width} by {height} pixels, and one side may be {MAX_ASPECT_RATIO} "
            "times the other at most; cut it up.",
            "image",
        )


def _too_large() -> RequestError:
    return RequestError(f"The image has more than {MAX_PIXELS:,} pixels; shrink it.", "image")


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # A PNG's EXIF data may follow its pixels.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Converting would make all but the darkest greys white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
