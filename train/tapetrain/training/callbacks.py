"""Run Keras callbacks as `fit` does. They run on the first host, which passes what they change on to the others."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import variables
from tapetrain.base.console import some
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.runtime import keras
from tapetrain.base.snapshot import Snapshot
from tapetrain.checkpoints.state import TrainState
from tapetrain.hosts.cluster import Cluster
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import MetricSums
from tapetrain.training.callback_state import CallbackMemory
from tapetrain.training.hooks import Hook
from tapetrain.training.steps.learner import Learner

_stock = keras.callbacks
STEP_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")
TEST_STEP_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
_SETTING_THE_RATE = (_stock.ReduceLROnPlateau, _stock.LearningRateScheduler)


class KerasCallbacks(Hook):
    def __init__(
        self,
        callbacks: list[keras.callbacks.Callback],
        learner: Learner,
        scorer: Scorer,
        added_up: Callable[[MetricSums], MetricSums],
        cluster: Cluster,
        params: dict[str, int],
    ) -> None:
        self._history = _stock.History()
        self._callbacks = [*callbacks, self._history]
        self._called_here = self._callbacks if cluster.is_first else []
        self._model, self._changeable, self._keep = learner.program.model, learner.changeable_variables(), learner.keep
        self._scorer, self._added_up = scorer, added_up
        self._cluster, self._params = cluster, params
        self._layers, self._weights = learner.layers, self._model.weights
        self._memory = CallbackMemory(self._callbacks)
        self.every_step = has_hooks(callbacks, STEP_HOOKS)
        self.every_test_step = has_hooks(callbacks, TEST_STEP_HOOKS)

    def on_train_begin(self, state: TrainState) -> None:
        """Call this at every start of a job, resumed or not."""
        self._as_traced = self._what_the_step_follows()
        for callback in self._called_here:
            with _blaming(callback):
                callback.set_model(self._model)
                callback.set_params(self._params)
        self._model.stop_training = state.stop_training
        if state.position == (0, 0):
            return self._call(state, "on_train_begin", {})
        # The callbacks start as they always do, and then get the state that they had.
        with variables.preserving(self._changeable):
            self._call(state, "on_train_begin", {})
            if state.begun[0] == state.epoch:
                self._call(state, "on_epoch_begin", state.epoch, {})
        self._memory.restore(state)
        for callback in self._called_here:
            if type(callback) is _stock.CSVLogger and not callback.append:
                self._log_past_epochs(callback)

    def on_epoch_begin(self, state: TrainState) -> None:
        if state.begun[0] != state.epoch:
            state.begun = (state.epoch, -1)
            self._call(state, "on_epoch_begin", state.epoch, {})

    def on_steps_begin(self, state: TrainState) -> None:
        if self.every_step and state.begun != state.position:
            state.begun = state.position
            self._call(state, "on_train_batch_begin", state.step_in_epoch, {})
        if self.every_step:
            self._keep()
        if not all(map(operator.is_, self._as_traced, self._what_the_step_follows())):
            first = "Do that before the job."
            if state.epoch:
                first = f"Set epochs={state.epoch}, and this run ends with the first phase's model."
            raise InputError(
                f"In epoch {state.epoch + 1} a callback compiled the model again, or changed which layers are "
                f"trainable, and a job cannot follow that. {first} For a next phase, load model/model.keras, unfreeze "
                "and compile it, and train it as another job."
            )

    def on_steps(self, state: TrainState) -> None:
        if self.every_step:
            logs = self._scorer.logs(self._added_up(state.sums), training=True)
            self._call(state, "on_train_batch_end", state.step_in_epoch - 1, logs)

    def on_test_begin(self, state: TrainState) -> None:
        self._call(state, "on_test_begin", {})

    def on_test_step_begin(self, state: TrainState, step: int) -> None:
        if self.every_test_step:
            self._call(state, "on_test_batch_begin", step, {})

    def on_test_step(self, state: TrainState, step: int, sums: MetricSums) -> None:
        if self.every_test_step:
            self._call(state, "on_test_batch_end", step, self._scorer.logs(self._added_up(sums), training=False))

    def on_test_end(self, state: TrainState, sums: MetricSums) -> None:
        self._call(state, "on_test_end", self._scorer.logs(sums, training=False))

    def on_epoch_end(self, state: TrainState, logs: dict[str, Any]) -> None:
        known = set(logs)
        self._call(state, "on_epoch_end", state.epoch - 1, logs)
        new = {name: value for name, value in logs.items() if name not in known}
        numbers = {name: value for name, value in new.items() if isinstance(value, int | float | np.number)}
        added = {name: float(value) if np.isfinite(value) else None for name, value in numbers.items()}
        state.history[-1] = self._cluster.gather(state.history[-1] | added)[0]

    def on_train_end(self, state: TrainState) -> None:
        """What the callbacks change here is not checkpointed."""
        self._call(state, "on_train_end", {name: values[-1] for name, values in self._history.history.items()})

    def save(self, state: TrainState) -> None:
        self._memory.save(state)

    def restored_epoch(self) -> int | None:
        """The epoch whose weights an EarlyStopping has put back."""
        stoppers = [callback for callback in self._callbacks if isinstance(callback, _stock.EarlyStopping)]
        restoring = [stopper for stopper in stoppers if stopper.restore_best_weights]
        epochs = [stopper.best_epoch + 1 for stopper in restoring if stopper.best_weights is not None]
        return self._cluster.gather(epochs[-1] if epochs else None)[0]

    def _what_the_step_follows(self) -> list[object]:
        trainable = [bool(part.trainable) for part in (*self._layers, *self._weights)]
        return [self._model.optimizer, keras_compat.compile_arguments(self._model) or None, *trainable]

    def _log_past_epochs(self, logger: keras.callbacks.CSVLogger) -> None:
        history = self._history.history
        for index, epoch in enumerate(self._history.epoch):
            logger.on_epoch_end(epoch, {name: values[index] for name, values in history.items() if index < len(values)})

    def _call(self, state: TrainState, hook: str, *arguments: Any) -> None:
        with self._passing_changes_on(state), keras_compat.on_one_device(self._model):
            for callback in self._called_here:
                with _blaming(callback):
                    getattr(callback, hook)(*arguments)
            state.stop_training = bool(self._model.stop_training)

    @contextmanager
    def _passing_changes_on(self, state: TrainState) -> Iterator[None]:
        sends = self._cluster.is_first and self._cluster.hosts.count > 1
        before = variables.values_of(self._changeable) if sends else []
        yield
        after = variables.values_of(self._changeable) if sends else []
        differing = [index for index, value in enumerate(after) if not np.array_equal(value, before[index])]
        changed = {str(index): variables.storable(after[index]) for index in differing}
        news = self._cluster.from_first(Snapshot({"stop_training": state.stop_training}, changed))
        if news and not self._cluster.is_first:
            state.stop_training = news.record["stop_training"]
            variables.assign([self._changeable[int(index)] for index in news.arrays], list(news.arrays.values()))


def _blaming(callback: keras.callbacks.Callback) -> Any:
    return blaming(f"The callback {type(callback).__name__} failed")


def has_hooks(callbacks: list[keras.callbacks.Callback], hooks: tuple[str, ...]) -> bool:
    return any(_overrides(callback, hook) for callback in callbacks if not _ignores_steps(callback) for hook in hooks)


def _overrides(callback: keras.callbacks.Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(_stock.Callback, hook)


def _ignores_steps(callback: Any) -> bool:
    """Whether this is a stock callback whose step hooks do nothing, as it is set up."""
    if type(callback) is _stock.ModelCheckpoint:
        return callback.save_freq == "epoch"
    if type(callback) is _stock.TensorBoard:
        return callback.update_freq == "epoch" and not keras_compat.profiles(callback)
    return type(callback) is _stock.TerminateOnNaN  # A step with a NaN loss is skipped, so it never sees one.


def checked(callbacks: list[Any], optimizer: keras.Optimizer | None, directions: dict[str, bool | None]) -> list[Any]:
    """Refuse callbacks that would fail or do nothing after an epoch. `directions` has every name in the logs."""
    adds_logs = False
    for callback in callbacks:
        name = type(callback).__name__
        if not isinstance(callback, _stock.Callback):
            raise InputError(f"callbacks must be a list of Keras callbacks, but it holds a {name}.")
        if isinstance(callback, _stock.BackupAndRestore):
            raise InputError("The callback BackupAndRestore would undo the job's own resume. Leave it out.")
        if isinstance(callback, _SETTING_THE_RATE):
            if optimizer is None or not isinstance(keras_compat.learning_rate_as_given(optimizer), keras.Variable):
                raise InputError(
                    f"The callback {name} sets the learning rate, which here follows a schedule or has no single "
                    "optimizer. Leave out the callback, or the schedule with lr_schedule, warmup_steps and decay."
                )
            directions = directions | {"learning_rate": None}
        if keras_compat.is_monitoring(callback) and getattr(callback, "save_best_only", True):
            _check_monitor(callback, directions, adds_logs)
        adds_logs |= not type(callback).__module__.startswith("keras.") or isinstance(callback, _stock.LambdaCallback)
    return callbacks


def _check_monitor(callback: Any, directions: dict[str, bool | None], may_be_added: bool) -> None:
    name = type(callback).__name__
    if callback.monitor not in directions and not may_be_added:
        raise InputError(f"The callback {name} watches {callback.monitor!r}, but the logs have {some(directions, 30)}.")
    if callback.mode not in ("min", "max"):
        if (higher := directions.get(callback.monitor)) is None:
            raise InputError(f'The callback {name} watches {callback.monitor!r}. Give it mode="min" or mode="max".')
        callback.mode = "max" if higher else "min"
