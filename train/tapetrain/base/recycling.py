"""Memory for batches that is used again. The system takes longer to clear new pages than a reader to fill them."""

import math
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np

_LEAST_BYTES = 2**16  # The allocator reuses smaller arrays by itself.


class Recycler:
    """An array's memory comes back once nothing refers to it any more: no view, and no tensor that shares it."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """As np.empty. The array starts on a page, so TensorFlow takes it without a copy."""
        count = math.prod(shape)
        if dtype.hasobject or count * dtype.itemsize < _LEAST_BYTES:
            return np.empty(shape, dtype)
        size = 1 << (count * dtype.itemsize - 1).bit_length()  # Pages that are never written take no memory.
        free = self._free[size]
        try:
            memory = free.pop()
        except IndexError:  # Several threads may ask at once, so looking first would not do.
            memory = _new_memory(size)
        flat = np.frombuffer(memory, dtype, count)
        weakref.finalize(flat, free.append, memory).atexit = False
        return flat.reshape(shape)


def _new_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # As NumPy does: large pages are quicker to get and to fill.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
