"""Scratch space: temporary files with no name, which the system frees when the job ends, even by SIGKILL."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path

from tapetrain.base.errors import InputError, JobError
from tapetrain.storage.local import LocalFile

_folder: ContextVar[str | None] = ContextVar("scratch_dir", default=None)


@contextmanager
def located_in(scratch_dir: str | None) -> Iterator[None]:
    """Put the scratch files that a block makes into this folder. None is the system's temporary folder."""
    token = _folder.set(scratch_dir)
    try:
        yield
    finally:
        _folder.reset(token)


def folder() -> Path:
    return Path(_folder.get() or tempfile.gettempdir())


def free_bytes() -> int:
    """The free space. It is 0 if the folder cannot be written, as in a read-only container."""
    try:
        make_folder()
    except InputError:
        return 0
    return shutil.disk_usage(folder()).free


def make_folder() -> None:
    with blaming_the_folder(InputError):
        folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder()).close()


@contextmanager
def blaming_the_folder(kind: type[JobError] = JobError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"Cannot write to {folder()}: {error.strerror}. Set scratch_dir to another folder.") from None


class ScratchFile(LocalFile):
    def __init__(self, size: int = 0) -> None:
        self.path, self.size, self.version = folder(), size, ""
        self.file = tempfile.TemporaryFile(dir=self.path, buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, self.file.close)

    def write(self, offset: int, content: bytes) -> None:
        done = 0
        while done < len(content):
            done += os.pwrite(self.file.fileno(), memoryview(content)[done:], offset + done)

    def descriptor(self) -> AbstractContextManager[int]:  # type: ignore[override]
        return nullcontext(self.file.fileno())
