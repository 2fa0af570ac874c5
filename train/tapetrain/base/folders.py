"""Where a job writes."""

import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tapetrain.base.errors import InputError
from tapetrain.base.job_files import KERAS_FILE, METRICS_FILE, MODEL_VERSION, REPORT_FILE, is_a_jobs

_claimed: set["Output"] = set()  # Outputs that this process has locked. It must not lock them again to write a failure.


class OutputBusy(InputError):
    """Another job owns the output folder, so this one must write nothing there."""


@dataclass(frozen=True)
class Sync:
    """What copies the checkpoints elsewhere while a job runs. On a local disk, nothing does."""

    unfinished_suffix = ""  # The suffix of files that must not be copied yet.
    how_to_resume = "the same command resumes"

    def markers(self, path: Path) -> list[Path]:
        """The files that may appear beside a copied one."""
        return []

    def is_uploading(self, path: Path) -> bool:
        return False

    def wait_for(self, paths: Sequence[Path]) -> None:
        """Wait, for a bounded time, until these are copied."""


@dataclass(frozen=True)
class Output:
    model: Path
    data: Path
    tensorboard: Path
    failure: Path
    checkpoints: Path
    sync: Sync = field(default=Sync(), compare=False)
    model_elsewhere: str | None = field(default=None, compare=False)  # Where a container's user finds the model.

    @classmethod
    def under(cls, root: Path, checkpoints: Path | None = None) -> "Output":
        out = root / "output"
        return cls(
            root / "model", out / "data", out / "tensorboard", out / "failure", checkpoints or root / "checkpoints"
        )

    @property
    def results(self) -> tuple[Path, ...]:
        return self.model, self.data, self.tensorboard

    def existing_results(self) -> list[Path]:
        """The existing files and folders that the end of a job would overwrite."""
        paths = self.model / KERAS_FILE, self.model / MODEL_VERSION, self.data / METRICS_FILE, self.data / REPORT_FILE
        return [path for path in paths if os.path.lexists(path)]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Prove that every folder can be written, and keep other jobs out until this one ends."""
        if self._failure_is_the_users():
            raise _in_the_way(self.failure)
        for folder in (*self.results, self.checkpoints):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                    probe.write(b"0")
            except OSError as error:
                raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another output.") from None
        with self.locked():
            for path in self.existing_results():
                if not is_a_jobs(path):
                    raise _in_the_way(path)
            _claimed.add(self)
            try:
                yield
            finally:
                _claimed.discard(self)

    @contextmanager
    def locked(self) -> Iterator[None]:
        # A lock on the folder itself ends with the process, and leaves no file to be synced to S3.
        descriptor = os.open(self.checkpoints, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OutputBusy(
                    f"Another job is running in {self.checkpoints.parent}. Wait for it, or choose another output."
                ) from None
            except OSError:
                pass  # Some network file systems have no locks.
            yield
        finally:
            os.close(descriptor)

    def write_failure(self, text: str) -> None:
        if self._failure_is_the_users():
            return
        # The output may be the very thing that failed, and it may belong to a running job.
        with suppress(OSError, OutputBusy):
            self.failure.parent.mkdir(parents=True, exist_ok=True)
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            with nullcontext() if self in _claimed else self.locked():
                self.failure.write_text(text + "\n", errors="backslashreplace")

    def _failure_is_the_users(self) -> bool:
        """Whether no job wrote the `failure` file. Its text cannot show that, so look for a checkpoints folder too."""
        plain = os.path.isfile(self.failure) and not os.path.islink(self.failure)
        return os.path.lexists(self.failure) and not (plain and os.path.isdir(self.checkpoints))


@dataclass
class FailureFile:
    """Records why a job failed. A command that ends before it trains leaves an earlier run's results as they were."""

    output: Output
    has_trained: bool = False

    def training_begins(self) -> None:
        self.has_trained = True
        if self.output in _claimed:
            self.output.failure.unlink(missing_ok=True)

    def write(self, text: str) -> None:
        if self.has_trained or not self.output.existing_results():
            self.output.write_failure(text)


def _in_the_way(path: Path) -> InputError:
    return InputError(f"A job writes {path}, but one that no job wrote is there. Move it, or choose another output.")


@contextmanager
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """Give a hidden name to write to, and move the file to `path` only once it is whole."""
    partial = path.with_name(f".partial-{path.name}{suffix}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not say which file it was.
        raise
    finally:
        partial.unlink(missing_ok=True)
