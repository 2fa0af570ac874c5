"""Call a model's own `train_step` or `test_step` as `fit` does, and catch the updates that it asks for."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf


class Apply(NamedTuple):
    """One call of an optimizer's `apply`, without the variables that have no gradient."""

    optimizer: keras.Optimizer
    gradients: list[tf.Tensor]
    variables: list[Any]
    run: Callable[[], None]  # Carries the call out.


class Sums(NamedTuple):
    """What a model's own step sums over its batch. All else is taken for a mean."""

    applies: Collection[int] = ()  # The gradients of these calls of an optimizer, counted from 0.
    logs: Collection[str] = ()
    trackers: Collection[int] = ()  # What these Mean metrics are given, by their ids.


class StepCaller:
    def __init__(self, model: keras.Model, pack: Callable[[Batch, bool], Any]) -> None:
        self.model, self.pack, self.sums = model, pack, Sums()

    def train(self, batch: Batch, fraction: tf.Tensor | float, on_apply: Callable[[Apply], None]) -> dict[str, Any]:
        """Call `train_step` and return its logs. No update happens unless `on_apply` runs it."""
        with _catching_applies(on_apply):
            return self._call(self.model.train_step, self.pack(batch, True), fraction)

    def test(self, batch: Batch, fraction: tf.Tensor | float) -> dict[str, Any]:
        return self._call(self.model.test_step, self.pack(batch, False), fraction)

    def _call(self, method: Callable[[Any], Any], data: Any, fraction: tf.Tensor | float) -> dict[str, Any]:
        # Under @tf.function a method would keep its first trace, whatever is done with its updates later.
        if hasattr(method, "python_function"):
            method = keras_compat.with_autograph(method.python_function)
        with (
            keras_compat.without_division_by_replicas(),
            weighting_trackers(self.model, fraction, self.sums.trackers),
            inlining(),
        ):
            return dict(method(data) or {})


def weighting_trackers(
    model: keras.Model, fraction: tf.Tensor | float, of_sums: Collection[int] = ()
) -> AbstractContextManager[None]:
    """Weight a single number given to one of the model's Mean metrics by the micro-batch's share of the batch."""

    def update_state(tracker: keras.metrics.Mean, values: Any, sample_weight: Any = None) -> None:
        if id(tracker) in of_sums:
            values = tf.cast(values, tf.float32) / fraction
        one_number = sample_weight is None and not tf.convert_to_tensor(values).shape.rank
        keras.metrics.Mean.update_state(tracker, values, fraction if one_number else sample_weight)

    trackers = mean_trackers(model)
    return all_of(keras_compat.patched(metric, "update_state", partial(update_state, metric)) for metric in trackers)


def mean_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    metrics = keras_compat.metrics_of(model)
    return [metric for metric in metrics if type(metric).update_state is keras.metrics.Mean.update_state]


@contextmanager
def inlining() -> Iterator[None]:
    """Run the bodies of tf.functions, so that none keeps a trace of something that was replaced for a while."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _catching_applies(on_apply: Callable[[Apply], None]) -> AbstractContextManager[None]:
    running: list[keras.Optimizer] = []  # An optimizer that wraps another calls that one's `apply` too.

    def catching(original: Callable[..., None]) -> Callable[..., None]:
        def apply(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> None:
            if running:
                return original(optimizer, grads, trainable_variables)
            variables = list(trainable_variables or keras_compat.variables_trained_by(optimizer))
            if not optimizer.built:
                with tf.init_scope():
                    optimizer.build(variables)

            def run() -> None:
                running.append(optimizer)
                try:
                    original(optimizer, grads, variables)
                finally:
                    running.pop()

            reached = [pair for pair in zip(grads, variables, strict=True) if pair[0] is not None]
            on_apply(Apply(optimizer, [grad for grad, _ in reached], [variable for _, variable in reached], run))

        return apply

    kinds = [kind for kind in _with_subclasses(keras.Optimizer) if kind is keras.Optimizer or "apply" in vars(kind)]
    return all_of(mock.patch.object(kind, "apply", catching(kind.apply)) for kind in kinds)


def _with_subclasses(kind: Any) -> list[Any]:
    return [kind, *(descendant for subclass in kind.__subclasses__() for descendant in _with_subclasses(subclass))]


def overrides(model: keras.Model, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)
