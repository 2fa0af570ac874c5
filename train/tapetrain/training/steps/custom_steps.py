"""Steps that run a model's own `train_step` and `test_step`."""

from collections.abc import Callable, Collection
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.packs import Place
from tapetrain.metrics.model_metrics import Logs, ModelMetrics
from tapetrain.program.objective import fraction_of
from tapetrain.program.overrides import Apply, StepCaller
from tapetrain.training.devices import sum_over_replicas
from tapetrain.training.steps.custom_update import CustomUpdate
from tapetrain.training.steps.evaluation import EvaluationStep
from tapetrain.training.steps.step import Step, copy_of, set_to_zero, zero_variable
from tapetrain.training.steps.update import Update


class ReturnedValues:
    """The logs that a step returns and that no metric tracks. Each is logged as its value for the last batch."""

    def __init__(self, metrics: ModelMetrics, logs: Logs, summed: Collection[str]) -> None:
        self._metrics = metrics
        self._summed = summed
        self._latest = {name: source for name, source in logs.sources.items() if not isinstance(source, tuple)}
        self._running = {name: zero_variable() for name in self._latest}

    def add(self, step: Callable[[], dict[str, Any]], fraction: tf.Tensor) -> None:
        values = self._metrics.logs_of(step)[1]
        for name, total in self._running.items():
            weight = 1.0 if name in self._summed else fraction
            total.assign_add(tf.reduce_mean(tf.cast(values[name], tf.float32)) * weight)

    def end_step(self) -> None:
        for name, total in self._running.items():
            self._latest[name].assign(total)
        self.clear()

    def clear(self) -> None:
        set_to_zero(self._running.values())


class AsWrittenStep(Step):
    """For a batch that is one micro-batch on one device: `train_step` updates the weights itself."""

    scored_pass = -1  # Its results are in the model's own metrics.

    def __init__(self, caller: StepCaller, update: CustomUpdate, metrics: ModelMetrics) -> None:
        self.caller = caller
        self.update = update
        self.returned = ReturnedValues(metrics, metrics.train, caller.sums.logs)
        self.devices = update.devices
        self.forward_state = update.forward_state

    def accumulate(self, batch: Batch, place: Place, pass_index: int) -> None:
        self.forward_state.seed(place.step, place.number)
        graph = tf.compat.v1.get_default_graph()
        calls = iter(range(len(self.update.applies)))

        def on_apply(apply: Apply) -> None:
            index = next(calls)
            if tf.compat.v1.get_default_graph() is graph:
                self.update.note_gradients(index, apply.gradients)
            apply.run()

        self.returned.add(lambda: self.caller.train(batch, 1.0, on_apply), tf.constant(1.0))

    def apply(self) -> tf.Tensor:
        self.devices.run(self.returned.end_step)
        return self.update.keep_if_finite()

    def discard(self) -> None:
        self.devices.run(self.returned.clear)
        self.devices.run(self.update.roll_back)


class _Reached(BaseException):
    """Ends a trace at an `apply`. Not an Exception, which the user's code might catch."""


class SplitCustomStep(AsWrittenStep):
    """A `train_step` that calls `apply` k times takes k + 1 passes over a batch that is split.

    In pass j, every micro-batch starts from the weights that the step began with. Its earlier calls of `apply` put in
    the weights that the whole batch's updates gave, and call j adds its gradients to the sums and ends the run.
    Those of a mean count n/N. The last pass goes on to the end, so that metrics and all else count once.
    """

    def __init__(self, caller: StepCaller, update: CustomUpdate, metrics: ModelMetrics) -> None:
        super().__init__(caller, update, metrics)
        if update.applies_conditionally:
            raise InputError(
                "The model's train_step applies gradients inside a condition or a loop, so its batch cannot be split. "
                "Use one device, with micro_batch_size equal to batch_size."
            )
        self.passes = len(update.applies) + 1
        self._sums = [[zero_variable(variable.shape) for variable in apply.variables] for apply in update.applies]
        self._after = [
            [(variable, copy_of(variable)) for variable in update.updated_by(apply)] for apply in update.applies
        ]
        self._moved = [zero_variable(variable.shape) for variable in update.touched]

    def accumulate(self, batch: Batch, place: Place, pass_index: int) -> None:
        fraction = fraction_of(batch, place.batch_size)
        calls = iter(range(self.passes))
        self.forward_state.seed(place.step, place.number)
        for variable in self.update.touched:
            variable.assign(self.update.kept(variable))

        def on_apply(apply: Apply) -> None:
            if (index := next(calls)) < pass_index:
                for variable, value in self._after[index]:
                    variable.assign(value)
                return
            weight = 1.0 if index in self.caller.sums.applies else fraction
            for total, gradient in zip(self._sums[index], apply.gradients, strict=True):
                total.assign_add(tf.cast(tf.convert_to_tensor(gradient), tf.float32) * weight)
            raise _Reached

        try:
            self.returned.add(lambda: self.caller.train(batch, fraction, on_apply), fraction)
        except _Reached:
            self.update.roll_back_metrics()
        # What the step assigns by itself, such as a moving average, becomes the mean of what the micro-batches assign.
        for moved, variable, start in zip(self._moved, self.update.touched, self._before_call(pass_index), strict=True):
            moved.assign_add(tf.cast(variable - start, tf.float32) * fraction)

    def end_pass(self, pass_index: int) -> None:
        with keras_compat.without_sum_over_replicas():
            self.devices.run(lambda: self._apply_sums(pass_index))

    def apply(self) -> tf.Tensor:
        self.devices.run(lambda: self._settle(self.passes - 1))
        return super().apply()

    def discard(self) -> None:
        self.devices.run(lambda: set_to_zero([*self._moved, *tf.nest.flatten(self._sums)]))
        super().discard()

    def _before_call(self, index: int) -> list[tf.Variable]:
        """For each variable, its value after the calls of `apply` that come before this one."""
        latest = {id(variable): value for after in self._after[:index] for variable, value in after}
        return [latest.get(id(variable), self.update.kept(variable)) for variable in self.update.touched]

    def _settle(self, index: int) -> None:
        movements = sum_over_replicas(self._moved)
        for variable, start, moved in zip(self.update.touched, self._before_call(index), movements, strict=True):
            variable.assign(start + tf.cast(moved if variable.dtype.is_floating else tf.round(moved), variable.dtype))
        set_to_zero(self._moved)

    def _apply_sums(self, index: int) -> None:
        self._settle(index)
        apply = self.update.applies[index]
        gradients = sum_over_replicas(self._sums[index])
        self.update.note_gradients(index, gradients)
        apply.optimizer.apply(gradients, apply.variables)
        for variable, value in self._after[index]:
            value.assign(variable)
        set_to_zero(self._sums[index])


class CustomTestStep(EvaluationStep):
    scored_pass = -1

    def __init__(
        self, caller: StepCaller, metrics: ModelMetrics, update: Update | CustomUpdate, batching: Batching
    ) -> None:
        super().__init__(self._test, update, batching)
        self._caller = caller
        self._returned = ReturnedValues(metrics, metrics.test, caller.sums.logs)

    def apply(self) -> tf.Tensor:
        self._devices.run(self._returned.end_step)
        return super().apply()

    def discard(self) -> None:
        self._devices.run(self._returned.clear)
        super().discard()

    def _test(self, batch: Batch, place: Place) -> None:
        fraction = fraction_of(batch, place.batch_size)
        self._returned.add(lambda: self._caller.test(batch, fraction), fraction)
