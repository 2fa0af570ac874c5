"""Read a member: from end to end with its checksum, or chosen rows straight from the file."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from isal import isal_zlib

from tapetrain.formats.inflating import Inflater
from tapetrain.formats.members import Member
from tapetrain.storage.file import File, Ranges
from tapetrain.storage.local import Scratch

CHUNK_BYTES = 2**20
_TRANSPOSE_BYTES = 2**25
_LONGEST_READ = 2**30  # One read gives under 2 GiB.
_MOST_RANGES = 2**12  # A range costs more memory than a short one holds.


@dataclass(frozen=True, slots=True)
class StoredRows:
    """Rows that lie one after another in a file."""

    file: Ranges
    start: int

    def read(self, rows: np.ndarray, row_bytes: int, out: np.ndarray, run: int = 1) -> None:
        """Read `run` rows from each of `rows` on into the contiguous array `out`. What adjoins is one range."""
        breaks = np.diff(rows, prepend=0) != run
        breaks[:: max(_LONGEST_READ // (row_bytes * run), 1)] = True
        starts = np.flatnonzero(breaks)
        lengths = (np.append(starts[1:], len(rows)) - starts) * (row_bytes * run)
        self.file.read_ranges((self.start + rows[starts] * row_bytes).tolist(), lengths.tolist(), out)


def read_bytes(member: Member, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Give the array's bytes, in chunks of the given size, and verify the checksum at the end."""
    with member.file.open(member.start, member.stored_size) as stream:
        read = Inflater(member, stream, member.stored_size).read if member.deflated else stream.read
        crc = isal_zlib.crc32(read(member.header_size))
        for chunk in _chunks(member, read, member.data_size, chunk_bytes):
            crc = isal_zlib.crc32(chunk, crc)
            yield chunk
        _verify_rest(member, read, crc)


def _chunks(member: Member, read: Callable[[int], bytes], size: int, chunk_bytes: int) -> Iterator[bytes]:
    for left in range(size, 0, -chunk_bytes):
        chunk = read(count := min(chunk_bytes, left))
        if len(chunk) != count:
            raise member.damaged("it ends early")
        yield chunk


def verify_parts(member: Member, parts: list[tuple[int, int]]) -> None:
    """Verify a stored member from the checksums and the sizes of consecutive parts that make up its array."""
    with member.file.open(member.start) as stream:
        crc = isal_zlib.crc32(stream.read(member.header_size))
        for part_crc, size in parts:
            crc = isal_zlib.crc32_combine(crc, part_crc, size)
        stream.seek(member.data_size, io.SEEK_CUR)
        _verify_rest(member, stream.read, crc)


def _verify_rest(member: Member, read: Callable[[int], bytes], crc: int) -> None:
    """The checksum also covers any bytes after the array."""
    if member.crc is not None:
        for chunk in _chunks(member, read, member.size - member.header_size - member.data_size, CHUNK_BYTES):
            crc = isal_zlib.crc32(chunk, crc)
        member.verify(crc)


def read_array(member: Member) -> np.ndarray:
    flat = np.empty(member.data_size, np.uint8)
    for index, chunk in enumerate(read_bytes(member, CHUNK_BYTES)):
        flat[index * CHUNK_BYTES :][: len(chunk)] = np.frombuffer(chunk, np.uint8)
    return flat.view(member.dtype).reshape(member.shape, order="F" if member.fortran else "C")


def read_rows(member: Member, scratch_dir: str | None) -> Iterator[np.ndarray]:
    """Give a member's rows in order, a bounded number at a time, however it was saved."""
    row_bytes = math.prod(member.shape[1:]) * member.dtype.itemsize
    if not member.fortran:
        for chunk in read_bytes(member, max(CHUNK_BYTES // row_bytes, 1) * row_bytes):
            yield np.frombuffer(chunk, member.dtype).reshape(-1, *member.shape[1:])
    elif member.size <= _TRANSPOSE_BYTES:
        yield np.ascontiguousarray(read_array(member))
    elif member.deflated:
        with closing(Scratch(scratch_dir, member.data_size)) as inflated:
            for index, chunk in enumerate(read_bytes(member, CHUNK_BYTES)):
                inflated.write(index * CHUNK_BYTES, chunk)
            yield from _transposed(member, inflated, 0, row_bytes)
    else:
        for _ in read_bytes(member):  # The checksum follows the file's order, which the rows do not.
            pass
        yield from _transposed(member, member.file, member.start + member.header_size, row_bytes)


def _transposed(member: Member, file: File, start: int, row_bytes: int) -> Iterator[np.ndarray]:
    """In Fortran order, each value of an example is one long column; read a slice of every column."""
    rows, item = member.shape[0], member.dtype.itemsize
    step = max(_TRANSPOSE_BYTES // row_bytes, 1)
    for first in range(0, rows, step):
        count = min(step, rows - first)
        columns = np.empty((row_bytes // item, count), member.dtype)
        offsets = range(start + first * item, start + rows * row_bytes, rows * item)
        for low in range(0, len(columns), _MOST_RANGES):
            out = columns[low : low + _MOST_RANGES]
            file.read_ranges(list(offsets[low : low + _MOST_RANGES]), [count * item] * len(out), out)
        yield np.ascontiguousarray(columns.reshape(*member.shape[:0:-1], count).T)
