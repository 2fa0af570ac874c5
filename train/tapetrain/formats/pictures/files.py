"""The pictures that a column of paths names, as an array whose rows are decoded when they are first read."""

import math
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from isal import isal_zlib

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.hardware import host_cores
from tapetrain.base.schema import PictureShape, TableColumn
from tapetrain.formats.members import Member, Rows, StoredRows
from tapetrain.formats.pictures.decoding import MAX_BYTES, BadPicture, decode, size_of
from tapetrain.formats.sources import Array
from tapetrain.storage import scratch
from tapetrain.storage.file import Place
from tapetrain.storage.spans import MOST_THREADS, ahead, in_threads

T = TypeVar("T")
_AT_ONCE, _SAMPLED, _SECONDS_TO_COUNT = 64, 32, 60
_SHARE_OF_SCRATCH = 0.5


def place_of(folder: Place, cell: str) -> Place:
    """Where a cell points, from the folder of its table."""
    cell = cell.strip()
    if cell.startswith("s3://"):
        return cell
    if isinstance(folder, Path):
        return folder / cell.replace("\\", "/")
    return "s3://" + posixpath.normpath(posixpath.join(folder.removeprefix("s3://"), cell.replace("\\", "/")))


@dataclass(frozen=True, eq=False)
class Paths:
    """One table's column of paths."""

    cells: Rows
    dtype: np.dtype
    count: int
    table: Place
    folder: Place
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _refusals: list[InputError] = field(default_factory=list)

    @property
    def threads(self) -> int:
        return host_cores() if isinstance(self.folder, Path) else max(host_cores(), 2 * MOST_THREADS)

    def take(self, rows: np.ndarray) -> list[Place]:
        return [place_of(self.folder, cell) for cell in self.as_written(rows)]

    def as_written(self, rows: np.ndarray) -> list[str]:
        self.cells.read(rows, self.dtype.itemsize, cells := np.empty(len(rows), self.dtype))
        return [cell.decode() for cell in cells.tolist()]

    def __iter__(self) -> Iterator[Place]:
        for start in range(0, self.count, 4096):
            yield from self.take(np.arange(start, min(start + 4096, self.count)))

    def _content(self, place: Place) -> bytes:
        try:
            if isinstance(place, Path):
                with place.open("rb") as file:
                    content = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES + 1))
            else:
                content = self._from_s3(place, MAX_BYTES + 1)
        except OSError as error:
            raise BadPicture(f"cannot be read ({error.strerror})") from None
        if len(content) > MAX_BYTES:
            raise BadPicture(f"is over the limit of {console.size(MAX_BYTES)}")
        return content

    @cached_property
    def _from_s3(self) -> Callable[[str, int], bytes]:
        from tapetrain.storage import s3  # Late, since most jobs never need boto3.

        return partial(s3.read_object, s3.reader())

    def checksum(self) -> int:
        """Of a few files' bytes, and of the size of each one on a disk."""
        crc = 0
        for place in self.take(np.unique(np.linspace(0, self.count - 1, _SAMPLED, dtype=np.int64))):
            with suppress(BadPicture):  # The checking pass names it.
                crc = isal_zlib.crc32(self._content(place), crc)
        for place in self:
            with suppress(OSError):
                crc = isal_zlib.crc32(b"%d " % place.stat().st_size, crc) if isinstance(place, Path) else crc
        return crc

    def _refusal(self, place: Place, bad: BadPicture) -> InputError:
        """Name this picture, and count the others that cannot be read, for a minute at most."""

        def is_broken(other: Place) -> bool:
            with suppress(BadPicture):
                decode(self._content(other), (1, 1, 3))
                return False
            return other != place

        deadline = time.monotonic() + _SECONDS_TO_COUNT
        with console.progress("Counting the broken pictures"):
            others = sum(ahead(is_broken, takewhile(lambda _: time.monotonic() < deadline, self), self.threads))
        if others + 1 == self.count > 1:
            return InputError(
                f"The picture {place} {bad}, and no other can be read. A table's paths start from its own folder. "
                "To train without these pictures, put their column in ignore_keys."
            )
        count = f"{'at least ' if time.monotonic() > deadline else ''}{others:,}"
        more = f", and {count} more cannot be read. Mend them, or leave them" if others else ". Mend it, or leave it"
        return InputError(f"The picture {place} {bad}{more} out.")

    def read(self, place: Place, reading: Callable[[bytes], T]) -> T:
        try:
            return reading(self._content(place))
        except BadPicture as bad:
            with self._lock:  # Several threads may meet a broken one.
                self._refusals[:] = self._refusals or [self._refusal(place, bad)]
            raise self._refusals[0] from None


class PictureRows:
    """Decodes on all cores. With `keeps`, the pixels go into scratch space for as many rows as it has room for."""

    slow = False

    def __init__(self, paths: Paths, shape: PictureShape, keeps: bool) -> None:
        self.paths, self._shape = paths, shape
        self._bytes = math.prod(size or 0 for size in shape)
        room = int(_SHARE_OF_SCRATCH * scratch.free_bytes()) // self._bytes if keeps and self._bytes else 0
        self._room, self._is_kept = min(room, paths.count), np.zeros(paths.count, bool)
        self._file = scratch.ScratchFile(self._room * self._bytes)

    def read(self, rows: np.ndarray, row_bytes: int, out: np.ndarray, run: int = 1) -> None:
        rows = (rows[:, None] + np.arange(run)).ravel()
        out, is_kept = out.reshape(len(rows), -1), self._is_kept[rows]
        if is_kept.all():
            StoredRows(self._file, 0).read(rows, row_bytes, out)
            return
        places = self.paths.take(rows)

        def fill(number: int) -> None:
            if is_kept[number]:
                StoredRows(self._file, 0).read(rows[number, None], row_bytes, out[number])
            else:
                out[number] = self._decoded(int(rows[number]), places[number]).ravel()

        in_threads(fill, range(len(rows)), self.paths.threads)

    def _decoded(self, row: int, place: Place) -> np.ndarray:
        pixels = self.paths.read(place, partial(decode, shape=self._shape))
        if row < self._room:
            with suppress(OSError):  # A full disk only costs time.
                self._file.write(row * self._bytes, pixels.tobytes())
                self._is_kept[row] = True
        return pixels


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class PictureMember(Member):
    reader: PictureRows
    checksum: str

    def fingerprint(self) -> str:
        return self.checksum

    def rows(self) -> PictureRows:
        return self.reader

    def file_of(self, row: int) -> Place:
        return self.reader.paths.take(np.array([row]))[0]

    def scan(self) -> Iterator[np.ndarray]:
        step = max(min(_AT_ONCE, 2**24 // math.prod(self.shape[1:])), self.reader.paths.threads)
        for start in range(0, self.shape[0], step):
            chunk = np.empty((min(step, self.shape[0] - start), *self.shape[1:]), np.uint8)
            self.reader.read(np.array([start]), chunk[0].nbytes, chunk, len(chunk))
            yield chunk


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class OnePicture(PictureMember):
    """A picture at its own size."""

    row: int

    def rows(self) -> None:  # type: ignore[override]
        return None

    def file_of(self, row: int) -> Place:
        return self.path

    def whole(self) -> np.ndarray:
        self.reader.read(np.array([self.row]), 0, pixels := np.empty(self.shape, np.uint8))
        return pixels


def array_of(path: Place, key: str, column: TableColumn, paths: Paths, checksum: str, keeps: bool) -> Array:
    assert column.pixels
    (height, width, channels), dtype = column.pixels, np.dtype(np.uint8)
    common: dict[str, Any] = {
        "picture": column,
        "reader": PictureRows(paths, column.pixels, keeps),
        "checksum": checksum,
    }
    if (height and width) or not paths.count:
        return Array(
            key, (PictureMember(path, key, (paths.count, height or 1, width or 1, channels), dtype, **common),)
        )
    sizes = list(ahead(lambda place: (place, paths.read(place, size_of)), paths, paths.threads))
    members = (
        OnePicture(place, key, (*size, channels), dtype, row=row, **common) for row, (place, size) in enumerate(sizes)
    )
    return Array(key, tuple(members), tuple(range(paths.count)))
