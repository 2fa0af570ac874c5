"""Read many ranges of open files in one system call, with Python's lock released throughout.

Linux's io_submit does that. Unlike a mapped file, it adds nothing to the job's memory, and a file that shrinks gives a
short read and no SIGBUS.
"""

import ctypes
import errno
import os
import platform
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Linux's struct iocb. The fields that are left out stay 0 for a read.
_REQUEST = np.dtype(
    {
        "names": ["number", "flags", "descriptor", "address", "length", "offset"],
        "formats": ["i8", "u4", "u4", "u8", "i8", "i8"],
        "offsets": [0, 12, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
# Its struct io_event.
_EVENT = np.dtype({"names": ["number", "count"], "formats": ["i8", "i8"], "offsets": [0, 16], "itemsize": 32})
_MOST_PER_CALL = 512
_MOST_PREPARED = 2**13  # A request and its answer may take more memory than the row itself.
# The C library has no names for io_setup, io_submit and io_getevents.
_NUMBERS = {("Linux", "x86_64"): (206, 209, 208), ("Linux", "aarch64"): (0, 2, 4)}
_SETUP, _SUBMIT, _COLLECT = _NUMBERS.get((platform.system(), platform.machine()), (-1, -1, -1))

_libc = ctypes.CDLL(None, use_errno=True)
_idle_queues: list[int] = []  # They are kept, since closing one takes tens of milliseconds.
os.register_at_fork(after_in_child=_idle_queues.clear)


class Wanted(NamedTuple):
    """Ranges to read. Each array has an entry for each."""

    files: np.ndarray  # Their numbers in a list of files, or their descriptors once they are open.
    offsets: np.ndarray
    lengths: np.ndarray
    places: np.ndarray  # The bytes of the output that they start at.

    def part(self, chosen: np.ndarray | slice) -> "Wanted":
        return Wanted(*(array[chosen] for array in self))

    def each(self) -> Iterator[tuple[int, ...]]:
        return zip(*(array.tolist() for array in self), strict=True)


def read_at_once(opened: Wanted, out: np.ndarray, only_cached: bool = False) -> Wanted:
    """Read each range to its place in the bytes `out`. Give those that the system refused, or did not read whole."""
    lengths, places = opened.lengths, opened.places
    assert out.flags.writeable, "the system writes to its addresses"
    assert min(places.min(), lengths.min()) >= 0 and (places + lengths).max() <= out.nbytes, "ranges lie inside `out`"
    if (queue := _take_queue()) is None:
        return opened
    counts = np.zeros_like(lengths)
    for first in range(0, len(lengths), _MOST_PREPARED):
        events = _run(queue, _requests(opened.part(slice(first, first + _MOST_PREPARED)), out, only_cached))
        counts[first + events["number"]] = events["count"]
    _idle_queues.append(queue)
    return opened.part(counts != lengths)


def _requests(opened: Wanted, out: np.ndarray, only_cached: bool) -> np.ndarray:
    requests = np.zeros(len(opened.files), _REQUEST)
    requests["descriptor"], requests["offset"], requests["length"] = opened.files, opened.offsets, opened.lengths
    requests["address"] = out.ctypes.data + opened.places
    requests["number"], requests["flags"] = np.arange(len(requests)), os.RWF_NOWAIT * only_cached
    return requests


def _run(queue: int, requests: np.ndarray) -> np.ndarray:
    """Give an event for each request that the system accepted. None is still open by then."""
    pointers = requests.ctypes.data + requests.itemsize * np.arange(len(requests))
    events = np.empty(len(requests), _EVENT)
    done = 0
    while done < len(requests):
        accepted = _call(_SUBMIT, queue, min(len(requests) - done, _MOST_PER_CALL), pointers[done:].ctypes.data)
        if accepted < 1:
            break
        sent = done + accepted
        while done < sent:
            collected = _call(_COLLECT, queue, sent - done, sent - done, events[done:].ctypes.data, 0)
            if collected < 0 and (number := ctypes.get_errno()) != errno.EINTR:
                raise OSError(number, os.strerror(number))
            done += max(collected, 0)
    return events[:done]


def _take_queue() -> int | None:
    try:
        return _idle_queues.pop()
    except IndexError:  # Several threads may ask at once, so looking first would not do.
        queue = ctypes.c_ulong()
    is_refused = _SETUP < 0 or _call(_SETUP, _MOST_PER_CALL, ctypes.addressof(queue)) < 0
    return None if is_refused else queue.value


def _call(*arguments: int) -> int:
    return _libc.syscall(*map(ctypes.c_long, arguments))
