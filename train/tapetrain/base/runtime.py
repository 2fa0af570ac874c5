"""Import TensorFlow and Keras, set up for training and without their start-up noise.

Every other module takes `tf` and `keras` from here.
"""

import ctypes
import gc
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tapetrain.base import signals
from tapetrain.base.errors import InputError

__all__ = ["keep_freed_memory", "keras", "quietly", "tf"]

_SHOW_NOISE = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0"
_NOISE = re.compile(
    r"^I\d{4} |^\S+ \S+ I |absl::InitializeLog|To enable the following instructions|failed call to cuInit"
    r"|oneDNN supports DT_BOOL|=== Source Location Trace|^external/\S+$|^\s*$"
    r"|Unable to register cu\w+ factory|computation placer already registered"
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def quietly() -> Iterator[None]:
    """Filter what native code writes to standard error; some of it comes before any log level applies."""
    if _SHOW_NOISE:
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            sys.stderr.writelines(line for line in captured if not _NOISE.search(line))


def keep_freed_memory() -> None:
    """glibc hands large tensors back to the kernel at once, and pays page faults to get them again next step."""
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**27)


@contextmanager
def _gc_frozen() -> Iterator[None]:
    """Python would walk TensorFlow's million lasting objects again and again: on import, and during each trace."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


# An error that matters also arrives as an exception. The log has pages on those that a job recovers from.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
keep_freed_memory()
# Signals wait: an exception in the middle of a native import can abort the process.
with signals.deferred(), quietly(), _gc_frozen():
    import keras
    import tensorflow as tf

    tf.config.list_physical_devices()  # Looks for CUDA, noisily, and fixes none of the devices' options.
signals.check()

if keras.backend.backend() != "tensorflow":
    raise InputError(f"Keras runs on {keras.backend.backend()} here. Set KERAS_BACKEND=tensorflow.")
