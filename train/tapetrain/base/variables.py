"""Read and write the values of a run's variables."""

import ctypes
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

_LARGE_BYTES = 2**26


def value_of(variable: Any) -> np.ndarray:
    """A variable's value, read-only. On a CPU it shares the variable's memory until the variable changes."""
    return np.asarray(_read(variable))


def values_of(variables: Sequence[Any]) -> list[np.ndarray]:
    return [value_of(variable) for variable in variables]


def snapshot(variables: Sequence[Any]) -> list[Any]:
    """The variables' values as tensors on their device. Nothing is copied until a variable changes."""
    return list(map(_read, variables))


def detach(groups: Collection[list[Any]]) -> None:
    """Give snapshots host memory of their own, which unlike TensorFlow's goes back to the system."""
    if sum(4 * math.prod(values.shape) for group in groups for values in group) >= _LARGE_BYTES:
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # glibc still holds much of the last copy, and what XLA left.
    for group in groups:
        group[:] = map(_own_copy, group)


def _own_copy(tensor: Any) -> np.ndarray:
    values = np.asarray(tensor)
    if values.flags.owndata:
        return values
    # New zeros take no memory, and that is what most of an optimizer's variables start as.
    return values.copy() if values.any() else np.zeros(values.shape, values.dtype)


def assign(variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(np.asarray(value, getattr(variable.dtype, "as_numpy_dtype", variable.dtype)))


@contextmanager
def preserving(variables: Sequence[Any]) -> Iterator[None]:
    """Restore the variables after the block. Only those that change in it take memory twice."""
    before = [_read(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)


def storable(tensor: Any) -> np.ndarray:
    """Copy a value to the host if it is not there. bfloat16 becomes float32, since an .npy file cannot hold it."""
    value = np.asarray(tensor)
    return value.astype(np.float32) if value.dtype.kind == "V" else value


def _read(variable: Any) -> Any:
    """Read a TensorFlow or a Keras variable. This module is imported before either library, so it names neither."""
    return (variable if hasattr(variable, "read_value") else variable.value).read_value()
