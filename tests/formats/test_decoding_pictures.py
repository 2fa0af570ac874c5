"""Python and the SavedModel get the same pixels from a picture, and they are the right ones."""

import io
import struct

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


def bmp(size, bits, compression, header_bytes, after_the_first_40, body):
    extra = after_the_first_40.ljust(header_bytes - 40, b"\0")
    header = struct.pack("<IiiHHI20x", header_bytes, *size, 1, bits, compression) + extra
    return struct.pack("<2sI4xI", b"BM", 14 + len(header) + len(body), 14 + len(header)) + header + body


@pytest.mark.parametrize(
    ("layout", "header_bytes"),
    [("BGRX", 40), ("BGRX", 108), ("XBGR", 56), ("BGRA", 56), ("BGRA", 124), ("ABGR", 108), ("RGBA", 124)],
)
def test_a_bmps_masks_say_which_byte_is_which(layout, header_bytes):
    pixels = np.asarray(photo(mode="RGBA"))
    masks = [255 << 8 * layout.index(channel) for channel in "RGBA" if channel in layout]
    stored = pixels[::-1, :, ["RGBA".index(channel) for channel in layout.replace("X", "A")]]
    content = bmp((140, 90), 32, 3, header_bytes, struct.pack(f"<{len(masks)}I", *masks), stored.tobytes())
    opacity = pixels[..., 3:] / 255 if "A" in layout else 1
    on_white = pixels[..., :3] * opacity + 255 * (1 - opacity)
    for read in (decode, in_the_graph):
        assert np.abs(read(content, (None, None, 3)).astype(float) - on_white).max() <= 1


def test_the_savedmodel_refuses_a_compressed_bmp_that_is_as_long_as_a_plain_one():
    palette, runs = np.arange(256, dtype=np.uint8)[::-1].repeat(4).tobytes(), bytes([3, 7, 3, 9, 2, 1, 0, 1])
    content = bmp((8, 1), 8, 1, 40, palette, runs)
    assert decode(content, (None, None, 1)).ravel().tolist() == [248] * 3 + [246] * 3 + [254] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="is a compressed BMP"):
        in_the_graph(content, (None, None, 1))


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
