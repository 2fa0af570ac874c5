"""Decode pictures inside the SavedModel, as formats/pictures/decoding.py does in Python."""

from functools import partial

import numpy as np

from tapetrain.base.runtime import tf
from tapetrain.base.schema import PictureShape
from tapetrain.formats.pictures.decoding import encoded

_BMP_WITH_MASKS = 3  # Its header's number for the compression.
_EXIF_BYTES = 4096  # The orientation is among the first tags.
# The orientation's tag, type and count, in either byte order. Its value is the next byte.
_ORIENTATION_TAGS = (b"\x01\x12\x00\x03\x00\x00\x00\x01\x00", b"\x12\x01\x03\x00\x01\x00\x00\x00")


def decode(contents: tf.Tensor, shape: PictureShape) -> tf.Tensor:
    """From a batch of encoded files to their pixels. With an open size, they must be of one size."""
    return tf.map_fn(partial(_one, shape=shape), contents, fn_output_signature=tf.TensorSpec(shape, tf.uint8))


def encode(pixels: np.ndarray) -> np.ndarray:
    """Files that decode to exactly these pixels."""
    return np.array([encoded(picture, "PNG") for picture in pixels], object)


def _one(content: tf.Tensor, shape: PictureShape) -> tf.Tensor:
    height, width, channels = shape
    side = max(height, width) if height and width else None
    pixels = tf.cond(tf.io.is_jpeg(content), lambda: _upright(content, _jpeg(content, side)), lambda: _other(content))
    if height and width:
        # As in Pillow, the rows are resized first, and each pass is rounded.
        for size in ((tf.shape(pixels)[0], width), (height, width)):
            pixels = tf.floor(tf.image.resize(pixels, size, antialias=True) + 0.5)
    if channels == 1:
        pixels = tf.floor(tf.tensordot(tf.cast(pixels, tf.float32), [[0.299], [0.587], [0.114]], 1) + 0.5)
    return tf.ensure_shape(tf.cast(pixels, tf.uint8), shape)


def _jpeg(content: tf.Tensor, side: int | None) -> tf.Tensor:
    """Decode at the smallest of the format's scales that leaves both sides at least `side` long."""
    ratios = (1, 2, 4, 8)
    ways = [partial(tf.io.decode_jpeg, content, 3, ratio, dct_method="INTEGER_ACCURATE") for ratio in ratios]
    if side is None:
        return ways[0]()
    scale = tf.reduce_min(tf.image.extract_jpeg_shape(content)[:2]) // side
    return tf.switch_case(tf.reduce_sum(tf.cast(scale >= tf.constant(ratios[1:]), tf.int32)), ways)


def _other(content: tf.Tensor) -> tf.Tensor:
    """The file has one channel or three, and perhaps one more for its opacity."""
    pixels = tf.io.decode_image(content, expand_animations=False)
    pixels = tf.ensure_shape(pixels, (None, None, None))
    is_bmp = tf.strings.substr(content, 0, 2) == b"BM"
    pixels = tf.cast(tf.cond(is_bmp, lambda: _colours_of_a_bmp(content, pixels), lambda: pixels), tf.float32)
    channels = tf.shape(pixels)[2]
    colours = tf.gather(pixels, tf.where(channels < 3, [0, 0, 0], [0, 1, 2]), axis=2)
    opacity = tf.where(channels % 2 == 0, pixels[..., -1:] / 255, 1.0)
    return tf.cast(colours * opacity + 255 * (1 - opacity) + 0.5, tf.uint8)


def _colours_of_a_bmp(content: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    """TensorFlow ignores a BMP's palette, its masks and its compression, and gives the pixels' bytes."""
    head = tf.io.decode_raw(content, tf.uint8, fixed_length=2048)
    header_bytes, compression = tf.cast(head[14], tf.int32), head[30]
    has_masks = compression == _BMP_WITH_MASKS
    tf.debugging.Assert(has_masks | (compression == 0), ["The picture is a compressed BMP. Send it as a PNG."])

    def from_the_palette() -> tf.Tensor:
        palette = tf.reshape(head[14 + header_bytes :][:1024], (256, 4))[:, 2::-1]
        return tf.gather(palette, tf.cast(pixels[..., 0], tf.int32))

    def by_the_masks() -> tf.Tensor:
        masks = tf.reshape(head[54:70], (4, 4))  # Each marks a byte: that of red, green, blue and the opacity.
        masks = tf.gather(masks, [2, 1, 0, 3], axis=1)  # TensorFlow has swapped the first byte and the third.
        has_opacity = (header_bytes >= 56) & (tf.reduce_max(masks[3]) > 0)
        channels = tf.argmax(masks, axis=1)[: tf.where(has_opacity, 4, 3)]
        return tf.cond(tf.reduce_max(masks[0]) > 0, lambda: tf.gather(pixels, channels, axis=2), lambda: pixels)

    depth = tf.shape(pixels)[2]
    return tf.case([(depth == 1, from_the_palette), (has_masks & (depth == 4), by_the_masks)], lambda: pixels[..., :3])


def _upright(content: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    head = tf.io.decode_raw(content, tf.uint8, fixed_length=_EXIF_BYTES)
    runs = tf.gather(head, tf.range(_EXIF_BYTES - 10)[:, None] + tf.range(10))
    values = [
        tf.boolean_mask(runs[:, len(tag)], tf.reduce_all(runs[:, : len(tag)] == list(tag), axis=1))
        for tag in _ORIENTATION_TAGS
    ]
    orientation = tf.concat([*values, tf.ones(1, tf.uint8)], axis=0)[0]

    def is_among(*numbers: int) -> tf.Tensor:
        return tf.reduce_any(orientation == list(numbers))

    turned = tf.cond(is_among(5, 6, 7, 8), lambda: tf.transpose(pixels, (1, 0, 2)), lambda: pixels)
    return tf.reverse(turned, tf.boolean_mask([0, 1], [is_among(3, 4, 7, 8), is_among(2, 3, 6, 7)]))
