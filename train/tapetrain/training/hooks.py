"""Hooks: all that happens between steps and between epochs."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError, JobError
from tapetrain.base.runtime import tf
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.streaming.batching import Batching
from tapetrain.metrics.scorer import Directions
from tapetrain.metrics.scores import monitor_direction
from tapetrain.settings import Settings
from tapetrain.training.monitoring import MonitorUndefined
from tapetrain.training.steps.custom_update import CustomUpdate
from tapetrain.training.steps.update import Update

MOST_SKIPPED_IN_A_ROW = 30  # Enough for float16's loss scale to fall from its top to its bottom.
PLATEAU_EPOCHS = 3


class Diverged(JobError):
    """The weights, or the losses that they give, are no longer finite."""


class Hook:
    def on_epoch_begin(self, state: TrainState) -> None:
        """Called before an epoch, and also when a resume enters one in its middle."""

    def on_steps(self, state: TrainState) -> None:
        """Called after one step or more."""

    def on_epoch_end(self, state: TrainState, logs: dict[str, Any]) -> None:
        """Called once the epoch is the last record of the history. `logs` has its metrics by Keras's names."""

    def on_end(self, state: TrainState) -> None:
        """Called after the last epoch."""


@dataclass
class EpochListener(Hook):
    listen: Callable[[dict, float, float], None]  # Gets the epoch's record, its speed, and the fraction spent waiting.

    def on_epoch_end(self, state: TrainState, logs: dict[str, Any]) -> None:
        seconds = max(state.epoch_seconds, 1e-9)
        self.listen(state.history[-1], state.history[-1]["examples"] / seconds, state.epoch_waited / seconds)


class BestEpoch(Hook):
    """Keeps the best epoch's weights, and stops when patience for a better one has run out."""

    def __init__(
        self,
        weights: Callable[[], list[np.ndarray]],
        settings: Settings,
        known: Directions,
        keep: str,
        first_epoch: int,
        least_gain: float,
    ) -> None:
        """Patience counts from `first_epoch` at the earliest. An epoch must beat epoch 0 by the share `least_gain`."""
        self.keep, self.first_epoch, self._least_gain = keep, first_epoch, least_gain
        losses = [name for name in ("val_loss", "loss") if name in known]
        self.monitor = monitor = settings.monitor or next(iter(losses), None)
        self.decides = self.keep == "best" or settings.patience is not None or settings.lr_schedule == "plateau"
        self._weights, self._patience = weights, settings.patience
        if monitor is None and self.decides:
            raise InputError(f"The model logs no loss to watch. Set monitor to one of {console.some(known)}.")
        if monitor and monitor not in known:
            nearest = difflib.get_close_matches(monitor, known, n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {console.some(known)}."
            if monitor.startswith("val_") and not any(name.startswith("val_") for name in known):
                advice = "Add validation data, or set validation_split."
            raise InputError(f"monitor is {monitor!r}, which this job does not measure. {advice}")
        self.higher_is_better = monitor_direction(monitor, settings.monitor_mode, known.get(monitor or ""))

    def describe(self) -> str | None:
        """The plan's line about the monitor. None if the monitor decides nothing."""
        better = "higher" if self.higher_is_better else "lower"
        return f"{self.monitor}, where {better} is better; keep={self.keep}" if self.decides else None

    def improves(self, record: dict[str, Any], best: dict[str, Any] | None) -> bool:
        value, other = record.get(self.monitor or ""), best[self.monitor or ""] if best else None
        if best and not best["epoch"] and other and not self.higher_is_better:
            other -= self._least_gain * abs(other)
        return value is not None and (other is None or (value > other if self.higher_is_better else value < other))

    def on_epoch_end(self, state: TrainState, logs: dict[str, Any]) -> None:
        record = state.history[-1]
        # An epoch whose steps were all skipped has no training figures, and the guard against divergence deals with it.
        matters = (self.monitor or "").startswith("val_") or (self.decides and not state.skipped_in_epoch)
        if self.monitor and record.get(self.monitor) is None and matters:
            raise MonitorUndefined(self.monitor, state.epoch)
        if self.improves(record, state.best_record):
            state.best_epoch, state.best_sums = state.epoch, state.last_sums
            state.best_weights = self._weights() if self.keep == "best" else []

    def wants_to_stop(self, state: TrainState) -> bool:
        if self._patience is None:
            return False
        return state.epoch - max(self.last_gain(state), self.first_epoch) >= max(self._patience, 1)

    def last_gain(self, state: TrainState) -> int:
        """The best epoch other than epoch 0. A network that is still behind its first weights may yet catch up."""
        best = None
        for record in state.history:
            best = record if self.improves(record, best) else best
        return best["epoch"] if best else 0


@dataclass
class Plateau(Hook):
    """lr_schedule=plateau. The factor follows from the history, so there is nothing to save."""

    factor: tf.Variable
    best: BestEpoch

    def on_epoch_begin(self, state: TrainState) -> None:
        best, waited, halvings = None, 0, 0
        for record in state.history[self.best.first_epoch :]:
            best, waited = (record, 0) if self.best.improves(record, best) else (best, waited + 1)
            if waited == PLATEAU_EPOCHS:
                waited, halvings = 0, halvings + 1
        self.factor.assign(0.5**halvings)


@dataclass
class DivergenceGuard(Hook):
    """Steps with a loss or a gradient that is not finite are skipped. Too many of them end the job."""

    update: Update | CustomUpdate
    batching: Batching

    def on_steps(self, state: TrainState) -> None:
        if state.skipped_in_a_row >= max(MOST_SKIPPED_IN_A_ROW, 3 * self.batching.updates_per_batch):
            raise self._failure(state, f"{state.skipped_in_a_row} steps in a row")
        skipped, steps, scaled = state.skipped_in_epoch, self.batching.steps_per_epoch, self.update.scales_loss
        if skipped and state.step_in_epoch == steps:
            if skipped > steps / 2 and not scaled:
                raise self._failure(state, f"{skipped:,} of the epoch's {steps:,} steps")
            why = "float16 overflowed" if scaled else "the loss or a gradient was not finite"
            console.warn(f"{skipped:,} of the epoch's {steps:,} steps were skipped, because {why}.")

    def on_end(self, state: TrainState) -> None:
        if not state.steps:
            raise self._failure(state, "every step")

    def _failure(self, state: TrainState, how_often: str) -> Diverged:
        bad = [path for path, _, norm in self.update.norms_by_variable() if not np.isfinite(norm)]
        what = f"The gradient of {console.some(bad, 3)}" if bad else "The loss, or a layer's statistics,"
        if state.steps:
            cause = "Training has probably diverged: lower learning_rate, or set clip_norm"
        else:
            cause = "No step worked: look for a log, a root or a division in the model or its loss, or for huge inputs"
        return Diverged(
            f"{what} was not finite in {how_often}, at step {state.steps + 1}. {cause}. "
            "None of those steps was applied."
        )
