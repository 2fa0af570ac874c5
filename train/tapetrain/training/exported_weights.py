"""Decide which weights a job exports, and which metrics belong to them.

They are the best epoch's, the last ones, or those that a callback left. The solved first weights compete as epoch 0.
A moving average replaces an epoch's weights, and a solver may refit some after the validation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from tapetrain.base import variables
from tapetrain.checkpoints.state import TrainState
from tapetrain.data.streaming.loader import Loader
from tapetrain.metrics.scorer import Values
from tapetrain.metrics.sums import MetricSums
from tapetrain.settings import Settings
from tapetrain.training.fresh_statistics import FreshStatistics
from tapetrain.training.hooks import Hook
from tapetrain.training.steps.learner import Learner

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
        self.keep = settings.keep or (
            "best" if validates and learner.program.objective and not user_decides else "last"
        )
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

    def end_training(self, state: TrainState, hooks: Sequence[Hook]) -> None:
        """Average the weights as `fit` does at its end, and then let the callbacks change them."""
        self._learner.use_averaged_weights()
        before = variables.values_of(self._model.weights) if hooks else []
        for hook in hooks:
            hook.after_training(state)
        after = variables.values_of(self._model.weights) if hooks else []
        self._left_by_callbacks = not all(map(np.array_equal, before, after))

    def choose(
        self, state: TrainState, hooks: Sequence[Hook], evaluate: Evaluate
    ) -> tuple[dict[str, Any], MetricSums | None]:
        """Put the weights to export into the model once training has ended. Return their metrics and the sums."""
        restored = [epoch for hook in hooks if (epoch := hook.restored_epoch())]
        record, sums = self._assign(state, restored)
        if record.get("epoch") == 0:
            record = {"epoch": 0} | evaluate("train")[0] | record
        is_unvalidated_average = self._learner.averages_weights and not self._validates_as_exported
        if self._validates and (is_unvalidated_average or any(hook.changes_weights for hook in hooks)):
            values, sums = evaluate("validation")
            record = record | values
        return record, sums

    def choose_when_stopped(self, state: TrainState) -> tuple[dict[str, Any], MetricSums | None]:
        """As `choose`, but with no time to score anything. Weights from within an epoch have no metrics."""
        return self._assign(state, restored=[])

    def warn_if_statistics_are_stale(self, state: TrainState) -> None:
        self._statistics.warn_if_stale(state.history[0].get("loss"))

    def _assign(self, state: TrainState, restored: list[int]) -> tuple[dict[str, Any], MetricSums | None]:
        """`restored` are the epochs whose weights callbacks have put back."""
        is_overruled = self._left_by_callbacks and not self._keep_is_given and restored != [state.best_epoch]
        chosen: tuple[dict[str, Any], MetricSums | None] = {}, None
        if self.keep == "best" and state.best_record and not is_overruled:
            variables.assign(self._model.weights, state.best_weights)
            chosen = state.best_record, state.best_sums
        elif state.epoch and not state.step_in_epoch:
            chosen = state.history[(restored or [state.epoch])[-1] - 1], state.last_sums
        self._statistics.for_export()
        return chosen

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        with variables.preserving(self._model.weights if self._learner.averages_weights else ()):
            self._learner.use_averaged_weights()
            yield
