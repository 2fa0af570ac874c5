"""The arrays of an archive, found from its headers alone: where each lies, its shape and its type."""

import hashlib
import io
import math
import struct
import warnings
import zipfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePath
from typing import BinaryIO

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from tapetrain.base.errors import InputError
from tapetrain.storage.file import File, Place

MAX_MEMBERS = 1_000_000
_HEADER_BYTES = 10_016  # NumPy's own limit on a header, and what comes before it.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclass(frozen=True, slots=True)
class Member:
    file: File
    key: str
    start: int  # Of the member's bytes in the file.
    stored_size: int
    size: int  # Once inflated, with its .npy header.
    crc: int | None = None  # A bare .npy file has none.
    deflated: bool = False
    header_size: int = 0
    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype("V0")  # noqa: RUF009
    fortran: bool = False
    fault: str | None = None  # Matters only if the member is chosen.

    def __str__(self) -> str:
        return f"{self.key!r} in {self.file.path}"

    @property
    def data_size(self) -> int:
        """Without the header, and without any bytes after the array, which NumPy passes over too."""
        return self.size - self.header_size if self.dtype.hasobject else math.prod(self.shape) * self.dtype.itemsize

    def damaged(self, sign: str) -> InputError:
        return InputError(f"{self} is damaged: {sign}. Copy or save the file again.")

    def verify(self, crc: int) -> None:
        if self.crc not in (None, crc):
            raise self.damaged("its checksum does not match")

    def fingerprint(self) -> str:
        """Identify the content without reading it all."""
        if self.crc is not None:
            return f"{self.size}:{self.crc}"
        offsets = list(range(0, self.size, max(self.size // 64, 2**16)))
        lengths = [min(self.size - offset, 2**16) for offset in offsets]
        self.file.read_ranges(offsets, lengths, samples := np.empty(sum(lengths), np.uint8))
        return f"{self.size}:{hashlib.sha256(samples.data).hexdigest()}"


@dataclass(frozen=True, slots=True)
class MemberElsewhere(Member):
    """What another host has said about a member of one of its own files."""

    its_fingerprint: str = ""

    def fingerprint(self) -> str:
        return self.its_fingerprint


@dataclass(frozen=True)
class Array:
    """One member with a row per example, or numbered members that are one example each."""

    key: str
    members: tuple[Member, ...]
    numbers: tuple[int, ...] | None = None

    def __str__(self) -> str:
        first = self.members[0]
        if self.numbers:
            return f"{self.key!r} ({len(self.members):,} numbered members)"
        return f"{self.key!r} (unreadable)" if first.fault else f"{self.key!r} {first.shape} {first.dtype}"


def list_members(file: File) -> list[Member]:
    """List an .npz file's members, or the one array of an .npy file."""
    with file.open() as stream:
        try:
            if (lead := stream.read(64)).startswith(npy.MAGIC_PREFIX):
                return [_with_header(Member(file, PurePath(file.path).stem, 0, file.size, file.size), stream)]
            return [_with_header(_locate(file, stream, entry), stream) for entry in _entries(file.path, stream, lead)]
        except OSError as error:
            raise InputError(f"Cannot read {file.path}: {error.strerror}.") from None


def _read(stream: BinaryIO, offset: int, count: int) -> bytes:
    stream.seek(offset)
    return stream.read(count)


def _entries(path: Place, stream: BinaryIO, lead: bytes) -> list[zipfile.ZipInfo]:
    if lead.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    if not lead.startswith(b"PK"):
        found = f"starts with {lead[:8]!r}" if lead else "is empty"
        raise InputError(f"{path} is not an .npz archive: it {found}. Save the arrays with np.savez.")
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error):
        raise InputError(
            f"{path} is truncated or damaged: the index at its end is unreadable. Copy or save the file again."
        ) from None
    if len(entries) > MAX_MEMBERS:
        raise InputError(f"{path} has {len(entries):,} members; the limit is {MAX_MEMBERS:,}. Split it into shards.")
    return entries


def _locate(file: File, stream: BinaryIO, entry: zipfile.ZipInfo) -> Member:
    key, deflated = entry.filename.removesuffix(".npy"), entry.compress_type == zipfile.ZIP_DEFLATED
    member = Member(file, key, 0, entry.compress_size, entry.file_size, entry.CRC, deflated)
    if not 0 <= entry.header_offset <= file.size - _LOCAL_HEADER.size:
        raise member.damaged("it lies outside the file")
    # Only the local header tells where the data starts: its extra field may differ from the index's.
    magic, name_size, extra_size = _LOCAL_HEADER.unpack(_read(stream, entry.header_offset, _LOCAL_HEADER.size))
    name = stream.read(name_size)
    start = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
    if magic != b"PK\x03\x04" or entry.orig_filename not in (name.decode("cp437"), name.decode(errors="replace")):
        raise member.damaged("its header does not match the archive's index")
    if start + entry.compress_size > file.size:
        raise member.damaged("it runs past the end of the file")
    if entry.flag_bits & 1 or not (deflated or entry.compress_type == zipfile.ZIP_STORED):
        return replace(member, fault="it is encrypted, or compressed by another method than deflate")
    if not deflated and entry.compress_size != entry.file_size:
        raise member.damaged("its two sizes disagree")
    return replace(member, start=start)


def _with_header(member: Member, stream: BinaryIO) -> Member:
    if member.fault:
        return member
    lead = _read(stream, member.start, min(member.stored_size, _HEADER_BYTES))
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
