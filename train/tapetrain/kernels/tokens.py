"""Make an Embedding check its tokens while it trains. For one past its end, a GPU would look up zeros."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from tapetrain.base.runtime import keras, tf

_STOCK_CALL = keras.layers.Embedding.call


def asserted(layer: keras.layers.Embedding, unknown: tf.Tensor) -> tf.Operation:
    message = ["the token", unknown, f"is not in [0, {layer.input_dim}), the range of {layer.name!r}"]
    return tf.raw_ops.Assert(condition=unknown == 0, data=message)


@contextmanager
def checked(report: Callable[[keras.layers.Embedding, tf.Tensor], Any] = asserted) -> Iterator[None]:
    """`report` gets a token that the layer's table lacks, or 0."""

    def call(layer: keras.layers.Embedding, inputs: Any) -> tf.Tensor:
        if not isinstance(inputs, tf.Tensor):  # Sparse or ragged.
            return _STOCK_CALL(layer, inputs)
        tokens, size = tf.cast(inputs, tf.int64), layer.input_dim
        others = tf.where((tokens < size) & (tokens >= -size), tf.zeros_like(tokens), tokens)  # Keras wraps negatives.
        greatest, least = tf.reduce_max(others), tf.minimum(tf.reduce_min(others), 0)
        with tf.control_dependencies([report(layer, tf.where(greatest > 0, greatest, least))]):
            return _STOCK_CALL(layer, tf.identity(inputs))

    with mock.patch.object(keras.layers.Embedding, "call", call):
        yield
