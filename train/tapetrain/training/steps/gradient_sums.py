"""The sum of one variable's gradients over the micro-batches of a batch."""

import math

from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.batching import Batching, cut
from tapetrain.training.steps import sparse
from tapetrain.training.steps.sparse import Gradient


class RunningSum:
    """A float32 sum. It is allocated by the first `clear` after a trace has shown if it is dense or sparse."""

    def __init__(self, variable: keras.Variable) -> None:
        self._shape = tuple(variable.shape)
        self._dense, self._values, self._rows = (
            tf.Variable(tf.zeros(0, dtype), shape=tf.TensorShape(None), trainable=False)
            for dtype in (tf.float32, tf.float32, tf.int64)
        )
        self._has_dense = self._has_rows = False

    def add(self, gradient: Gradient) -> None:
        if isinstance(gradient, tf.IndexedSlices):
            self._has_rows = True
            joined = sparse.joined(self._sparse(), gradient)
            # Adding up can wait for the end of the batch, unless the parts would outgrow the table.
            total = tf.cond(tf.size(joined.indices) > self._shape[0], lambda: sparse.added_up(joined), lambda: joined)
            self._values.assign(total.values)
            self._rows.assign(total.indices)
        else:
            self._has_dense = True
            self._dense.assign_add(gradient)

    def total(self) -> Gradient:
        if not self._has_dense:
            return sparse.added_up(self._sparse())
        dense = tf.ensure_shape(self._dense, self._shape)
        return dense + tf.convert_to_tensor(self._sparse()) if self._has_rows else dense

    def clear(self) -> None:
        if self._has_dense:
            self._dense.assign(tf.zeros(self._shape))
        if self._has_rows:
            self._values.assign(tf.zeros((0, *self._shape[1:])))
            self._rows.assign(tf.zeros(0, tf.int64))

    def _sparse(self) -> tf.IndexedSlices:
        values, rows = tf.ensure_shape(self._values, (None, *self._shape[1:])), tf.ensure_shape(self._rows, (None,))
        return tf.IndexedSlices(values, rows, tf.constant(self._shape, tf.int64))


class SlottedSum(RunningSum):
    """For XLA, where no variable can grow: each micro-batch's rows get a slot. The first trace gives its size."""

    def __init__(self, variable: keras.Variable, batching: Batching) -> None:
        super().__init__(variable)
        self._slots, self._slot_size = batching.accumulation_steps, 0
        # An epoch's short last batch is cut into fewer parts, which may be larger.
        parts = cut(range(batching.short_batch), batching.micro_batch_size)
        self._room = max([1, *(len(part) / batching.largest_micro_batch for part in parts)])
        self._used = tf.Variable(0, dtype=tf.int64, trainable=False)  # An int32 would stay on the host.

    def add(self, gradient: Gradient) -> None:
        if isinstance(gradient, tf.IndexedSlices):
            self._slot_size = self._slot_size or math.ceil((gradient.indices.shape[0] or 0) * self._room)
        if not (isinstance(gradient, tf.IndexedSlices) and self._slot_size):
            return super().add(tf.convert_to_tensor(gradient))
        self._has_rows = True
        for variable, part in ((self._values, gradient.values), (self._rows, tf.cast(gradient.indices, tf.int64))):
            unused = [[0, self._slot_size - tf.shape(part)[0]], *[[0, 0]] * (part.shape.rank - 1)]
            variable.scatter_nd_update([[self._used]], tf.pad(part, unused)[None])
        self._used.assign_add(1)

    def clear(self) -> None:
        if self._has_dense:
            self._dense.assign(tf.zeros(self._shape))
        if self._has_rows:
            self._values.assign(tf.zeros((self._slots, self._slot_size, *self._shape[1:])))
            self._rows.assign(tf.zeros((self._slots, self._slot_size), tf.int64))
            self._used.assign(0)

    def _sparse(self) -> tf.IndexedSlices:
        values, rows = tf.reshape(self._values, (-1, *self._shape[1:])), tf.reshape(self._rows, [-1])
        return tf.IndexedSlices(values, rows, tf.constant(self._shape, tf.int64))


class OnlyGradient:
    """Stands in for the sum where a batch is one micro-batch. It needs no variable: the update is in its graph."""

    def add(self, gradient: Gradient) -> None:
        self._total = sparse.added_up(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient

    def total(self) -> Gradient:
        return self._total

    def clear(self) -> None:
        pass
