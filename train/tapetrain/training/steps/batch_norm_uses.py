"""Find a model's uses of BatchNormalization by tracing it, and whether a split step can make them exact."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.loader import Loader
from tapetrain.kernels.fused_layers import fused_recurrent
from tapetrain.program.network import Network
from tapetrain.training.steps.update import Update

MOST_KEPT_BYTES = 2**27  # Up to this size, a batch's inputs of the layers are kept between passes.
_ROWS = 1009  # The batch size of the trace: a prime, so that the examples' axis is told from others.


def training_batch_norms(layers: list[keras.Layer]) -> list[keras.Layer]:
    return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable]


@contextmanager
def noting_batch_norms(layers: list[keras.Layer]) -> Iterator[list[tuple[keras.Layer, tf.Tensor]]]:
    """Yield a list that collects each call that takes a batch's statistics, with its input. Only for tracing."""
    calls = []

    def note(layer: keras.Layer, stock: Callable, inputs: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        calls.append((layer, inputs))
        with keras_compat.patched(layer, "synchronized", False):  # One replica is traced alone.
            return stock(inputs, mask)

    noting = {layer: partial(note, layer, keras_compat.moments_of(layer)) for layer in training_batch_norms(layers)}
    with all_of(keras_compat.replacing_moments(layer, moments) for layer, moments in noting.items()):
        yield calls


class BatchNormUses(NamedTuple):
    """Each list has an entry for each call, in order. A shared layer has several."""

    layers: list[keras.Layer]
    shapes: list[tf.TensorShape]  # Of the inputs.
    obstacle: str | None = None  # Why they cannot be exact.

    @classmethod
    def of(cls, network: Network, update: Update) -> "BatchNormUses":
        if not training_batch_norms(network.layers):
            return cls([], [])
        graph, calls = _traced(network, update, network.rows)
        layers = [layer for layer, _ in calls]
        obstacle = next(_obstacles(network, update, graph, calls), None) if calls else None
        try:
            return cls(layers, [inputs.shape for _, inputs in _traced(network, update, _ROWS)[1]], obstacle)
        except Exception:  # A model may take only some batch sizes, such as even ones.
            return cls(layers, [], obstacle)

    def shapes_to_keep(self, loader: Loader) -> list[tuple[int, ...]]:
        """The shapes of a whole batch's inputs. Empty unless each has one row of a known size per example."""
        by_example = all(shape.is_fully_defined() and shape[0] == _ROWS for shape in self.shapes)
        stock = all(type(layer).call is keras.layers.BatchNormalization.call for layer in self.layers)
        if not (by_example and stock):
            return []
        shapes = [(loader.batching.batch_size, *shape[1:]) for shape in self.shapes]
        return shapes if 8 * sum(map(math.prod, shapes)) <= MOST_KEPT_BYTES else []


def _traced(network: Network, update: Update, rows: int | None) -> tuple[tf.Graph, list[tuple[keras.Layer, tf.Tensor]]]:
    signature = {name: tf.TensorSpec((rows, *spec.shape[1:]), spec.dtype) for name, spec in network.signature.items()}
    run = tf.function(lambda inputs: network(inputs, training=True), autograph=False)
    with (
        update.devices.scope(),
        tf.distribute.ReplicaContext(update.devices.strategy, 0),
        fused_recurrent(network.layers),  # Keras's loop takes long to trace.
        noting_batch_norms(network.layers) as calls,
    ):
        return run.get_concrete_function(signature).graph, calls


def _obstacles(
    network: Network, update: Update, graph: tf.Graph, calls: list[tuple[keras.Layer, tf.Tensor]]
) -> Iterator[str]:
    for layer in network.layers:
        if isinstance(layer, keras.layers.TimeDistributed) and training_batch_norms(keras_compat.all_layers(layer)):
            yield f"{layer.name!r} calls BatchNormalization once per time step"
    for layer, inputs in calls:
        if layer.renorm:
            yield f"{layer.name!r} uses renorm"
        if inputs.graph is not graph:
            yield f"{layer.name!r} is called inside a loop, a condition or a tf.function"
    # Any other state that a pass changes would change in every pass.
    changed = {id(op.inputs[0]) for op in graph.get_operations() if op.type.startswith("Assign")}
    handles = {id(outer) for outer, inner in graph.captures if id(inner) in changed}
    averages = {id(average) for layer, _ in calls for average in (layer.moving_mean, layer.moving_variance)}
    for variable in update.forward_state.statistics:
        first_copy = getattr(variable.value, "values", [variable.value])[0]
        if id(first_copy.handle) in handles and id(variable) not in averages:
            yield f"every pass through the model changes {variable.path!r}"
