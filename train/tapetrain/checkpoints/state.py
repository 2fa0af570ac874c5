"""All that a resume needs beside the variables. The order of examples and dropout's seeds follow from the position."""

from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from tapetrain.metrics.sums import MetricSums

Sums = InstanceOf[MetricSums]


class TrainState(BaseModel):
    """The excluded fields are arrays, which a checkpoint keeps beside its JSON."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    history: list[dict[str, Any]] = []  # One record per finished epoch.
    steps: int = 0  # Those that were applied.
    step_in_epoch: int = 0  # Skipped steps included: this is the position in the data.
    skipped: int = 0
    skipped_in_epoch: int = 0
    skipped_in_a_row: int = 0
    start: dict[str, Any] = {}  # As a record of epoch 0: the validation of the baseline, if it competes.
    best_epoch: int = 0  # 0 until an epoch is best.
    micro_batch_limit: int | None = None  # What running out of memory has shown to fit.
    stop_training: bool = False  # As a callback left it.
    begun: tuple[int, int] = (-1, -1)  # The last epoch and step whose beginning the callbacks were told of.
    callbacks: dict[str, dict[str, Any]] = {}  # See callback_state.py.
    epoch_seconds: float = 0.0
    epoch_waited: float = 0.0  # For data.
    train_seconds: float = 0.0
    train_waited: float = 0.0
    sums: Sums = Field(default_factory=MetricSums, exclude=True)  # Of the epoch in progress, on this host.
    # For the report: the sums of validation, or else of training, in the last and in the best epoch.
    last_sums: Sums = Field(default_factory=MetricSums, exclude=True)
    best_sums: Sums = Field(default_factory=MetricSums, exclude=True)
    callback_arrays: list[np.ndarray] = Field(default_factory=list, exclude=True)
    best_weights: list[np.ndarray] = Field(default_factory=list, exclude=True)

    @property
    def epoch(self) -> int:
        """The epoch in progress, counted from 0."""
        return len(self.history)

    @property
    def best_record(self) -> dict[str, Any]:
        """Empty until there is one."""
        return self.history[self.best_epoch - 1] if self.best_epoch else self.start

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self.step_in_epoch

    def count_steps(self, applied: np.ndarray) -> None:
        skipped = int((~applied).sum())
        self.steps += len(applied) - skipped
        self.step_in_epoch += len(applied)
        self.skipped += skipped
        self.skipped_in_epoch += skipped
        self.skipped_in_a_row = int(applied[::-1].argmax()) if applied.any() else self.skipped_in_a_row + skipped

    def start_next_epoch(self, empty: MetricSums) -> None:
        self.train_seconds += self.epoch_seconds
        self.train_waited += self.epoch_waited
        self.step_in_epoch = self.skipped_in_epoch = 0
        self.epoch_seconds = self.epoch_waited = 0.0
        self.sums = empty

    def with_sums(self, sums: MetricSums) -> "TrainState":
        """A copy that training does not change."""
        return self.model_copy(update={"history": list(self.history), "sums": sums})
