"""Files on a local disk or a mounted folder."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tapetrain.base.errors import InputError, JobError
from tapetrain.storage.batched_reads import Wanted, read_at_once
from tapetrain.storage.file import Numbers
from tapetrain.storage.spans import in_threads

_READ_AHEAD_BYTES = 2**25
_HINT_BYTES = 2**17  # Linux cuts a longer hint down to the device's read-ahead.
_LONG_READ = 2**18
_THREADS = 4
_MOST_OPEN = 32  # Files, for each thread. Many systems allow a process only 1,024.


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

    def read_ranges(self, offsets: Numbers, lengths: Numbers, out: np.ndarray) -> None:
        sizes = np.asarray(lengths, np.int64)
        wanted = Wanted(np.zeros_like(sizes), np.asarray(offsets, np.int64), sizes, np.cumsum(sizes) - sizes)
        read_files([self], wanted, out)

    @contextmanager
    def open(self, start: int = 0, prefetch: int = 0) -> Iterator[BinaryIO]:
        with self.descriptor() as descriptor, io.FileIO(descriptor, closefd=False) as raw:
            raw.seek(start)
            yield _PrefetchingReader(raw, start, start + prefetch) if prefetch > _HINT_BYTES else io.BufferedReader(raw)

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                yield descriptor
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version):
            raise JobError(f"{self.path} changed while the job was reading it. Keep data unchanged during a run.")


def read_files(files: list[LocalFile], wanted: Wanted, out: np.ndarray) -> None:
    """Read ranges of several files into the contiguous array `out`."""
    assert out.flags.c_contiguous, "or a copy would be filled"
    target, missing = out.reshape(-1).view(np.uint8), 0
    for some in _by_few_files(wanted) if len(files) > _MOST_OPEN else [wanted]:
        with ExitStack() as open_files:
            descriptors, paths = np.zeros(len(files), np.int64), {}
            for number in np.flatnonzero(np.bincount(some.files)).tolist():
                descriptors[number] = descriptor = open_files.enter_context(files[number].descriptor())
                paths[descriptor] = files[number].path
            opened = some._replace(files=descriptors[some.files])
            missing += _read_one_by_one(_read_together(opened, target), target, paths)
    if missing:
        expected = int(wanted.lengths.sum())
        raise JobError(f"A read gave {expected - missing:,} of {expected:,} bytes. The storage is failing.")


def _by_few_files(wanted: Wanted) -> Iterator[Wanted]:
    order = np.argsort(wanted.files, kind="stable")
    first_of_each_file = np.flatnonzero(np.diff(wanted.files[order], prepend=-1))
    return map(wanted.part, np.split(order, first_of_each_file[_MOST_OPEN::_MOST_OPEN]))


def _read_together(opened: Wanted, target: np.ndarray) -> Wanted:
    """Read what is in the page cache, and then the rest. Give the ranges that are still to be read."""
    cold = read_at_once(opened, target, only_cached=True) if len(opened.files) > 1 else opened
    if len(cold.files) < 2:
        return cold
    # Either hints or threads make the disk's reads overlap. For a long read, the hints would cost more.
    if cold.lengths.mean() >= _LONG_READ:
        parts = [cold.part(slice(first, None, _THREADS)) for first in range(min(len(cold.files), _THREADS))]
        left = in_threads(partial(read_at_once, out=target), parts)
        return Wanted(*map(np.concatenate, zip(*left, strict=True)))
    for descriptor, offset, length, _ in cold.each():
        _prefetch(descriptor, offset, length)
    return read_at_once(cold, target)


def _read_one_by_one(opened: Wanted, target: np.ndarray, paths: dict[int, Path]) -> int:
    """Give the number of bytes that are missing. This works on any system, and tells which file fails."""
    missing, memory = 0, target.data
    try:
        for descriptor, offset, length, place in opened.each():
            missing += length - os.preadv(descriptor, [memory[place : place + length]], offset)
    except OSError as error:
        raise _unreadable(paths[descriptor], error) from None
    return missing


def _unreadable(path: Path, error: OSError) -> JobError:
    return JobError(f"Cannot read {path} any more: {error.strerror}.")


class _PrefetchingReader(io.BufferedReader):
    def __init__(self, raw: io.FileIO, start: int, end: int) -> None:
        super().__init__(raw)
        self.prefetched, self.end = start, end

    def read(self, count: int | None = -1) -> bytes:
        if self.prefetched < self.end:
            start, self.prefetched = self.prefetched, min(self.tell() + _READ_AHEAD_BYTES, self.end)
            with suppress(OSError):
                _prefetch(self.fileno(), start, self.prefetched - start)
        return super().read(count)


def _prefetch(descriptor: int, offset: int, length: int) -> None:
    if hasattr(os, "posix_fadvise"):
        for done in range(0, length, _HINT_BYTES):
            os.posix_fadvise(descriptor, offset + done, min(length - done, _HINT_BYTES), os.POSIX_FADV_WILLNEED)
