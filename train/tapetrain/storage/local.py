"""Files on a local disk or a mounted folder."""

import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise, repeat
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tapetrain.base.errors import InputError, JobError

_READ_AHEAD_BYTES = 2**25
_HINT_BYTES = 2**17  # Linux cuts a longer hint down to the device's read-ahead.
_SMALL_READ, _LONG_READ = 2**10, 2**18
_THREADS = 4


class LocalFile:
    """A file as it was when the job first saw it. It is open only during a read, however many shards there are."""

    slow = False

    def __init__(self, path: Path) -> None:
        try:
            with io.FileIO(path) as stream:
                status = os.fstat(stream.fileno())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        self.path, self.size, self.version = path, status.st_size, str(status.st_mtime_ns)

    def read_ranges(self, offsets: list[int], lengths: list[int], out: np.ndarray) -> None:
        target = out.reshape(-1).view(np.uint8).data
        with self._descriptor() as descriptor:
            is_cold = not _cached(descriptor, offsets[:: len(offsets) // 8 + 1])
            are_long = out.nbytes >= len(offsets) * _LONG_READ
            # Either hints or threads make the disk's reads overlap. For a long read, the hints would cost more.
            if is_cold and not are_long:
                _prefetch(descriptor, offsets, lengths)
            if out.nbytes < len(offsets) * _SMALL_READ:  # A copy of so little is cheaper than a view to read into.
                content = b"".join(map(os.pread, repeat(descriptor), lengths, offsets))
                count = len(content)
                target[:count] = content
            else:
                buffers = [(target[low:high],) for low, high in pairwise(accumulate(lengths, initial=0))]
                if is_cold and are_long:
                    with ThreadPoolExecutor(_THREADS) as pool:
                        count = sum(pool.map(os.preadv, repeat(descriptor), buffers, offsets))
                else:
                    count = sum(map(os.preadv, repeat(descriptor), buffers, offsets))
        if count != out.nbytes:
            raise JobError(f"A read gave {count:,} of {out.nbytes:,} bytes. The storage is failing.")

    @contextmanager
    def open(self, start: int = 0, prefetch: int = 0) -> Iterator[BinaryIO]:
        with self._descriptor() as descriptor, io.FileIO(descriptor, closefd=False) as raw:
            raw.seek(start)
            yield _PrefetchingReader(raw, start, start + prefetch) if prefetch > _HINT_BYTES else io.BufferedReader(raw)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                yield descriptor
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise JobError(f"Cannot read {self.path} any more: {error.strerror}.") from None
        if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version):
            raise JobError(f"{self.path} changed while the job was reading it. Keep data unchanged during a run.")


class _PrefetchingReader(io.BufferedReader):
    def __init__(self, raw: io.FileIO, start: int, end: int) -> None:
        super().__init__(raw)
        self.prefetched, self.end = start, end

    def read(self, count: int | None = -1) -> bytes:
        if self.prefetched < self.end:
            start, self.prefetched = self.prefetched, min(self.tell() + _READ_AHEAD_BYTES, self.end)
            with suppress(OSError):
                _prefetch(self.fileno(), [start], [self.prefetched - start])
        return super().read(count)


def _cached(descriptor: int, offsets: list[int]) -> bool:
    """Tell from a few probes whether ranges are in the page cache, where prefetching them would be waste."""
    if len(offsets) == 1 or not hasattr(os, "RWF_NOWAIT"):
        return True
    try:
        return all(os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) for offset in offsets)
    except OSError:  # Not cached, or the file system cannot tell. A real fault comes again in the read.
        return False


def _prefetch(descriptor: int, offsets: list[int], lengths: list[int]) -> None:
    if hasattr(os, "posix_fadvise"):
        for offset, length in zip(offsets, lengths, strict=True):
            for done in range(0, length, _HINT_BYTES):
                os.posix_fadvise(descriptor, offset + done, min(length - done, _HINT_BYTES), os.POSIX_FADV_WILLNEED)
