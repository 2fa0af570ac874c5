"""From a picture file's bytes to pixels. serving/pictures.py does the same inside the SavedModel."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tapetrain.base.errors import first_line
from tapetrain.base.schema import PictureShape

MAX_PIXELS, MAX_BYTES = 80_000_000, 2**28
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF")


class BadPicture(Exception):
    """Its text ends the sentence "The picture ..."."""


def decode(content: bytes, shape: PictureShape) -> np.ndarray:
    """Upright pixels of this shape, on white where the picture is transparent. An open size stays as it is."""
    height, width, channels = shape
    with _opened(content) as image:
        if height and width:
            # A JPEG decodes several times faster at a half, a quarter or an eighth of its size.
            image.draft(None, (max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        pixels = _in_colour(image)
        if height and width:
            pixels = pixels.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(pixels) if channels == 3 else np.asarray(pixels.convert("L"))[..., None]


def encoded(pixels: np.ndarray, format: str, longest_side: int | None = None) -> bytes:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    image.save(content := io.BytesIO(), format)
    return content.getvalue()


def size_of(content: bytes) -> tuple[int, int]:
    """The upright picture's height and width."""
    with _opened(content) as image:
        is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if is_on_its_side else (image.height, image.width)


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    too_large = BadPicture(f"has over {MAX_PIXELS:,} pixels, which is the limit")
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except BadPicture:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadPicture("is no JPEG, PNG, WebP, BMP or GIF") from None
    except Exception as error:  # A damaged file fails in many ways.
        raise BadPicture(f"is damaged ({first_line(error)})") from None


def _in_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Grey in 16 bits, which Pillow would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
