"""Make an Embedding check its tokens while it trains. For one past its end, a GPU would look up zeros."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from tapetrain.base.runtime import keras, tf

_STOCK_CALL = keras.layers.Embedding.call


def complaint(layer: keras.layers.Embedding) -> str:
    return f"The layer {layer.name} expects tokens from 0 to {layer.input_dim - 1}, and got one outside that."


def _assert(layer: keras.layers.Embedding, are_known: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.Assert(condition=are_known, data=[tf.constant(complaint(layer))])


@contextmanager
def checked(report: Callable[[keras.layers.Embedding, tf.Tensor], Any] = _assert) -> Iterator[None]:
    def call(layer: keras.layers.Embedding, inputs: Any) -> tf.Tensor:
        if not isinstance(inputs, tf.Tensor):  # Sparse or ragged.
            return _STOCK_CALL(layer, inputs)
        tokens, size = tf.cast(inputs, tf.int64), layer.input_dim
        are_known = tf.reduce_all((tokens < size) & (tokens >= -size))  # Keras counts a negative one from the end.
        with tf.control_dependencies([report(layer, are_known)]):
            return _STOCK_CALL(layer, tf.identity(inputs))

    with mock.patch.object(keras.layers.Embedding, "call", call):
        yield
