"""Anything with a shape, a dtype and indexing by row, such as an HDF5 or Zarr array. Rows are read as needed."""

import hashlib
import io
import math
import threading
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from tapetrain.base import console
from tapetrain.base.errors import InputError, blaming
from tapetrain.formats import members
from tapetrain.formats.members import Member

MOST_CHECKSUMMED_BYTES = 2 * 10**9  # Of a larger array, every start reads only a sample.
_SAMPLED_ROWS = 1024


def is_array_object(value: Any) -> bool:
    """NumPy's arrays, tensors, sparse matrices and pandas's objects look alike, but are in memory already."""
    in_memory = isinstance(value, np.ndarray | np.generic) or any(
        hasattr(value, name) for name in ("iloc", "numpy", "toarray", "isna", "to_numpy")
    )
    if in_memory or not all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__")):
        return False
    with suppress(TypeError):
        return bool(value.shape) and np.dtype(value.dtype).kind not in "OT"
    return False


class ObjectRows:
    """Reads one row, or one slice, at a time. Several threads do so only if the object is `thread_safe`."""

    slow = False

    def __init__(self, values: Any, name: str) -> None:
        self._values, self._name = values, name
        self._lock = nullcontext() if getattr(values, "thread_safe", False) is True else threading.Lock()
        if not all(isinstance(size, int | np.integer) for size in values.shape):
            raise InputError(f"{name} has the shape {values.shape}. Give every size: resize or pad the rows.")
        self.shape, self.dtype = tuple(map(int, values.shape)), np.dtype(values.dtype)

    @cached_property
    def _takes_slices(self) -> bool:
        with suppress(Exception):
            return np.shape(self._values[0:2]) == (min(2, self.shape[0]), *self.shape[1:])
        return False

    def read(self, rows: np.ndarray, row_bytes: int, out: np.ndarray, run: int = 1) -> None:
        wanted, flat = (rows[:, None] + np.arange(run)).ravel(), out.reshape(-1, *self.shape[1:])
        with self._lock:
            starts = np.flatnonzero((np.diff(wanted, prepend=-2) != 1) | (not self._takes_slices)).tolist()
            for start, stop in zip(starts, [*starts[1:], len(wanted)], strict=False):
                flat[start:stop] = self._fetched(int(wanted[start]), stop - start)

    def _fetched(self, row: int, count: int) -> np.ndarray:
        try:
            values = np.asarray(self._values[row] if count == 1 else self._values[row : row + count])
        except Exception:
            with blaming(f"Row {row} of {self._name} cannot be read"):
                raise
        fits = values.shape == (self.shape[1:] if count == 1 else (count, *self.shape[1:]))
        if fits and not np.can_cast(values.dtype, self.dtype) and not values.dtype.kind == self.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                fits = values.dtype.kind in "iufSU" and np.array_equal(values.astype(self.dtype), values)
        if not fits:
            raise InputError(
                f"Row {row} of {self._name} is {values.shape[count > 1 :]} {values.dtype}, but its shape and dtype say "
                f"{self.shape[1:]} {self.dtype}. Make them agree."
            )
        return values

    def scan(self) -> Iterator[np.ndarray]:
        step = max(members.CHUNK_BYTES // max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1), 1)
        # A stored chunk is inflated whole, so it is read whole.
        with suppress(TypeError, AttributeError, IndexError):
            step = max(step, min(int(self._values.chunks[0]), 64 * step))
        for start in range(0, self.shape[0], step):
            yield self._taken(np.arange(start, min(start + step, self.shape[0])))

    @cached_property
    def fingerprint(self) -> str:
        """The object's own `fingerprint`, or else the one that its values would have in an .npz archive."""
        if isinstance(own := getattr(self._values, "fingerprint", None), str):
            return f"{self.shape} {self.dtype} {own}"
        if (size := math.prod(self.shape) * self.dtype.itemsize) > MOST_CHECKSUMMED_BYTES:
            digest = hashlib.sha256()
            for row in np.unique(np.linspace(0, self.shape[0] - 1, _SAMPLED_ROWS, dtype=np.int64)):
                digest.update(self._taken(row[None]).tobytes())
            return f"{size}:{digest.hexdigest()}"
        fields = {"descr": npy.dtype_to_descr(self.dtype), "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(header := io.BytesIO(), fields)
        crc = isal_zlib.crc32(header.getvalue())
        with console.progress(f"Identifying {self._name}", size) as progress:
            for chunk in self.scan():
                crc = isal_zlib.crc32(chunk.tobytes(), crc)
                progress.advance(chunk.nbytes)
        return f"{header.tell() + size}:{crc}"

    def _taken(self, rows: np.ndarray) -> np.ndarray:
        self.read(rows, 0, out := np.empty((len(rows), *self.shape[1:]), self.dtype))
        return out


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ObjectMember(Member):
    reader: ObjectRows

    @classmethod
    def of(cls, path: str, key: str, values: Any) -> "ObjectMember":
        reader = ObjectRows(values, f"{key!r} in {path}")
        return cls(path, key, reader.shape, reader.dtype, reader=reader)

    def fingerprint(self) -> str:
        return self.reader.fingerprint

    def rows(self) -> ObjectRows:
        return self.reader

    def scan(self) -> Iterator[np.ndarray]:
        return self.reader.scan()
