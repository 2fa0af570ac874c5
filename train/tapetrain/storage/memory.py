"""Bytes in memory as a file, so that a request's body is read by the code that reads files."""

import io
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from tapetrain.storage.file import Numbers


@dataclass(frozen=True)
class FileInMemory:
    path: str
    content: bytes | bytearray
    version = ""
    slow = False

    @property
    def size(self) -> int:
        return len(self.content)

    def open(self, start: int = 0, prefetch: int = 0) -> AbstractContextManager[BinaryIO]:
        stream = io.BytesIO(self.content)
        stream.seek(start)
        return stream

    def read_ranges(self, offsets: Numbers, lengths: Numbers, out: np.ndarray) -> None:
        ranges = (self.content[offset : offset + length] for offset, length in zip(offsets, lengths, strict=True))
        out.reshape(-1).view(np.uint8).data[:] = b"".join(ranges)
