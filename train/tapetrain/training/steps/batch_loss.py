"""A micro-batch's part of its batch's loss. Some losses need a first pass over the batch to know it."""

from collections.abc import Callable
from dataclasses import dataclass

from tapetrain import keras_compat
from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.packs import Place
from tapetrain.program.losses import with_gradient_of
from tapetrain.program.objective import Objective, Outputs, Result, Tensors, fraction_of
from tapetrain.program.overrides import weighting_trackers
from tapetrain.training.devices import is_first_replica, sum_over_replicas
from tapetrain.training.steps.step import rows_in_batch, set_to_zero, zero_variable
from tapetrain.training.steps.update import Update


@dataclass(eq=False)
class BatchLoss:
    """A loss that is a sum over the examples, and so needs nothing of the rest of the batch."""

    objective: Objective
    training: bool
    repeats: bool  # Whether a batch takes several updates, of which only the last counts in the metrics.

    def __call__(self, batch: Batch, place: Place) -> Result:
        fraction = fraction_of(batch, place.batch_size)
        with weighting_trackers(self.objective.model, fraction):
            outputs = self.objective.forward(batch, self.training, fraction)
            loss, head_losses = self.objective.loss(batch, outputs, place.batch_size, self.training, self.totals())
            self.measure(batch, outputs, place.last_update > 0 if self.repeats else None)
        return Result(loss, head_losses, self.objective.predictions(batch, outputs))

    def totals(self) -> Tensors | None:
        return None

    def measure(self, batch: Batch, outputs: Outputs, only_if: tf.Tensor | None) -> None:
        if only_if is None or not self.objective.update_metrics:
            self.objective.measure(batch, outputs, self.training)
        else:
            tf.cond(only_if, lambda: self.objective.measure(batch, outputs, self.training), lambda: None)


class TwoPassLoss(BatchLoss):
    """A loss that needs a first pass, in which `look` runs on each micro-batch. `settle` runs once after it."""

    variables: list[tf.Variable]
    suits_xla = True

    def look(self, batch: Batch, place: Place) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        set_to_zero(self.variables)


class CountedLoss(TwoPassLoss):
    """A mean over the batch's unmasked labels, or over its weights. The first pass only counts them."""

    def __init__(self, objective: Objective, training: bool, repeats: bool, heads: list[str]) -> None:
        super().__init__(objective, training, repeats)
        self._totals = {name: zero_variable() for name in heads}
        self.variables = list(self._totals.values())

    def look(self, batch: Batch, place: Place) -> None:
        # Outside training nothing changes state, so TensorFlow drops all but the masks from this graph.
        outputs = self.objective.forward(batch, training=False)
        for name, count in self.objective.counts(batch, outputs, self.training).items():
            self._totals[name].assign_add(count)

    def settle(self) -> None:
        for variable, total in zip(self.variables, sum_over_replicas(self.variables), strict=True):
            variable.assign(total)

    def totals(self) -> Tensors:
        return {name: tf.identity(total) for name, total in self._totals.items()}


class WholeBatchLoss(TwoPassLoss):
    """A loss that compares examples with each other. This is GradCache (Gao et al., 2021).

    The first pass keeps the batch's outputs. The loss, and its gradient with respect to them, is computed once.
    The second pass runs each micro-batch again, and back-propagates its rows of that gradient.
    """

    def __init__(
        self, objective: Objective, update: Update | None, repeats: bool, sample: tuple[Batch, Outputs], sizes: Batching
    ) -> None:
        """`update` is None in evaluation."""
        super().__init__(objective, update is not None, repeats)
        self._update = update
        self._rows = sizes.batch_size
        self.suits_xla = self._even = not sizes.short_batch  # With a short batch, `settle` has shapes of any size.
        batch, outputs = sample

        def room_for(tensor: tf.Tensor) -> tf.Variable:
            return zero_variable(
                (self._rows, *tensor.shape[1:]), tf.float32 if tensor.dtype.is_floating else tf.float64
            )

        batch = self._without_unread_inputs(batch)
        self._like = batch, outputs.tensors
        masks = {name: keras_compat.mask_of(output) for name, output in outputs.tensors.items()}
        self._batch = map_batches(room_for, batch)
        self._outputs = {name: room_for(output) for name, output in outputs.tensors.items()}
        self._masks = {name: room_for(mask) for name, mask in masks.items() if mask is not None}
        self._penalties = [zero_variable() for _ in outputs.penalties]
        self._examples = zero_variable()
        self._last_update = zero_variable()
        self._collected = (self._batch, self._outputs, self._masks, self._penalties, self._examples, self._last_update)
        self.variables = tf.nest.flatten(self._collected)
        # `settle` puts the gradients with respect to the outputs and the penalties in their place.
        self._loss = zero_variable()
        self._head_losses = {name: zero_variable() for name in objective.losses}
        self._activations: dict[str, Callable] = {}

    def look(self, batch: Batch, place: Place) -> None:
        fraction = fraction_of(batch, place.batch_size)
        rows = rows_in_batch(batch, place)
        outputs = self.objective.forward(batch, self.training, fraction)

        def keep(variable: tf.Variable, values: tf.Tensor) -> None:
            variable.scatter_update(tf.IndexedSlices(tf.cast(values, variable.dtype), rows))

        map_batches(keep, self._batch, self._without_unread_inputs(batch))
        for name, output in outputs.tensors.items():
            keep(self._outputs[name], self._before_activation(name, output))
        for name, variable in self._masks.items():
            keep(variable, keras_compat.mask_of(outputs.tensors[name]))
        for total, penalty in zip(self._penalties, outputs.penalties, strict=True):
            total.assign_add(penalty * fraction)
        self._examples.assign_add(tf.cast(place.size, tf.float32))
        self._last_update.assign_add(tf.cast(place.last_update, tf.float32))

    def settle(self) -> None:
        """Compute the batch's loss and its gradient. Each replica does so, on the outputs of all replicas."""
        batch, values, masks, penalties, examples, last_update = sum_over_replicas(self._collected)
        size = self._rows if self._even else tf.cast(examples, tf.int32)
        batch = map_batches(lambda array, like: tf.cast(array[:size], like.dtype), batch, self._like[0])
        with tf.GradientTape() as tape:
            tape.watch((values, penalties))
            tensors = {name: self._as_output(name, values[name][:size], masks.get(name), size) for name in values}
            outputs = Outputs(tensors, penalties)
            loss, head_losses = self.objective.loss(batch, outputs, size, self.training)
        self.measure(batch, outputs, is_first_replica() & (last_update > 0))
        self._loss.assign(loss)
        for name, variable in self._head_losses.items():
            variable.assign(head_losses[name])
        if self._update:
            of_outputs, of_weights = tape.gradient(loss, ((values, penalties), self._update.variables))
            kept = tf.nest.flatten((self._outputs, self._penalties))
            for variable, gradient in zip(kept, tf.nest.flatten(of_outputs), strict=True):
                variable.assign(tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient))
            # Weights that the loss itself reads, such as a learned temperature.
            scale = self._update.loss_scale.scale(1 / self._update.devices.replicas)
            self._update.add([None if grad is None else tf.convert_to_tensor(grad) * scale for grad in of_weights])

    def __call__(self, batch: Batch, place: Place) -> Result:
        fraction = fraction_of(batch, place.batch_size)
        rows = rows_in_batch(batch, place)
        with weighting_trackers(self.objective.model, fraction):
            outputs = self.objective.forward(batch, self.training, fraction)
        # A number whose gradient with respect to each output is the one that the whole batch's loss has.
        pull = tf.zeros(())
        for name, output in outputs.tensors.items():
            if output.dtype.is_floating:
                values = tf.cast(self._before_activation(name, output), tf.float32)
                pull += tf.reduce_sum(values * tf.gather(self._outputs[name], rows))
        for gradient, penalty in zip(self._penalties, outputs.penalties, strict=True):
            pull += gradient * penalty * fraction
        head_losses = {name: total * fraction for name, total in self._head_losses.items()}
        loss = with_gradient_of(pull, self._loss * fraction)
        return Result(loss, head_losses, self.objective.predictions(batch, outputs))

    def _without_unread_inputs(self, batch: Batch) -> Batch:
        return batch if self.objective.reads_inputs else batch._replace(inputs={})

    def _before_activation(self, name: str, output: tf.Tensor) -> tf.Tensor:
        """Keras's cross-entropies use the logits behind a sigmoid or a softmax, so those are what is kept."""
        logits = keras_compat.logits_of(output)
        if logits is None or output.op.type not in ("Sigmoid", "Softmax"):
            return output
        self._activations[name] = getattr(keras.activations, output.op.type.lower())
        return logits

    def _as_output(self, name: str, values: tf.Tensor, mask: tf.Tensor | None, size: tf.Tensor) -> tf.Tensor:
        output = self._activations.get(name, tf.identity)(tf.cast(values, self._like[1][name].dtype))
        return output if mask is None else keras_compat.with_mask(output, mask[:size] > 0)
