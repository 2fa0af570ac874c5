"""One head's loss. A micro-batch gets the part of it that its examples account for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.program import stock_losses
from tapetrain.program.outputs import HeadOutput, both

_MEANS = ("sum_over_batch_size", "mean")


@dataclass(eq=False)
class HeadLoss(ABC):
    output: HeadOutput
    keras_loss: Any
    weight: float
    class_weights: np.ndarray | None

    def __post_init__(self) -> None:
        self.head = self.output.head
        self.name = stock_losses.display_name(self.keras_loss)
        self.stock = stock_losses.stock_name(self.keras_loss)

    @abstractmethod
    def __call__(self, batch: Batch, output: tf.Tensor, batch_size: tf.Tensor, total: tf.Tensor | None) -> tf.Tensor:
        """The micro-batch's part of the loss. `total` is the whole batch's `count`, where there is one."""

    @abstractmethod
    def labels(self, batch: Batch) -> tf.Tensor:
        """The labels, in the form that the loss takes."""

    @abstractmethod
    def is_reduced(self, batch: Batch, output: tf.Tensor) -> bool:
        """Whether it gives one number for all examples, and so may combine them in any way."""

    def standardised(self, batch: Batch, output: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor | None:
        """The loss that is trained in its place, so that the unit of a target changes nothing."""
        return None

    def count(self, batch: Batch, output: tf.Tensor) -> tf.Tensor | None:
        """What the loss is a mean over, where that is not just the examples."""
        return None


@dataclass(eq=False)
class ExampleLoss(HeadLoss):
    """For a loss that the job or a setting chose: the mean over each example's labels, summed and divided by N."""

    smoothing: float

    def __call__(self, batch: Batch, output: tf.Tensor, batch_size: tf.Tensor, total: tf.Tensor | None) -> tf.Tensor:
        return self._reduced(batch, output, self._unreduced(batch, output), batch_size)

    def standardised(self, batch: Batch, output: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor | None:
        if self.output.target_scale is None or self.stock not in stock_losses.OF_THE_ERROR:
            return None
        error = (self.output.predictions(output) - self.labels(batch)) / self.output.target_scale
        return self._reduced(batch, output, self._function(tf.zeros_like(error), error), batch_size)

    def _reduced(self, batch: Batch, output: tf.Tensor, losses: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
        head, target = self.head, batch.targets[self.head.name]
        # Down to one loss per label, so that weights can never broadcast against the wrong axis.
        rank = 1 + len(head.positions) + self._by_column
        losses = tf.reduce_mean(losses, list(range(rank, losses.shape.rank)))
        if losses.shape.rank == 0:
            losses = tf.fill(tf.shape(target)[:rank], losses)
        if self.class_weights is not None:
            losses *= class_weight_of(self.head, self.class_weights, target)
        losses = tf.reduce_mean(losses, -1) if self._by_column else losses
        per_position = batch.weights.shape.rank > 1
        losses = losses * with_rank(batch.weights, losses.shape.rank) if per_position else losses
        positions, mask = list(range(1, losses.shape.rank)), self.output.mask(output, target)
        if mask is None:
            losses = tf.reduce_mean(losses, positions)
        else:
            counted = tf.reduce_sum(tf.cast(mask, tf.float32), positions)
            losses = tf.math.divide_no_nan(tf.reduce_sum(tf.where(mask, losses, 0.0), positions), counted)
        # A sum over N, the whole batch's size. A mean here would overweight the smaller micro-batches.
        return tf.reduce_sum(losses if per_position else batch.weights * losses) / batch_size

    def labels(self, batch: Batch) -> tf.Tensor:
        head, target = self.head, batch.targets[self.head.name]
        if head.ignored is not None and head.classifies:
            target = tf.maximum(target, 0)
        one_hot = head.indexed and (self.stock != stock_losses.SPARSE if self.stock else head.form == "one_hot")
        labels = tf.one_hot(target, head.units) if one_hot else tf.cast(target, tf.float32)
        classes = head.units if head.task == "multiclass" else 2
        return labels * (1 - self.smoothing) + self.smoothing / classes if self.smoothing else labels

    def is_reduced(self, batch: Batch, output: tf.Tensor) -> bool:
        return self._unreduced(batch, output).shape.rank == 0

    @property
    def _function(self) -> Any:
        return self.keras_loss.call if isinstance(self.keras_loss, keras.losses.Loss) else self.keras_loss

    @property
    def _by_column(self) -> bool:
        return self.head.task == "multilabel" and self.class_weights is not None

    def _unreduced(self, batch: Batch, output: tf.Tensor) -> tf.Tensor:
        probabilities = self.stock in stock_losses.ON_PROBABILITIES
        labels = self.labels(batch)[..., None] if self._by_column else self.labels(batch)
        return tf.cast(self._function(labels, self.output.for_loss(output, probabilities, self._by_column)), tf.float32)


@dataclass(eq=False)
class CompiledLoss(HeadLoss):
    """Calls the user's loss object as `fit` does, and scales the result by the micro-batch's part of the batch."""

    weighted: bool  # Whether the data has weights. If not, the loss gets None for them.

    def __call__(self, batch: Batch, output: tf.Tensor, batch_size: tf.Tensor, total: tf.Tensor | None) -> tf.Tensor:
        labels, output = self.labels(batch), self.masked(batch, output)
        with keras_compat.without_division_by_replicas():
            loss = tf.cast(self.keras_loss(labels, output, self.weights(batch)), tf.float32)
        fraction = tf.cast(tf.shape(batch.weights)[0], tf.float32) / batch_size
        if loss.shape.rank:  # With no reduction, `fit` follows the gradient of the sum and logs the mean.
            return with_gradient_of(tf.reduce_sum(loss), tf.reduce_mean(loss) * fraction)
        if self.keras_loss.reduction == "sum":
            return loss
        return loss * (fraction if total is None else tf.math.divide_no_nan(self.count(batch, output), total))

    def labels(self, batch: Batch) -> tf.Tensor:
        labels = self._labels_as_saved(batch)
        return with_rank(labels, 2 + len(self.head.positions)) if self._lacks_last_axis(labels) else labels

    def _lacks_last_axis(self, values: tf.Tensor) -> bool:
        """Whether an axis must be added. Without it, Keras averages the positions before masking ignored labels."""
        head = self.head
        return self._masks_labels and not head.indexed and 1 < values.shape.rank == 1 + len(head.positions)

    def _labels_as_saved(self, batch: Batch) -> tf.Tensor:
        """The labels as the user saved them, unless one of Keras's own losses needs another form."""
        head, saved = self.head, batch.labels[self.head.name]
        if not (self.stock and head.classifies) or head.form == "vectors":
            return self._without_ignored(batch, saved)
        target = batch.targets[head.name]
        if head.indexed and self.stock != stock_losses.SPARSE:
            return saved if head.form == "one_hot" else tf.one_hot(target, head.units)
        if head.form == "one_hot":
            return target
        signs = self.stock in stock_losses.ON_SCORES and head.classes == (-1, 1)
        if signs or head.classes == tuple(range(len(head.classes))):
            return self._without_ignored(batch, saved)
        ignored = tf.cast(stock_losses.ignored_class(self.keras_loss) or 0, target.dtype)
        return tf.ensure_shape(tf.reshape(tf.where(target < 0, ignored, target), tf.shape(saved)), saved.shape)

    def weights(self, batch: Batch, with_classes: bool = True) -> tf.Tensor | None:
        weights = batch.weights if self.weighted else None
        if self.class_weights is not None and with_classes:
            by_class = class_weight_of(self.head, self.class_weights, batch.targets[self.head.name])
            return by_class * with_rank(batch.weights, by_class.shape.rank)
        # Keras would lay one weight per example along the last axis of positions.
        return weights if weights is None else with_rank(weights, 1 + len(self.head.positions))

    def masked(self, batch: Batch, output: tf.Tensor) -> tf.Tensor:
        """The output, with a Keras mask on the labels that the `ignore_label` setting names."""
        if not self._masks_labels:
            return output
        mask = self.output.mask(output, batch.targets[self.head.name])
        if self._lacks_last_axis(output):
            output = self.output.for_loss(output, probabilities=False)
        return keras_compat.with_mask(output, mask)

    def is_reduced(self, batch: Batch, output: tf.Tensor) -> bool:
        own_reduction = type(self.keras_loss).__call__ is not keras.losses.Loss.__call__
        return own_reduction or self._unreduced(batch, self.masked(batch, output)).shape.rank == 0

    def count(self, batch: Batch, output: tf.Tensor) -> tf.Tensor | None:
        reduction, weights, output = self.keras_loss.reduction, self.weights(batch), self.masked(batch, output)
        if reduction not in (*_MEANS, "mean_with_sample_weight") or self.is_reduced(batch, output):
            return None
        masks = [keras_compat.mask_of(output), keras_compat.mask_of(self._unreduced(batch, output))]
        mask = both(*(mask if mask is None else tf.cast(mask, tf.bool) for mask in masks))
        counted = None if mask is None else tf.cast(mask, tf.float32)
        if reduction not in _MEANS and weights is not None:
            counted = weights if counted is None else counted * with_rank(weights, counted.shape.rank)
        return None if counted is None else tf.reduce_sum(counted)

    @property
    def _masks_labels(self) -> bool:
        return self.head.ignored is not None and self.head.ignored != stock_losses.ignored_class(self.keras_loss)

    def _without_ignored(self, batch: Batch, labels: tf.Tensor) -> tf.Tensor:
        if not self._masks_labels:
            return labels
        counts = tf.reshape(self.output.not_ignored(batch.targets[self.head.name]), tf.shape(labels))
        return tf.where(counts, labels, tf.zeros_like(labels))

    def _unreduced(self, batch: Batch, output: tf.Tensor) -> tf.Tensor:
        as_tensor = partial(keras.ops.convert_to_tensor, dtype=self.keras_loss.dtype)
        return tf.convert_to_tensor(self.keras_loss.call(as_tensor(self.labels(batch)), as_tensor(output)))


def class_weight_of(head: Head, table: np.ndarray, target: tf.Tensor) -> tf.Tensor:
    weights = tf.constant(table)
    if head.indexed:
        return tf.gather(weights, tf.maximum(target, 0))
    if head.task == "multiclass":
        return tf.reduce_sum(target * weights, -1)
    chosen = tf.where(target > 0, weights[..., 1], weights[..., 0])
    return chosen if head.task == "multilabel" else chosen[..., 0]


def with_rank(weights: tf.Tensor, rank: int) -> tf.Tensor:
    return weights[(..., *[None] * (rank - weights.shape.rank))]


def with_gradient_of(differentiated: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(value) + (differentiated - tf.stop_gradient(differentiated))


def named_loss(name: Any) -> Any:
    try:
        return keras.losses.get(name)
    except (ValueError, TypeError):
        raise InputError(f"loss cannot be {name!r}. Use a Keras name, such as huber or mae.") from None
