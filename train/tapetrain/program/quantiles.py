"""The quantiles of a regression, for any model: its prediction plus an offset for each, times a scale for the example.

The scale follows the prediction and the inputs. It is above 0 and the offsets rise, so the quantiles never cross.
"""

import math
from collections.abc import Mapping

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Input
from tapetrain.base.runtime import tf

SUFFIX = "_quantiles"
_MOST_CLUES, _MOST_OWN_SCALES = 64, 32


class Quantiles:
    def __init__(self, head: Head, shares: tuple[float, ...], inputs: Mapping[str, Input]) -> None:
        self.head, self.shares = head, shares
        self._read = [
            name
            for name, described in inputs.items()
            if described.dtype != "string"
            and len(described.shape) <= 2
            and None not in described.shape
            and not any(column.is_known_ahead for column in described.columns)
        ]
        self._scales = head.units if head.units <= _MOST_OWN_SCALES else 1
        blank = {name: tf.zeros((1, *inputs[name].shape)) for name in self._read}
        clues = self.clues(blank, tf.zeros((1, 1, head.units))).shape[1]
        positions = [size or 1 for size in head.positions] if None not in head.positions else [1]

        def variable(*shape: int, value: float) -> tf.Variable:
            return tf.Variable(np.full(shape, value, np.float32), trainable=False)

        self.mean, self.spread = variable(clues, value=0), variable(clues, value=1)  # Of the clues.
        self.kernel, self.bias = variable(3 * clues, self._scales, value=0), variable(self._scales, value=0)
        self.usual_miss = variable(math.prod(positions), head.units, value=1)
        self.offsets = variable(head.units, len(shares), value=np.nan)  # Until they are fitted.

    def __call__(self, inputs: Mapping[str, tf.Tensor], output: tf.Tensor) -> tf.Tensor:
        predictions = tf.reshape(output, (tf.shape(output)[0], -1, self.head.units))
        scales = self.scales(self.clues(inputs, predictions))[:, None] * self.usual_miss
        values = predictions[..., None] + scales[..., None] * self.offsets
        shape = tf.concat([tf.shape(output), [len(self.shares)]], axis=0)
        return tf.ensure_shape(tf.reshape(values, shape), (*output.shape, len(self.shares)))

    def clues(self, inputs: Mapping[str, tf.Tensor], predictions: tf.Tensor) -> tf.Tensor:
        """What an example's scale may depend on: its prediction, its last values, and how much its series moves."""
        level = tf.reduce_mean(predictions, axis=1)
        clues = [level if self._scales == self.head.units else tf.reduce_mean(level, axis=1, keepdims=True)]
        for name in self._read:
            x = tf.cast(inputs[name], tf.float32)
            if x.shape.rank == 1:
                clues.append(x[:, None])
                continue
            steps = x[..., None] if x.shape.rank == 2 else x[..., :_MOST_CLUES]
            moves = tf.abs(steps[:, 1:] - steps[:, :-1])[:, -_MOST_CLUES:]
            clues += [x[:, -_MOST_CLUES:] if x.shape.rank == 2 else steps[:, -1], tf.reduce_mean(moves, axis=1)]
        return tf.concat(clues, axis=1)

    def features(self, clues: tf.Tensor) -> tf.Tensor:
        values = (clues - self.mean) / self.spread
        values = tf.clip_by_value(tf.where(tf.math.is_nan(values), 0.0, values), -4.0, 4.0)
        return tf.concat([values, tf.abs(values), tf.sign(values) * tf.sqrt(tf.abs(values))], axis=1)

    def scales(self, clues: tf.Tensor) -> tf.Tensor:
        return tf.exp(tf.matmul(self.features(clues), self.kernel) + self.bias)
