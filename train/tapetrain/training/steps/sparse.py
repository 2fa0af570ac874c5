"""Keep an embedding's gradient sparse, so that a step costs only the rows of the table that it looked up."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeAlias

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.runtime import keras, tf
from tapetrain.training.devices import own_copy, rows_of_all_replicas

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Apply: TypeAlias = Callable[[list[Gradient], list[keras.Variable]], None]
LEAST_VALUES = 2**17  # A smaller table is faster dense.


def is_large(variable: keras.Variable) -> bool:
    return math.prod(variable.shape) >= LEAST_VALUES


def norm(gradient: Gradient) -> tf.Tensor:
    """The L2 norm of a gradient that has each row once. Unlike tf.norm, this needs no memory for the squares."""
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return tf.sqrt(2 * tf.nn.l2_loss(tf.cast(values, tf.float32)))


def mapped(function: Callable[[tf.Tensor], tf.Tensor], gradient: Gradient) -> Gradient:
    """Apply a function to a gradient's values. It must map zero to zero, since missing rows stay missing."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


def joined(first: tf.IndexedSlices, second: tf.IndexedSlices) -> tf.IndexedSlices:
    rows = tf.concat([first.indices, tf.cast(second.indices, first.indices.dtype)], 0)
    return tf.IndexedSlices(tf.concat([first.values, second.values], 0), rows, first.dense_shape)


def added_up(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Sum repeated rows, so that each occurs once. Norms and squares are wrong until that is done."""
    rows, places = (_unique_of_fixed_size if keras_compat.is_being_compiled() else tf.unique)(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def _unique_of_fixed_size(indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """As tf.unique, but filled up with zeros. Nothing is added to those places, so they change no row."""
    order = tf.argsort(indices, stable=True)
    in_order = tf.gather(indices, order)
    places = tf.cumsum(tf.concat([[0], tf.cast(in_order[1:] != in_order[:-1], tf.int32)], 0))
    rows = tf.tensor_scatter_nd_update(tf.zeros_like(indices), places[:, None], in_order)
    return rows, tf.tensor_scatter_nd_update(tf.zeros_like(places), order[:, None], places)


def summed_over_replicas(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return gradient
    return added_up(rows_of_all_replicas(gradient))


def takes_rows(optimizer: keras.Optimizer) -> bool:
    """Whether the optimizer is known to give the dense update from a sparse gradient. Momentum moves every row."""
    kind = type(optimizer)
    by_row = kind is keras.optimizers.Adagrad or (kind is keras.optimizers.SGD and not optimizer.momentum)
    trained = keras_compat.variables_trained_by(optimizer)
    float8 = any(getattr(variable, "overwrite_with_gradient", False) for variable in trained)
    return by_row and not (optimizer.loss_scale_factor or optimizer.gradient_accumulation_steps or float8)


@contextmanager
def applying(optimizer: keras.Optimizer, gradients: Iterable[Gradient]) -> Iterator[Apply]:
    """Yield a function that applies such gradients. Enter this outside `Devices.run`: all replicas share it."""
    clip_norm = optimizer.global_clipnorm

    def dense(gradients: list[Gradient], variables: list[keras.Variable]) -> None:
        # An optimizer with a loss_scale_factor divides by it.
        optimizer.apply([optimizer.scale_loss(tf.convert_to_tensor(gradient)) for gradient in gradients], variables)

    def by_rows(gradients: list[Gradient], variables: list[keras.Variable]) -> None:
        optimizer.apply(tf.clip_by_global_norm(gradients, clip_norm)[0] if clip_norm else gradients, variables)

    if takes_rows(optimizer) and any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
        with keras_compat.patched(optimizer, "global_clipnorm", None):  # Keras's own would make them dense.
            yield by_rows
    else:
        yield dense


def reading_rows(variables: Sequence[keras.Variable]) -> AbstractContextManager[None]:
    """Make `tf.gather` read only the rows that it needs.

    Keras reads a whole table first, and TensorFlow copies a variable on each read once it has been updated by rows.
    """

    def read(variable: keras.Variable, rows: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather(own_copy(variable.value), rows, name=name)

    tables = [variable for variable in variables if isinstance(variable, keras.Variable)]
    return all_of(keras_compat.patched(table, "sparse_read", partial(read, table), exists=False) for table in tables)
