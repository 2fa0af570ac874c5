"""Run a model's lookup layers on the host, ahead of the step, so that XLA can compile all the rest.

The model itself is not changed, and the export holds its lookups as they are.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any, Self

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.stream import as_the_model_takes_it, batch_spec
from tapetrain.training.steps.learner import Learner

_LOOKUPS = (
    *(keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization),
    *(keras.layers.Hashing, keras.layers.HashedCrossing),
)
_PREFIX = "lookup "  # No input's name has a space.
# Parts of the names of operations whose result may not follow from the examples alone.
_NOT_AHEAD_OF_TIME = ("Variable", "Resource", "Random", "Stateful", "PyFunc", "While")


def lookup_layers(layers: Iterable[keras.Layer]) -> list[keras.Layer]:
    return [layer for layer in layers if isinstance(layer, _LOOKUPS)]


class HostStage:
    """Stages a batch: replaces its text inputs with the result of each call of a lookup layer."""

    def __init__(
        self, calls: list[tuple[keras.Layer, tf.Tensor]], look_up: Any, spec: Batch[tf.TensorSpec], cores: int
    ) -> None:
        """`look_up` takes a micro-batch's arrays, and gives a result for each of the `calls`."""
        self._calls = {f"{_PREFIX}{index}": layer for index, (layer, _) in enumerate(calls)}
        self._spec = spec
        self._text = {name: tensor for name, tensor in spec.inputs.items() if tensor.dtype == tf.string}
        self._results = [tf.TensorSpec(result.shape, result.dtype) for _, result in calls]

        def of_pack(batches: Batch) -> list[tf.Tensor]:
            def of_micro_batch(index: tf.Tensor) -> list[tf.Tensor]:
                return look_up(*(array[index] for array in tf.nest.flatten(batches)))

            with tf.device("/cpu:0"):
                indices = tf.range(tf.shape(batches.weights)[0])
                return tf.map_fn(of_micro_batch, indices, fn_output_signature=self._results, parallel_iterations=cores)

        self._of_pack = tf.function(of_pack, autograph=False).get_concrete_function(_stacked(spec))

    @classmethod
    def of(cls, learner: Learner, format: BatchFormat, training: bool) -> Self | None:
        """Cut the lookups out of a trace of the model, in the learner's scope. None if there are none to run ahead."""
        if not (layers := lookup_layers(learner.layers)):
            return None
        spec = batch_spec(format)
        calls: list[tuple[keras.Layer, Any]] = []
        running: list[keras.Layer] = []

        def note(layer: keras.Layer, stock: Callable[[], Any]) -> Any:
            running.append(layer)
            result = stock()
            running.pop()
            if not running:  # TextVectorization calls a StringLookup of its own.
                calls.append((layer, result))
            return result

        def run(*arrays: tf.Tensor) -> None:
            with tf.distribute.ReplicaContext(learner.devices.strategy, 0), _intercepting(layers, note):
                learner.run_model(as_the_model_takes_it(tf.nest.pack_sequence_as(spec, arrays)), training)

        traced = tf.compat.v1.wrap_function(run, tf.nest.flatten(spec))
        results = [result for _, result in calls]
        if not (results and all(_is_plain(result, traced.graph) for result in results)):
            return None
        look_up = traced.prune(traced.inputs[: len(tf.nest.flatten(spec))], results)
        if any(part in op.type for op in look_up.graph.get_operations() for part in _NOT_AHEAD_OF_TIME):
            return None
        return cls(calls, look_up, spec, learner.devices.hardware.cores)

    @staticmethod
    def is_result(name: str) -> bool:
        """Whether this input of a staged batch is a lookup's result."""
        return name.startswith(_PREFIX)

    def staged(self, batches: Batch) -> Batch:
        """Stage a pack's micro-batches, which must all have one size."""
        with tf.device("/cpu:0"):
            return self._with(batches, self._of_pack(batches))

    def added_bytes(self, sample: Batch[np.ndarray]) -> int:
        """The size of the lookups' results for one example. With `output_mode="one_hot"` they dwarf the text."""
        results = self._of_pack(map_batches(lambda rows, it: tf.constant(rows[None], it.dtype), sample, self._spec))
        return sum(result.shape.num_elements() * result.dtype.size for result in results) // len(sample.weights)

    def staged_spec(self, batches: Batch[tf.TensorSpec]) -> Batch[tf.TensorSpec]:
        return self._with(batches, _stacked(self._results))

    @contextmanager
    def replaying(self, staged: Batch) -> Iterator[Batch]:
        """Give the micro-batch that the model takes. In this context, its lookup layers return the staged results."""
        waiting = [(layer, staged.inputs[name]) for name, layer in self._calls.items()]

        def replay(layer: keras.Layer, stock: Callable[[], Any]) -> Any:
            places = [place for place, (owner, _) in enumerate(waiting) if owner is layer]
            return waiting.pop(places[0])[1] if places else stock()

        # Nothing feeds these. So if anything else reads the text, compiling fails, and no wrong value is used.
        rows = staged.weights.shape[0]
        text = {
            name: tf.raw_ops.Placeholder(dtype=tf.string, shape=[rows, *it.shape[1:]])
            for name, it in self._text.items()
        }
        numbers = {name: values for name, values in staged.inputs.items() if name not in self._calls}
        with _intercepting(dict.fromkeys(self._calls.values()), replay):
            yield staged._replace(inputs=numbers | text)

    def _with(self, batches: Batch, results: list[Any]) -> Batch:
        numbers = {name: values for name, values in batches.inputs.items() if name not in self._text}
        return batches._replace(inputs=numbers | dict(zip(self._calls, results, strict=True)))


def _intercepting(layers: Iterable[keras.Layer], handle: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace each call of these layers with `handle(layer, stock)`, where `stock()` would carry it out."""

    def stand_in(layer: keras.Layer, stock: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(stock)(lambda *arguments, **options: handle(layer, partial(stock, *arguments, **options)))

    return all_of(keras_compat.patched(layer, "call", stand_in(layer, layer.call)) for layer in layers)


def _is_plain(result: Any, graph: tf.Graph) -> bool:
    """Whether a result is a dense tensor of numbers, outside any loop, whose size follows from the batch's."""
    if not isinstance(result, tf.Tensor) or result.graph is not graph or result.dtype == tf.string:
        return False
    return bool(result.shape.rank) and result.shape[1:].is_fully_defined()


def _stacked(specs: Any) -> Any:
    return tf.nest.map_structure(lambda spec: tf.TensorSpec((None, *spec.shape), spec.dtype), specs)
