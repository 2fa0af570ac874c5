"""Exact BatchNormalization: the whole batch's statistics and gradient, with the activations of one micro-batch.

With L uses of BatchNormalization, a step makes 2L + 1 passes over its micro-batches:
1. For each use in order, run up to it, and gather its input's mean and variance over the batch.
2. Run the whole model with those statistics as watched inputs; sum the gradients of weights and statistics.
3. For each use in reverse, run up to it, and send its statistics' gradient back through its input.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.packs import Place
from tapetrain.kernels import normalization
from tapetrain.program.objective import Result
from tapetrain.training.devices import sum_over_replicas
from tapetrain.training.steps.batch_loss import BatchLoss
from tapetrain.training.steps.plain import PlainStep
from tapetrain.training.steps.step import rows_in_batch, set_to_zero, zero_variable
from tapetrain.training.steps.update import Update


class _Given(NamedTuple):
    """What a pass hands one use from outside the model, and takes the gradients of."""

    mean: tf.Tensor
    variance: tf.Tensor
    inputs: tuple[tf.Tensor, ...] = ()  # The micro-batch's input, if it was kept.


@dataclass(eq=False)
class _Reached(BaseException):
    """Ends a trace at a use. Not an Exception, which Keras would catch and rewrite."""

    inputs: tf.Tensor
    mask: tf.Tensor | None


class _Use:
    """One call of a layer; a shared layer has several, each with statistics of its own."""

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.axes = keras_compat.reduction_axes(layer)
        self.sums = [zero_variable(layer.moving_mean.shape) for _ in range(5)]
        self.count, self.mean, self.squares, self.mean_gradient, self.variance_gradient = self.sums

    def statistics(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.identity(self.mean), tf.math.divide_no_nan(self.squares, self.count)

    def gather(self, reached: _Reached) -> None:
        # Merging means and squared offsets loses nothing to a large mean, as raw sums of squares would.
        count, mean, variance = normalization.moments(self.layer, reached.inputs, reached.mask)
        shift = mean - self.mean
        weight = tf.math.divide_no_nan(count, self.count + count)
        self.squares.assign_add(variance * count + shift**2 * self.count * weight)
        self.mean.assign_add(shift * weight)
        self.count.assign_add(count)

    def merge_statistics(self) -> None:
        """Give every replica the statistics of all."""
        count, total = sum_over_replicas((self.count, self.count * self.mean))
        mean = tf.math.divide_no_nan(total, count)
        self.squares.assign(sum_over_replicas(self.squares + self.count * (self.mean - mean) ** 2))
        self.mean.assign(mean)
        self.count.assign(count)

    def merge_gradients(self) -> None:
        gradients = (self.mean_gradient, self.variance_gradient)
        for variable, total in zip(gradients, sum_over_replicas(gradients), strict=True):
            variable.assign(total)

    def through_statistics(self, reached: _Reached) -> tf.Tensor:
        """The loss's gradient with respect to the input, as far as it goes through the batch's statistics."""
        shape = [1 if axis in self.axes else -1 for axis in range(len(self.axes) + 1)]
        level = tf.reshape(tf.math.divide_no_nan(self.mean_gradient, self.count), shape)
        slope = tf.reshape(tf.math.divide_no_nan(2 * self.variance_gradient, self.count), shape)
        gradient = level + slope * (reached.inputs - tf.reshape(self.mean, shape))
        return gradient if reached.mask is None else tf.where(tf.cast(reached.mask, tf.bool)[..., None], gradient, 0.0)


class ExactBatchNormStep(PlainStep):
    def __init__(self, loss: BatchLoss, update: Update, layers: list[keras.Layer]) -> None:
        """`layers` has the layer of each use, in order."""
        super().__init__(loss, update)
        self.network = loss.objective.network
        self.layers = list(dict.fromkeys(layers))
        self.uses = [_Use(layer) for layer in layers]
        self.passes = 2 * len(self.uses) + 1
        self.scored_pass = len(self.uses)

    def accumulate(self, batch: Batch, place: Place, pass_index: int) -> Result | None:
        rows = rows_in_batch(batch, place)
        if pass_index == self.scored_pass:
            self.forward_state.begin(place)
            given = self._given(len(self.uses), rows)
            with self._normalising_with(given):
                result, gradients = self.add_gradients(batch, place, also_of=given)
            self._add_to_uses(gradients, rows)
            return result
        self.forward_state.seed(place.step, place.number)  # The same seeds in every pass, and so the same dropout.
        if pass_index < self.scored_pass:
            self._gather(pass_index, self._run_up_to(batch, self._given(pass_index, rows)), rows)
        else:
            self._send_back(self.passes - 1 - pass_index, batch, rows)
        return None

    def end_pass(self, pass_index: int) -> None:
        devices = self.update.devices
        if devices.replicas > 1 and pass_index < self.scored_pass:
            devices.run(self.uses[pass_index].merge_statistics)
        elif devices.replicas > 1:
            devices.run(self.uses[self.passes - 2 - pass_index].merge_gradients)

    @contextmanager
    def same_forward_pass(self, batch: Batch, place: Place) -> Iterator[None]:
        given = self._given(len(self.uses), rows_in_batch(batch, place))
        with super().same_forward_pass(batch, place), self._normalising_with(given):
            yield

    def apply(self) -> tf.Tensor:
        self.update.devices.run(self._move_averages)
        self.update.devices.run(self._clear)
        return self.update.apply()

    def discard(self) -> None:
        self.update.devices.run(self._clear)
        self.update.discard()

    def _move_averages(self) -> None:
        """Keras moved the averages in every pass. Start again from the last step's, and move them once."""
        self.forward_state.roll_back_statistics()
        for use in self.uses:
            layer = use.layer
            for average, value in zip((layer.moving_mean, layer.moving_variance), use.statistics(), strict=True):
                average.assign(average * layer.momentum + value * (1 - layer.momentum))

    def _clear(self) -> None:
        set_to_zero(total for use in self.uses for total in use.sums)

    def _given(self, uses: int, rows: tf.Tensor) -> list[_Given]:
        return [_Given(*use.statistics()) for use in self.uses[:uses]]

    def _gather(self, index: int, reached: _Reached, rows: tf.Tensor) -> None:
        self.uses[index].gather(reached)

    def _send_back(self, index: int, batch: Batch, rows: tf.Tensor) -> None:
        given = self._given(index, rows)
        with tf.GradientTape() as tape:
            tape.watch(given)
            reached = self._run_up_to(batch, given)
        of_inputs = self._gradient_of_inputs(index, reached, rows)
        of_weights, of_given = tape.gradient(reached.inputs, (self.update.variables, given), of_inputs)
        self.update.add(of_weights)
        self._add_to_uses(of_given, rows)

    def _gradient_of_inputs(self, index: int, reached: _Reached, rows: tf.Tensor) -> tf.Tensor:
        """The part of that gradient which no pass has sent back yet."""
        return self.uses[index].through_statistics(reached)

    def _add_to_uses(self, gradients: list[_Given], rows: tf.Tensor) -> None:
        for use, of_given in zip(self.uses, gradients, strict=False):
            for total, gradient in ((use.mean_gradient, of_given.mean), (use.variance_gradient, of_given.variance)):
                if gradient is not None:
                    total.assign_add(gradient)

    def _run_up_to(self, batch: Batch, given: list[_Given]) -> _Reached:
        """Run the model until the first use that is given nothing. Trackers in its layers count in no such pass."""
        metrics = keras_compat.metrics_of(self.network.model)
        muted = all_of(keras_compat.patched(metric, "update_state", lambda *_, **__: None) for metric in metrics)
        try:
            with self._normalising_with(given), muted:
                self.network(batch.inputs, training=True)
        except _Reached as reached:
            return reached
        raise InputError(
            "Exact BatchNormalization needs a model that calls the same layers every time. Set batch_norm=micro."
        )

    def _normalising_with(self, given: list[_Given]) -> AbstractContextManager[None]:
        calls = count()

        def moments(inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
            if (index := next(calls)) < len(given):
                return given[index].mean, given[index].variance
            raise _Reached(inputs, mask)

        return all_of(keras_compat.replacing_moments(layer, moments) for layer in self.layers)


class KeptInputsStep(ExactBatchNormStep):
    """The same passes, for a batch whose inputs of the uses are small enough to keep, with their gradients.

    A use then reads its kept input, so TensorFlow drops the layers before it from the graph, and a gradient stops
    there until that use's own pass sends it on. Each layer runs forward twice and backward once, whatever L is.
    """

    def __init__(
        self, loss: BatchLoss, update: Update, layers: list[keras.Layer], shapes: list[tuple[int, ...]]
    ) -> None:
        super().__init__(loss, update, layers)
        self._inputs, self._gradients = ([zero_variable(shape) for shape in shapes] for _ in range(2))

    def _given(self, uses: int, rows: tf.Tensor) -> list[_Given]:
        pairs = zip(super()._given(uses, rows), self._inputs, strict=False)
        return [given._replace(inputs=(tf.gather(kept, rows),)) for given, kept in pairs]

    def _gather(self, index: int, reached: _Reached, rows: tf.Tensor) -> None:
        super()._gather(index, reached, rows)
        self._inputs[index].scatter_update(tf.IndexedSlices(reached.inputs, rows))
        self._gradients[index].scatter_update(tf.IndexedSlices(0.0, rows))

    def _gradient_of_inputs(self, index: int, reached: _Reached, rows: tf.Tensor) -> tf.Tensor:
        return super()._gradient_of_inputs(index, reached, rows) + tf.gather(self._gradients[index], rows)

    def _add_to_uses(self, gradients: list[_Given], rows: tf.Tensor) -> None:
        super()._add_to_uses(gradients, rows)
        for total, of_given in zip(self._gradients, gradients, strict=False):
            if (gradient := of_given.inputs[0]) is not None:
                total.scatter_add(tf.IndexedSlices(tf.convert_to_tensor(gradient), rows))

    def _normalising_with(self, given: list[_Given]) -> AbstractContextManager[None]:
        kept = (use.inputs[0] for use in given)

        def call(stock: Callable[..., tf.Tensor], inputs: tf.Tensor, training: Any = None, mask: Any = None) -> Any:
            inputs = tf.ensure_shape(next(kept, inputs), inputs.shape) if training else inputs
            return stock(inputs, training=training, mask=mask)

        reading_kept = [keras_compat.patched(layer, "call", partial(call, layer.call)) for layer in self.layers]
        return all_of([super()._normalising_with(given), *reading_kept])
