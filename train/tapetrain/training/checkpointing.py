"""When to save, and the copy in memory that a failure goes back to."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from tapetrain.base import console, signals, variables
from tapetrain.base.errors import JobError, first_line
from tapetrain.base.runtime import tf
from tapetrain.checkpoints.checkpoint import Checkpoint
from tapetrain.checkpoints.checkpoint_files import CheckpointFolder
from tapetrain.checkpoints.state import TrainState
from tapetrain.hosts.cluster import Cluster
from tapetrain.training.hooks import Diverged, Hook

_TIME_FOR_BACKUPS = 0.002  # As a fraction of all time.


class Checkpointing(Hook):
    """Saves checkpoints, except while steps are being skipped, since the weights may then be the cause."""

    def __init__(
        self,
        take: Callable[[], Checkpoint],
        folder: CheckpointFolder,
        cluster: Cluster,
        seconds: float,
        state: TrainState,
        on_device: bool,
    ) -> None:
        """With `on_device`, the copy stays in the device's memory, and so takes no time to make."""
        self._take, self._folder, self._cluster, self._seconds = take, folder, cluster, seconds
        self._saved_at, self._saved_position, self._saved_steps = time.monotonic(), state.position, state.steps
        self._backup: Checkpoint | None = None
        self._on_device = on_device

    @property
    def backup(self) -> Checkpoint:
        """The copy in memory. It is from this epoch, so going back to it repeats no hook."""
        assert self._backup
        return self._backup

    def on_epoch_begin(self, state: TrainState) -> None:
        if state.skipped_in_a_row:
            self._write_backup()
        self._back_up()

    def on_steps(self, state: TrainState) -> None:
        now = time.monotonic()
        save, back_up = self._cluster.gather([now - self._saved_at >= self._seconds, now >= self._backup_due])[0]
        if save and not state.skipped_in_a_row:
            self._save(state)
            variables.detach(self.backup.variables.values())
        elif back_up and not state.skipped_in_a_row:
            self._back_up()

    def on_end(self, state: TrainState) -> None:
        self._save(state)

    @contextmanager
    def on_failure(self, state: TrainState) -> Iterator[None]:
        try:
            with self._cluster.before_giving_up(self._before_a_forced_exit):
                try:
                    yield
                except signals.Stopped:
                    self._write_backup() if self._cluster.has_lost_a_host else self._save(state)
                    raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            try:
                self._save_what_is_good(state, error)
            except Exception as second:
                if first_line(second) != first_line(error):
                    console.warn(f"The last state could not be saved ({first_line(second)}).")
            if isinstance(error, Diverged):
                kept = f"The checkpoint of step {self._saved_steps:,} is kept. resume=continue goes on at another rate."
                raise JobError(f"{error} {kept if self._saved_steps else 'There is no checkpoint.'}") from None
            raise

    def _save_what_is_good(self, state: TrainState, error: BaseException) -> None:
        # A call into the graph that failed may have applied steps that the state does not count, or half of one.
        in_a_call = isinstance(error, tf.errors.OpError) or isinstance(error.__cause__, tf.errors.OpError)
        suspect = in_a_call or state.skipped_in_a_row or isinstance(error, Diverged)
        # With other hosts, a fresh checkpoint would need their sums, and they may be gone.
        if self._backup and self._cluster.hosts.count == 1 and not suspect:
            with suppress(Diverged, MemoryError):
                self._save(state)
        self._write_backup()

    def _before_a_forced_exit(self) -> None:
        self._write_backup()
        self._folder.wait_for_upload()

    def _save(self, state: TrainState) -> None:
        if state.position != self._saved_position:
            checkpoint = self._take()
            for group in checkpoint.variables.values():
                group[:] = map(np.asarray, group)
            if not _is_finite(checkpoint):
                raise Diverged(
                    f"After step {state.steps}, a weight is not finite. The learning rate is probably far too high."
                )
            self._backup = checkpoint
            self._write(checkpoint)
        self._saved_at = time.monotonic()

    def _write_backup(self) -> None:
        backup = self._backup
        if not backup or backup.state.position <= self._saved_position:
            return
        if not backup.state.skipped_in_a_row and _is_finite(backup):
            self._write(backup)

    def _write(self, checkpoint: Checkpoint) -> None:
        if self._cluster.is_first:
            self._folder.save(checkpoint.snapshot())
        self._saved_position, self._saved_steps = checkpoint.state.position, checkpoint.state.steps

    def _back_up(self) -> None:
        began = time.monotonic()
        self._backup = self._take()  # Frees the last one before anything is copied, so that there are never two.
        if not self._on_device:
            variables.detach(self._backup.variables.values())
        self._backup_due = began + (time.monotonic() - began) / _TIME_FOR_BACKUPS


def _is_finite(checkpoint: Checkpoint) -> bool:
    weights = zip(checkpoint.variables["weights"], checkpoint.run.model.weights, strict=True)
    return all(np.isfinite(values).all() for values, (*_, trainable) in weights if trainable)
