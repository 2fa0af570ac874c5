"""The pictures of a request, as its body or as {"b64": ...} in JSON. A request can never name a file."""

import base64
import binascii
from typing import Any

import numpy as np

from tapetrain.base.hardware import host_cores
from tapetrain.base.schema import TableColumn
from tapetrain.formats.pictures.decoding import BadPicture, decode
from tapetrain.serving.server.messages import Refusal
from tapetrain.storage.spans import in_threads

MOST_BYTES_OF_PIXELS = 2**28


def pixels_of(column: TableColumn, cells: list[Any]) -> np.ndarray:
    shape, total = column.pixels, 0
    assert shape

    def decoded(number: int) -> np.ndarray:
        nonlocal total
        try:
            pixels = decode(_content(cells[number]), shape)
        except BadPicture as bad:
            raise Refusal(f"The picture {column.name!r} of example {number} {bad}.") from None
        if (total := total + pixels.nbytes) > MOST_BYTES_OF_PIXELS:
            raise Refusal(f"The pictures have over {MOST_BYTES_OF_PIXELS:,} values. Send fewer at once.", 413)
        return pixels

    pictures = in_threads(decoded, range(len(cells)), host_cores() if cells[1:] else 1)
    if len({pixels.shape for pixels in pictures}) > 1:
        raise Refusal("The model takes pictures at their own size, so those of one request must have the same size.")
    return np.stack(pictures)


def _content(cell: Any) -> bytes:
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if not (isinstance(cell, dict) and isinstance(cell.get("b64"), str)):
        raise BadPicture('must be {"b64": "..."}, with the bytes of its file in base64')
    try:
        return base64.b64decode(cell["b64"].replace("-", "+").replace("_", "/"))
    except (binascii.Error, ValueError) as error:
        raise BadPicture(f"is not in base64 ({error})") from None
