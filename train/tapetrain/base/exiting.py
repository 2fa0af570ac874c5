"""End the process as Python does, but without taking TensorFlow down, which can wait for a lost host or abort."""

import atexit
import gc
import io
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from tapetrain.base import console

MOST_SECONDS = 60.0


def exit_with(code: int) -> NoReturn:
    """Run the exit handlers and close the open files. Nothing that they do changes the code."""

    def give_up() -> None:
        console.warn(f"An exit handler has not returned after {MOST_SECONDS:g} seconds, and is cut off.")
        os._exit(code)

    try:
        threading.Timer(MOST_SECONDS, give_up).start()
        atexit._run_exitfuncs()  # noqa: SLF001
        _close_files()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _close_files() -> None:
    """Close from the outside in: text, then compressors such as gzip, then the buffers that those write to."""
    gc.unfreeze()
    objects = gc.get_objects()
    types = {kind for kind in set(map(type, objects)) if issubclass(kind, io.TextIOWrapper | io.BufferedIOBase)}
    files = [it for it in objects if type(it) in types]
    for file in sorted(files, key=lambda it: (not isinstance(it, io.TextIOWrapper), type(it).__module__ == "_io")):
        try:
            with suppress(ValueError, AttributeError):  # It is closed already, or has no file behind it.
                if file.writable() and file.fileno() > 2:
                    file.close()
        except OSError as error:
            console.warn(f"Cannot finish writing {getattr(file, 'name', 'a file')}: {error.strerror}.")
