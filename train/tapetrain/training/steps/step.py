"""The interface of a step, and helpers for the variables that a step keeps between its micro-batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.packs import Place
from tapetrain.program.objective import Result


class Step(ABC):
    """For each pass, `accumulate` runs on every micro-batch and then `end_pass` runs once. `apply` ends the last."""

    passes = 1
    scored_pass = 0  # The pass whose results count in the metrics; -1 if the model's own code measures.
    replicas_meet = False  # Whether they exchange values inside `accumulate`. Each then needs a part of every batch.
    suits_xla = True

    def tracing(self) -> AbstractContextManager[None]:
        """The context to trace all replicas' calls of `accumulate` in."""
        return nullcontext()

    @abstractmethod
    def accumulate(self, batch: Batch, place: Place, pass_index: int) -> Result | None:
        """Process one micro-batch. This runs on each replica."""

    def end_pass(self, pass_index: int) -> None:  # noqa: B027
        """Runs between two passes, once for all replicas."""

    @abstractmethod
    def apply(self) -> tf.Tensor:
        """Update the weights and return True. If the gradient is not finite, undo the step and return False."""

    @abstractmethod
    def discard(self) -> None:
        """Drop a step that is in progress."""


def rows_in_batch(batch: Batch, place: Place) -> tf.Tensor:
    """Where a micro-batch's examples stand in their batch. XLA needs their number to come from a shape."""
    return place.offset + tf.range(tf.shape(batch.weights, tf.int64)[0])


def zero_variable(shape: Iterable[int] = (), dtype: tf.DType = tf.float32) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def copy_of(variable: tf.Variable) -> tf.Variable:
    return tf.Variable(tf.identity(variable), trainable=False)


def set_to_zero(variables: Iterable[tf.Variable]) -> None:
    for variable in variables:
        variable.assign(tf.zeros_like(variable))
