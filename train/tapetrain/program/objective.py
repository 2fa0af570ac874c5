"""What training minimises. For a batch of N examples, and unless the model's own code says otherwise:

loss = (1/N) * sum_i w_i * sum_h k_h * c_h[y_hi] * loss_h(example i)  +  model.losses
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from tapetrain import keras_compat
from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.heads import MASKED
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.program.losses import CompiledLoss, HeadLoss, with_gradient_of, with_rank
from tapetrain.program.network import Network
from tapetrain.program.outputs import HeadOutput
from tapetrain.program.overrides import overrides

T = TypeVar("T")
Tensors = dict[str, tf.Tensor]


class Outputs(NamedTuple):
    tensors: Tensors  # By the model's own names.
    penalties: list[tf.Tensor]  # `model.losses`.


class Result(NamedTuple, Generic[T]):
    """What a micro-batch gave. The losses of a batch's micro-batches add up to the batch's."""

    loss: T
    head_losses: dict[str, T]
    predictions: dict[str, T]


class Objective:
    """The heads' losses, the output that the `objective` setting names, and the model's penalties."""

    def __init__(
        self, network: Network, heads: dict[str, HeadOutput], losses: dict[str, HeadLoss], minimised: str | None = None
    ) -> None:
        self.network, self.heads, self.losses, self.minimised = network, heads, losses, minimised
        self.model, self.validation_losses = network.model, losses
        # The terms of `add_loss` that are sums over the examples: each one's layer, and its place among the layer's.
        self.summed_penalties: list[tuple[keras.Layer, int]] = []
        # Whether the loss or the metrics need the inputs, beside the outputs and the labels.
        self.reads_inputs = overrides(self.model, "compute_loss") or overrides(self.model, "compute_metrics")
        self.skips_weightless = False  # Whether the metrics leave out the examples with the weight 0.
        # Gets the arguments of `compute_metrics`. Set where the model has metrics of its own.
        self.update_metrics: Callable[..., None] | None = None

    def validate_without_class_weights(self) -> None:
        """Leave the class weights out of the loss outside training, as `fit` does."""
        self.validation_losses = self._without_class_weights()

    def without_class_weights(self) -> AbstractContextManager[None]:
        """As `validate_without_class_weights`, for a step that is traced in this block."""
        return keras_compat.patched(self, "validation_losses", self._without_class_weights())

    def _without_class_weights(self) -> dict[str, HeadLoss]:
        return {name: replace(loss, class_weights=None) for name, loss in self.losses.items()}

    @property
    def validates_with_class_weights(self) -> bool:
        return any(loss.class_weights is not None for loss in self.validation_losses.values())

    def forward(self, batch: Batch, training: bool, fraction: tf.Tensor | float = 1.0) -> Outputs:
        """Run the model on this `fraction` of a batch. A sum is scaled up to the batch, and so adds up like a mean."""
        tensors, added = self.network.outputs(batch.inputs, training), keras_compat.added_losses
        summed = {id(term) for layer, place in self.summed_penalties for term in added(layer)[place : place + 1]}
        totals = [(tf.reduce_sum(tf.cast(term, tf.float32)), id(term) in summed) for term in self.model.losses]
        return Outputs(tensors, [total / fraction if is_a_sum else total for total, is_a_sum in totals])

    def loss(
        self, batch: Batch, outputs: Outputs, batch_size: Any, training: bool, totals: Tensors | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        """This micro-batch's part of the loss, and of each head's. `totals` are the whole batch's `counts`."""
        by_head, batch_size = self.network.by_head(outputs.tensors), tf.cast(batch_size, tf.float32)
        losses = self.losses if training else self.validation_losses
        head_losses, terms = {}, []
        for name, loss in losses.items():
            term = head_losses[name] = loss(batch, by_head[name], batch_size, (totals or {}).get(name))
            standardised = loss.standardised(batch, by_head[name], batch_size)
            if standardised is not None:
                # Losses in different units cannot be added up. A single loss is still logged in its own unit.
                term = standardised if len(self.losses) > 1 else with_gradient_of(standardised, term)
            terms.append(loss.weight * term)
        if self.minimised:
            output = tf.cast(by_head[self.minimised], tf.float32)
            per_example = tf.reduce_mean(output, list(range(1, output.shape.rank)))
            terms.append(tf.reduce_sum(batch.weights * per_example) / batch_size)
        # Each micro-batch sees the penalties whole, so it takes only its fraction of them.
        terms += [fraction_of(batch, batch_size) * penalty for penalty in outputs.penalties]
        if not terms:
            raise InputError(
                "With no labels there is nothing to minimise: the model has no losses of its own. "
                f"Set objective to one of its outputs ({some(by_head)}), or call add_loss in it."
            )
        return tf.add_n(terms), head_losses

    def counts(self, batch: Batch, outputs: Outputs, training: bool) -> Tensors:
        by_head, losses = self.network.by_head(outputs.tensors), self.losses if training else self.validation_losses
        counts = {name: loss.count(batch, by_head[name]) for name, loss in losses.items()}
        return {name: count for name, count in counts.items() if count is not None}

    def may_couple(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether the loss could combine examples in a way that a trial on a few of them would not show."""
        by_head = self.network.by_head(outputs.tensors)
        return any(loss.is_reduced(batch, by_head[name]) for name, loss in self.losses.items())

    def measure(self, batch: Batch, outputs: Outputs, training: bool) -> None:
        """Update the model's own metrics."""
        if self.update_metrics:
            self.update_metrics(*self.keras_arguments(batch, outputs, training))

    def predictions(self, batch: Batch, outputs: Outputs) -> Tensors:
        """Each head's predictions for the built-in metrics, with MASKED where a label does not count."""
        by_head, predictions = self.network.by_head(outputs.tensors), {}
        for name, target in batch.targets.items():
            values, mask = self.heads[name].predictions(by_head[name]), self.heads[name].mask(by_head[name], target)
            if self.skips_weightless:
                counts = with_rank(batch.weights > 0, values.shape.rank - 1)
                mask = counts if mask is None else mask & counts
            predictions[name] = values if mask is None else tf.where(mask[..., None], values, MASKED)
        return predictions

    def keras_arguments(self, batch: Batch, outputs: Outputs, training: bool) -> tuple[Any, Any, Any, Any]:
        """The x, y, y_pred and sample_weight that `fit` would pass to `compute_loss` and `compute_metrics`."""
        network, tensors = self.network, dict(outputs.tensors)
        labels, weights = {}, {}
        for name, loss in self.losses.items():
            output = network.output_of[name]
            labels[output] = loss.labels(batch)
            if isinstance(loss, CompiledLoss):
                tensors[output], weights[output] = loss.masked(batch, tensors[output]), loss.weights(batch, training)
            else:
                weights[output] = with_rank(batch.weights, 1 + len(loss.head.positions))
        unweighted = all(weight is None for weight in weights.values())
        x = network.packed_inputs(batch.inputs) if self.reads_inputs else None
        y = network.packed_outputs(labels) if labels else None
        return x, y, network.packed_outputs(tensors), None if unweighted else network.packed_outputs(weights)


class ModelsOwnLoss(Objective):
    """An overridden `compute_loss`. It is taken for a mean over the examples, until a trial shows otherwise."""

    def __init__(self, network: Network, heads: dict[str, HeadOutput], weights: Callable[[Batch, bool], Any]) -> None:
        super().__init__(network, heads, {})
        self._weights = weights

    def loss(
        self, batch: Batch, outputs: Outputs, batch_size: Any, training: bool, totals: Tensors | None = None
    ) -> tuple[tf.Tensor, Tensors]:
        with keras_compat.with_losses(self.model, outputs.penalties), keras_compat.without_division_by_replicas():
            loss = keras_compat.compute_loss(self.model, *self.keras_arguments(batch, outputs, training), training)
        loss = tf.cast(loss, tf.float32)
        if loss.shape.rank:
            raise InputError(f"compute_loss gives values of shape {loss.shape}. Return one number, such as their mean.")
        return loss * fraction_of(batch, batch_size), {}

    def may_couple(self, batch: Batch, outputs: Outputs) -> bool:
        """True under a mask, because Keras then averages over the unmasked positions of the whole batch."""
        ignores = any(output.head.ignored is not None for output in self.heads.values())
        return ignores or any(keras_compat.mask_of(tensor) is not None for tensor in outputs.tensors.values())

    def keras_arguments(self, batch: Batch, outputs: Outputs, training: bool) -> tuple[Any, Any, Any, Any]:
        network = self.network
        x, y = network.packed_inputs(batch.inputs), network.packed_labels(batch.labels)
        return x, y, network.packed_outputs(outputs.tensors), self._weights(batch, training)


def fraction_of(batch: Batch, batch_size: Any) -> tf.Tensor:
    return tf.cast(tf.shape(batch.weights)[0], tf.float32) / tf.cast(batch_size, tf.float32)
