"""Inflate a member: from its start, or at any place, from states of the inflater that were saved on the way."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib
from isal.igzip_lib import IsalError
from zlib_ng import zlib_ng

from tapetrain.base.hardware import host_cores
from tapetrain.formats.members import MemberInFile
from tapetrain.storage.file import Numbers
from tapetrain.storage.spans import MOST_THREADS, read_in_spans

MOST_STATES = 4096  # Saved states of the inflater in one job. Each takes about 42 kB.
LEAST_SPACING = 2**20  # A block's size. Four times as many states would make reading only a seventh faster.
_STEP_BYTES = 2**18
_SPAN_BYTES = 2**23


class Inflater:
    """Reads the next `packed_bytes` of the stream. isal is the faster one, but only zlib-ng can copy its state."""

    def __init__(self, member: MemberInFile, stream: BinaryIO, packed_bytes: int, state: Any = None) -> None:
        self._member, self._stream, self._unread = member, stream, packed_bytes
        self.state: Any = state or isal_zlib.decompressobj(-15)

    @property
    def packed_left(self) -> int:
        return self._unread + len(self.state.unconsumed_tail)

    def read(self, count: int) -> bytes:
        parts = []
        while count:
            packed = self.state.unconsumed_tail or self._more()
            try:
                part = self.state.decompress(packed, count)
            except (IsalError, zlib_ng.error):  # type: ignore[misc]  # Their stubs call them instances.
                raise self._member.damaged("it does not inflate") from None
            if not part and (self.state.eof or not packed):
                raise self._member.damaged("it ends early")
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def _more(self) -> bytes:
        packed = self._stream.read(min(self._unread, _STEP_BYTES))
        self._unread -= len(packed)
        return packed


class _Entry(NamedTuple):
    """A place where inflating can start."""

    inflated: int
    packed: int
    state: Any  # None at the member's ends.


def spacing_for(total_bytes: int) -> int:
    return max(total_bytes // MOST_STATES + 1, LEAST_SPACING)


class InflatedMember:
    """A deflated member, read by ranges of its inflated bytes."""

    slow = True

    def __init__(self, member: MemberInFile) -> None:
        self._member, self._spacing = member, member.size
        self._entries = [_Entry(0, 0, None), _Entry(member.size, member.stored_size, None)]

    def index(self, spacing: int) -> Iterator[int]:
        """Inflate it all once, save a state every `spacing` bytes, and verify the checksum. Yields the bytes done."""
        member, crc, self._spacing = self._member, 0, spacing
        with member.file.open(member.start, member.stored_size) as stream:
            inflater = Inflater(member, stream, member.stored_size, zlib_ng.decompressobj(-15))
            for start in range(0, member.size, spacing):
                if start:
                    state = inflater.state.copy()
                    ahead = state.decompress(b"", 1)  # Or the copy would keep the input that it has not used yet.
                    packed = member.stored_size - inflater.packed_left
                    self._entries.insert(-1, _Entry(start + len(ahead), packed, state))
                for count in _steps(min(spacing, member.size - start)):
                    crc = isal_zlib.crc32(inflater.read(count), crc)
                    yield count
        member.verify(crc)

    def read_ranges(self, offsets: Numbers, lengths: Numbers, out: np.ndarray) -> None:
        threads = MOST_THREADS if self._member.file.slow else min(host_cores(), MOST_THREADS)
        # On average, a new start costs as much as going on through a gap of half the spacing.
        gap = self._spacing // 2
        read_in_spans(self._span, offsets, lengths, out, widest_gap=gap, span_bytes=_SPAN_BYTES, threads=threads)

    def _span(self, start: int, stop: int) -> bytes:
        member, place = self._member, attrgetter("inflated")
        first = self._entries[bisect_right(self._entries, start, key=place) - 1]
        packed_bytes = self._entries[bisect_left(self._entries, stop, key=place)].packed - first.packed
        with member.file.open(member.start + first.packed, packed_bytes) as stream:
            inflater = Inflater(member, stream, packed_bytes, first.state and first.state.copy())
            for count in _steps(start - first.inflated):
                inflater.read(count)
            return inflater.read(stop - start)


def _steps(count: int) -> Iterator[int]:
    return (min(left, _STEP_BYTES) for left in range(count, 0, -_STEP_BYTES))
