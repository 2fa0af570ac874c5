"""What a head's output is, and what the metrics and the export get in its place."""

from dataclasses import dataclass

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.heads import Head
from tapetrain.base.runtime import keras, tf


@dataclass(frozen=True)
class HeadOutput:
    head: Head
    activation: str | None = None  # The sigmoid or the softmax that the model ends in.
    missing_activation: str | None = None  # What turns its logits or raw scores into probabilities.
    target_scale: np.ndarray | None = None  # What a standardised regression divides its errors by.

    def describe(self) -> str:
        if self.head.raw or self.head.task == "other":
            return "served unchanged, which the setting outputs overrides"
        return "on logits, served as probabilities" if self.missing_activation else ""

    def served(self, output: tf.Tensor) -> tf.Tensor:
        unchanged = self.head.raw or not (self.head.classifies or self.missing_activation)
        return as_float32(output) if unchanged else self.predictions(output)

    def predictions(self, output: tf.Tensor) -> tf.Tensor:
        """Probabilities for a classifier, with the shape (N, *positions, units)."""
        return self.for_loss(output, probabilities=True)

    def for_loss(self, output: tf.Tensor, probabilities: bool, extra_axis: bool = False) -> tf.Tensor:
        """Redo a final activation in float32 from its logits, which Keras's losses then find and use for stability."""
        activation, logits = self.activation, keras_compat.logits_of(output)
        if probabilities and self.missing_activation:
            activation, logits = self.missing_activation, output
        redo = activation is not None and logits is not None
        values = tf.cast(logits if redo else output, tf.float32)
        if values.shape.rank == 1 + len(self.head.positions):
            values = values[..., None]
        values = values[..., None] if extra_axis else values
        return getattr(keras.ops, activation or "")(values) if redo else values

    def mask(self, output: tf.Tensor, target: tf.Tensor) -> tf.Tensor | None:
        """Which labels count: those that are neither masked by the model nor ignored. None if all do."""
        return both(self.models_mask(output), self.not_ignored(target))

    def models_mask(self, output: tf.Tensor) -> tf.Tensor | None:
        mask = keras_compat.mask_of(output)
        fits = mask is not None and self.head.positions and mask.shape.rank == 1 + len(self.head.positions)
        return tf.cast(mask, tf.bool) if fits else None

    def not_ignored(self, target: tf.Tensor) -> tf.Tensor | None:
        if self.head.ignored is None:
            return None
        return tf.not_equal(target if self.head.indexed else target[..., 0], self.head.ignored_target)


def both(mask: tf.Tensor | None, other: tf.Tensor | None) -> tf.Tensor | None:
    return other if mask is None else mask if other is None else mask & other


def as_float32(output: tf.Tensor) -> tf.Tensor:
    return tf.cast(output, tf.float32) if output.dtype.is_floating else output
