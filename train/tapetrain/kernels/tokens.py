"""Refuse a token outside an Embedding's table. A GPU or XLA would silently look up some other value for it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras, tf

_STOCK_CALL = keras.layers.Embedding.call


def check_ranges(inputs: Mapping[str, keras.KerasTensor], ranges: Mapping[str, tuple[int, int]], split: str) -> None:
    """Before training, check the least and the greatest value of each input that goes straight into an Embedding."""
    for name, tensor in inputs.items():
        least, greatest = ranges.get(name, (0, 0))
        for layer in keras_compat.layers_that_read(tensor):
            if isinstance(layer, keras.layers.Embedding) and (least < 0 or greatest >= layer.input_dim):
                raise InputError(
                    f"The model's {layer.name!r} expects tokens from 0 to {layer.input_dim - 1}, but {name!r} "
                    f"runs from {least} to {greatest} in the {split} data."
                )


def asserted(layer: keras.layers.Embedding, unknown: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.Assert(condition=unknown == 0, data=["the token", unknown, _out_of_range(layer)])


def checked(
    report: Callable[[keras.layers.Embedding, tf.Tensor], Any] = asserted,
    may_be_negative: Callable[[keras.layers.Embedding], bool] = lambda _: True,
) -> AbstractContextManager[Any]:
    """Make every Embedding call `report` before a lookup, with a token that its table lacks, or with 0 if none.

    Keras counts a negative token from the table's end. `may_be_negative` tells for which layers that is allowed.
    """

    def call(layer: keras.layers.Embedding, inputs: Any) -> tf.Tensor:
        if not isinstance(inputs, tf.Tensor):  # Sparse or ragged.
            return _STOCK_CALL(layer, inputs)
        tokens = tf.cast(inputs, tf.int64)
        least, greatest = tf.reduce_min(tokens), tf.reduce_max(tokens)
        lowest = -layer.input_dim if may_be_negative(layer) else 0
        unknown = tf.where(least < lowest, least, tf.where(greatest >= layer.input_dim, greatest, 0))
        with tf.control_dependencies([report(layer, unknown)]):
            return _STOCK_CALL(layer, tf.identity(inputs))

    return mock.patch.object(keras.layers.Embedding, "call", call)


class UnknownTokens:
    """XLA drops assertions, so a compiled step records an unknown token in a variable, which the host then reads."""

    def __init__(self, layers: list[keras.Layer]) -> None:
        self._embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
        self._tokens = tf.Variable(tf.zeros(len(self._embeddings), tf.int64), trainable=False)  # 0 for none.
        self._is_in_use = False

    def record(self, layer: keras.layers.Embedding, unknown: tf.Tensor) -> tf.Operation:
        """The `report` for `checked` under XLA."""
        if keras_compat.in_nested_function():  # The export could reuse such a trace, and lacks the variable.
            return asserted(layer, unknown)
        self._is_in_use = True
        is_new = tf.constant([embedding is layer for embedding in self._embeddings]) & (unknown != 0)
        return self._tokens.assign(tf.where(is_new, unknown, self._tokens), read_value=False)

    def check(self) -> None:
        """Raise if a step has looked up a token that its table lacks."""
        if not self._is_in_use:
            return
        for copy in getattr(self._tokens, "values", [self._tokens]):
            for layer, token in zip(self._embeddings, copy.numpy(), strict=True):
                if token:
                    cause = f"the token {token} {_out_of_range(layer)}"
                    # With TensorFlow's error as the cause, the steps of the last call are not saved.
                    failure = tf.errors.InvalidArgumentError(None, None, cause)
                    raise InputError(f"The model or its loss failed on a batch: {cause}.") from failure


def _out_of_range(layer: keras.layers.Embedding) -> str:
    return f"is not in [0, {layer.input_dim}), the range of {layer.name!r}"
