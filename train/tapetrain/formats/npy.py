"""The .npy format: a header and one array, in a file of its own or as a member of an .npz archive."""

import hashlib
import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePath
from typing import BinaryIO

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from tapetrain.base.hardware import host_cores
from tapetrain.base.recycling import Recycler
from tapetrain.formats import members
from tapetrain.formats.inflating import Inflater
from tapetrain.formats.members import MemberInFile, StoredRows
from tapetrain.formats.pickles import read_objects
from tapetrain.storage.file import File
from tapetrain.storage.scratch import ScratchFile
from tapetrain.storage.spans import MOST_THREADS, ahead

_HEADER_BYTES = 10_016  # NumPy's own limit on a header, and what comes before it.
_TRANSPOSE_BYTES = 2**25
_CHUNKS_IN_A_READ, _MOST_BYTES_AHEAD = 4, 2**27
_THREADS_FOR_A_DISK = 4  # With fewer, it would stand idle between reads.
_MOST_RANGES = 2**12  # A range costs more memory than a short one holds.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class NpyMember(MemberInFile):
    header_size: int = 0
    fortran: bool = False

    @property
    def data_size(self) -> int:
        """The array's size, without the header or any trailing bytes, which NumPy ignores too."""
        return self.size - self.header_size if self.dtype.hasobject else math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_sampled(self) -> bool:
        """Whether the fingerprint leaves some of the bytes out."""
        return self.crc is None and self.size > 64 * 2**16

    def fingerprint(self) -> str:
        if self.crc is not None:
            return f"{self.size}:{self.crc}"
        offsets = list(range(0, self.size, max(self.size // 64, 2**16)))
        lengths = [min(self.size - offset, 2**16) for offset in offsets]
        self.file.read_ranges(offsets, lengths, samples := np.empty(sum(lengths), np.uint8))
        return f"{self.size}:{hashlib.sha256(samples.data).hexdigest()}"

    def rows(self) -> StoredRows | None:
        return None if self.deflated or self.fortran else StoredRows(self.file, self.start + self.header_size)

    def scan(self) -> Iterator[np.ndarray]:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if not (self.fortran or self.deflated) and self.data_size > _CHUNKS_IN_A_READ * members.CHUNK_BYTES:
            yield from self._scan_on_threads(row_bytes)
        elif not self.fortran:
            for chunk in read_bytes(self, max(members.CHUNK_BYTES // row_bytes, 1) * row_bytes):
                yield np.frombuffer(chunk, self.dtype).reshape(-1, *self.shape[1:])
        elif self.size <= _TRANSPOSE_BYTES:
            yield np.ascontiguousarray(self.whole())
        elif self.deflated:
            with closing(ScratchFile(self.data_size)) as inflated:
                for index, chunk in enumerate(read_bytes(self, members.CHUNK_BYTES)):
                    inflated.write(index * members.CHUNK_BYTES, chunk)
                yield from _transposed(self, inflated, 0, row_bytes)
        else:
            for _ in read_bytes(self):  # The checksum follows the file's order, which the rows do not.
                pass
            yield from _transposed(self, self.file, self.start + self.header_size, row_bytes)

    def _scan_on_threads(self, row_bytes: int) -> Iterator[np.ndarray]:
        """Threads read the next parts and take their checksums, while the caller works on this one."""
        step, recycler, stored = max(members.CHUNK_BYTES // row_bytes, 1), Recycler(), self.rows()
        assert stored

        def read(first: int) -> tuple[np.ndarray, int]:
            part = recycler.empty((min(_CHUNKS_IN_A_READ * step, self.shape[0] - first), *self.shape[1:]), self.dtype)
            stored.read(np.arange(first, first + len(part)), row_bytes, part)
            return part, isal_zlib.crc32(part.reshape(-1).view(np.uint8).data)

        checksums = []
        threads = MOST_THREADS if self.file.slow else min(max(host_cores(), _THREADS_FOR_A_DISK), MOST_THREADS)
        threads = max(min(threads, _MOST_BYTES_AHEAD // (_CHUNKS_IN_A_READ * row_bytes)), 1)
        for part, crc in ahead(read, range(0, self.shape[0], _CHUNKS_IN_A_READ * step), threads):
            checksums.append((crc, part.nbytes))
            yield part  # Whole, since threads that work on less queue for Python's lock.
        self.verify_parts(checksums)

    def whole(self) -> np.ndarray:
        flat = np.empty(self.data_size, np.uint8)
        for index, chunk in enumerate(read_bytes(self, members.CHUNK_BYTES)):
            flat[index * members.CHUNK_BYTES :][: len(chunk)] = np.frombuffer(chunk, np.uint8)
        return flat.view(self.dtype).reshape(self.shape, order="F" if self.fortran else "C")

    def objects(self) -> np.ndarray | list[np.ndarray]:
        return read_objects(self, read_bytes(self))

    def verify_parts(self, parts: list[tuple[int, int]]) -> None:
        with self.file.open(self.start) as stream:
            crc = isal_zlib.crc32(stream.read(self.header_size))
            for part_crc, size in parts:
                crc = isal_zlib.crc32_combine(crc, part_crc, size)
            stream.seek(self.data_size, io.SEEK_CUR)
            _verify_rest(self, stream.read, crc)


def member_of(file: File, stream: BinaryIO) -> NpyMember:
    """Describe the one array of an .npy file. Its key is the file's name."""
    key = PurePath(file.path).stem
    return with_header(NpyMember(file.path, key, file=file, start=0, stored_size=file.size, size=file.size), stream)


def with_header(member: NpyMember, stream: BinaryIO) -> NpyMember:
    if member.fault:
        return member
    stream.seek(member.start)
    lead = stream.read(min(member.stored_size, _HEADER_BYTES))
    try:
        if member.deflated:
            lead = isal_zlib.decompressobj(-15).decompress(lead, _HEADER_BYTES)
        length_end = 10 if lead[6:7] == b"\x01" else 12
        header_size = length_end + int.from_bytes(lead[8:length_end], "little")
        shape, fortran, dtype = _parse_header(lead[:header_size])
    except Exception:  # NumPy's parser lets many kinds out: ValueError, TokenError, TypeError, ...
        return replace(member, fault="it has no readable .npy header")
    fortran = fortran and sum(length > 1 for length in shape) > 1
    needed, held = math.prod(shape) * dtype.itemsize, member.size - header_size
    fits = min(shape, default=0) >= 0 and (dtype.hasobject or needed <= held)
    fault = None if fits else f"its header says {shape} of {dtype}, {needed:,} bytes, but it holds {held:,}"
    return replace(member, header_size=header_size, shape=shape, dtype=dtype, fortran=fortran, fault=fault)


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):  # NumPy warns about Python 2's headers.
        return read(stream)


def read_bytes(member: NpyMember, chunk_bytes: int = members.CHUNK_BYTES) -> Iterator[bytes]:
    """Give the array's bytes, in chunks of the given size, and verify the checksum at the end."""
    with member.file.open(member.start, member.stored_size) as stream:
        read = Inflater(member, stream, member.stored_size).read if member.deflated else stream.read
        crc = isal_zlib.crc32(read(member.header_size))
        for chunk in _chunks(member, read, member.data_size, chunk_bytes):
            crc = isal_zlib.crc32(chunk, crc)
            yield chunk
        _verify_rest(member, read, crc)


def _chunks(member: NpyMember, read: Callable[[int], bytes], size: int, chunk_bytes: int) -> Iterator[bytes]:
    for left in range(size, 0, -chunk_bytes):
        chunk = read(count := min(chunk_bytes, left))
        if len(chunk) != count:
            raise member.damaged("it ends early")
        yield chunk


def _verify_rest(member: NpyMember, read: Callable[[int], bytes], crc: int) -> None:
    """Finish the checksum over any bytes after the array, and verify it."""
    if member.crc is not None:
        for chunk in _chunks(member, read, member.size - member.header_size - member.data_size, members.CHUNK_BYTES):
            crc = isal_zlib.crc32(chunk, crc)
        member.verify(crc)


def _transposed(member: NpyMember, file: File, start: int, row_bytes: int) -> Iterator[np.ndarray]:
    """Give a Fortran-order array's rows. Each feature is one long run in the file, so read a slice of every run."""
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
