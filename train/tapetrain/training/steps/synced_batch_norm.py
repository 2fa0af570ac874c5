"""Exact BatchNormalization in one pass, for a batch that is one micro-batch on each of a host's devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.runtime import keras, tf
from tapetrain.kernels import normalization
from tapetrain.program.objective import Objective
from tapetrain.program.overrides import weighting_trackers
from tapetrain.training.steps.batch_loss import BatchLoss
from tapetrain.training.steps.plain import PlainStep
from tapetrain.training.steps.update import Update


def can_sync(objective: Objective) -> bool:
    """The replicas are traced in turns, from one layer to the next. So no layer may keep anything in between."""
    layers = objective.network.layers
    keeps_nothing = all(keras_compat.is_stock(layer) and not layer.activity_regularizer for layer in layers)
    return keeps_nothing and not objective.reads_inputs


class SyncedBatchNormStep(PlainStep):
    replicas_meet = True
    suits_xla = False

    def __init__(self, loss: BatchLoss, update: Update, layers: list[keras.Layer]) -> None:
        super().__init__(loss, update)
        self._layers = layers

    def tracing(self) -> AbstractContextManager[None]:
        synced = [keras_compat.replacing_moments(it, partial(_moments_of_all_replicas, it)) for it in self._layers]
        # Each replica weights the trackers too, and they do not stop in the order that would restore them.
        return all_of([weighting_trackers(self.loss.objective.model, 1.0), *synced])


def _moments_of_all_replicas(
    layer: keras.layers.BatchNormalization, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    count, mean, variance = normalization.moments(layer, inputs, mask)
    total_count, total = tf.unstack(_summed(tf.stack([count, count * mean])))
    whole_mean = tf.math.divide_no_nan(total, total_count)
    squares = _summed(count * (variance + (mean - whole_mean) ** 2))
    return whole_mean, tf.math.divide_no_nan(squares, total_count)


@tf.custom_gradient
def _summed(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    return _sum_of_replicas(values), _sum_of_replicas


def _sum_of_replicas(values: tf.Tensor) -> tf.Tensor:
    """Add by plain copies. If a device runs out of memory, a collective would stay broken for the next attempt."""
    replica = tf.distribute.get_replica_context()
    return tf.add_n(replica.merge_call(lambda strategy, part: strategy.experimental_local_results(part), (values,)))
