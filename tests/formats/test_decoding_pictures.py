"""Python and the SavedModel get the same pixels from a picture, and they are the right ones."""

import io

import numpy as np
import pytest
from PIL import Image

from tapetrain.base.runtime import tf
from tapetrain.formats.pictures.decoding import BadPicture, decode, size_of
from tapetrain.serving import pictures


def photo(height=90, width=140, mode="RGB"):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 14, 4), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    if mode == "I;16":
        return Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    return image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)


def encoded(image, format, **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def in_the_graph(content, shape):
    return tf.function(pictures.decode)(tf.constant([content]), shape).numpy()[0]


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")),
        *(("WEBP", mode) for mode in ("RGB", "RGBA")),
        *(("BMP", mode) for mode in ("RGB", "RGBA", "L", "P")),
        ("GIF", "P"),
    ],
)
def test_the_savedmodel_decodes_within_a_level_or_two_of_python(format, mode):
    content = encoded(photo(mode=mode), format)
    for shape in [(20, 30, 3), (100, 200, 1), (None, None, 3)]:
        ours, theirs = decode(content, shape), in_the_graph(content, shape)
        assert ours.shape == theirs.shape == (shape[0] or 90, shape[1] or 140, shape[2])
        assert np.abs(ours.astype(int) - theirs).max() <= 2


@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize(
    ("orientation", "as_stored"),
    {
        1: lambda x: x,
        2: np.fliplr,
        3: lambda x: np.rot90(x, 2),
        4: np.flipud,
        5: lambda x: x.swapaxes(0, 1),
        6: np.rot90,
        7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
        8: lambda x: np.rot90(x, -1),
    }.items(),
)
def test_a_phones_photo_is_upright(orientation, as_stored, order):
    upright, exif = np.asarray(photo()), Image.Exif()
    exif[0x0112], exif.endian = orientation, order
    content = encoded(Image.fromarray(as_stored(upright)), "JPEG", exif=exif, quality=98, subsampling=0)
    assert size_of(content) == (90, 140)
    for read in (decode, in_the_graph):
        assert np.abs(read(content, (None, None, 3)).astype(int) - upright).mean() < 2


def test_what_is_transparent_is_white():
    assert (decode(encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG"), (2, 2, 3)) == 255).all()


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "is no JPEG"),
        (encoded(photo(), "TIFF"), "is no JPEG"),
        (encoded(photo(), "JPEG")[:-900], "is damaged"),
        (encoded(Image.new("1", (9000, 9000)), "PNG"), "over 80,000,000 pixels"),
        (encoded(Image.new("1", (15000, 15000)), "PNG"), "over 80,000,000 pixels"),
    ],
    ids=range(5),
)
def test_a_bad_picture_is_told_by_its_fault(content, fault):
    with pytest.raises(BadPicture, match=fault):
        decode(content, (8, 8, 3))
