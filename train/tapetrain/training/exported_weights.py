"""Decide which weights a job exports, and which metrics belong to them.

They are the best epoch's, the last ones, or those that a callback left. The solved first weights compete as epoch 0.
A moving average replaces an epoch's weights, and a solver may refit some after the validation.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from tapetrain.base import variables
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.streaming.loader import Loader
from tapetrain.metrics.scorer import Values
from tapetrain.metrics.sums import MetricSums
from tapetrain.settings import Settings
from tapetrain.training.callbacks import KerasCallbacks
from tapetrain.training.fresh_statistics import FreshStatistics
from tapetrain.training.steps.learner import Learner

Chosen = tuple[dict[str, Any], MetricSums | None]  # The metrics of the weights to export, and their sums.
Evaluate = Callable[[str], tuple[Values, MetricSums]]  # Scores the model as it is on a split.


class ExportedWeights:
    def __init__(
        self, learner: Learner, loader: Loader, settings: Settings, validates: bool, has_callbacks: bool
    ) -> None:
        self._learner, self._model, self._validates = learner, learner.program.model, validates
        self._validates_as_exported = learner.program.handling.validates_as_exported
        self._statistics = FreshStatistics(learner, loader, replaces=self._validates_as_exported)
        # As under `fit`, the last weights are exported where callbacks, an average or the user's own step decide them.
        user_decides = not self._validates_as_exported and (has_callbacks or learner.averages_weights)
        keeps_best = validates and learner.program.objective and not user_decides
        self.keep = settings.keep or ("best" if keeps_best else "last")
        self._keep_is_given = settings.keep is not None
        self._left_by_callbacks = False

    def snapshot(self, on_device: bool) -> list[Any]:
        """The weights that would be exported now."""
        with self._averaged():
            weights = variables.snapshot(self._model.weights)
        return weights if on_device else list(map(np.asarray, weights))

    @contextmanager
    def for_validation(self) -> Iterator[None]:
        with self._averaged() if self._validates_as_exported else nullcontext(), self._statistics.for_validation():
            yield

    def compete_with(self, weights: list[np.ndarray], state: TrainState, evaluate: Evaluate, monitor: str) -> None:
        """Validate these weights as those of epoch 0. They are exported unless an epoch does better."""
        if not (self._validates and self.keep == "best"):
            return
        with variables.preserving(self._model.weights):
            variables.assign(self._model.weights, weights)
            values, sums = evaluate("validation")
        if values.get(monitor) is not None:
            state.start, state.best_sums, state.best_weights = {"epoch": 0, **values}, sums, weights

    def end_training(self, state: TrainState, callbacks: KerasCallbacks | None) -> None:
        """Average the weights as `fit` does at its end, and then let the callbacks change them."""
        self._learner.use_averaged_weights()
        if callbacks:
            before = variables.values_of(self._model.weights)
            callbacks.on_train_end(state)
            self._left_by_callbacks = not all(map(np.array_equal, before, variables.values_of(self._model.weights)))

    def choose(self, state: TrainState, callbacks: KerasCallbacks | None, evaluate: Evaluate) -> Chosen:
        """Put the weights to export into the model once training has ended."""
        record, sums = self.assign(state, callbacks.restored_epoch() if callbacks else None)
        if record.get("epoch") == 0:
            record = {"epoch": 0} | evaluate("train")[0] | record
        is_unvalidated_average = self._learner.averages_weights and not self._validates_as_exported
        if self._validates and (is_unvalidated_average or callbacks):
            values, sums = evaluate("validation")
            record = record | values
        return record, sums

    def warn_if_statistics_are_stale(self, state: TrainState) -> None:
        self._statistics.warn_if_stale(state.history[0].get("loss"))

    def assign(self, state: TrainState, restored_epoch: int | None = None) -> Chosen:
        """Put the weights to export into the model, and score nothing. Weights from within an epoch have no metrics.

        `restored_epoch` is the epoch whose weights a callback has put back.
        """
        is_overruled = self._left_by_callbacks and not self._keep_is_given and restored_epoch != state.best_epoch
        chosen: Chosen = {}, None
        if self.keep == "best" and state.best_record and not is_overruled:
            variables.assign(self._model.weights, state.best_weights)
            chosen = state.best_record, state.best_sums
        elif state.epoch and not state.step_in_epoch:
            chosen = state.history[(restored_epoch or state.epoch) - 1], state.last_sums
        self._statistics.for_export()
        return chosen

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        with variables.preserving(self._model.weights if self._learner.averages_weights else ()):
            self._learner.use_averaged_weights()
            yield
