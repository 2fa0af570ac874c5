"""A Keras metric that the `metrics` setting names. It gets labels in the form it needs, and is kept as plain sums."""

from itertools import count
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.heads import Head
from tapetrain.base.runtime import keras, tf
from tapetrain.metrics.model_metrics import direction_of, without_keras_number
from tapetrain.metrics.scores import Sums

_SPARSE_FUNCTIONS = (  # Keras's Sparse* metric classes wrap these too.
    keras.metrics.sparse_categorical_accuracy,
    keras.metrics.sparse_categorical_crossentropy,
    keras.metrics.sparse_top_k_categorical_accuracy,
)


class KerasMetric:
    def __init__(self, given: Any, head: Head, wants_logits: bool, taken: list[Any]) -> None:
        metric = _own_instance(given)
        if isinstance(given, str) and isinstance(metric, keras.metrics.FBetaScore) and head.task != "multiclass":
            metric.threshold = 0.5  # With none it takes the largest column for the answer, and a binary head has one.
        name = given.lower() if isinstance(given, str) else without_keras_number(metric)
        self.name = name if name not in taken else next(f"{name}_{n}" for n in count(2) if f"{name}_{n}" not in taken)
        self.higher_is_better = direction_of(metric, name)
        self._metric, self._head, self._wants_logits = metric, head, wants_logits
        from_keras = keras_compat.metric_function(metric) or metric
        users_own = not isinstance(given, str) and not from_keras.__module__.startswith(("keras", "functools"))
        # A user's own metric gets the labels in the form in which they were saved, as under `fit`.
        sparse = head.form == "values" if users_own else from_keras in _SPARSE_FUNCTIONS
        self._one_hot = head.indexed and not getattr(metric, "sparse_y_true", sparse)
        self.is_mean_over_labels = isinstance(metric, keras.metrics.MeanMetricWrapper) and not users_own
        targets = tf.TensorSpec((None,) if head.indexed else (None, head.units), head.target_dtype)
        unfit = f"The metric {self.name!r} does not fit {head.name!r}, which is {head.describe()}"
        with blaming(unfit), tf.device("CPU"):
            update = tf.function(self._update_state, autograph=False)
            self._update = update.get_concrete_function(targets, tf.TensorSpec((None, head.units)))
            self._empty = self._sums()
            self._update(tf.zeros((2, *targets.shape[1:]), targets.dtype), tf.fill((2, head.units), 1 / head.units))
            self.value(self._sums())

    def empty_sums(self) -> Sums:
        return {key: np.zeros_like(value) for key, value in self._empty.items()}

    def add(self, sums: Sums, batches: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self._load(sums)
        for targets, predictions in batches:
            self._update(targets, predictions)
        for key, value in self._sums().items():
            sums[key][...] = value

    def sums_of(self, targets: tf.Tensor, predictions: tf.Tensor, real: tf.Tensor) -> dict[str, tf.Tensor]:
        """The sums that `add` would add for the `real` labels, in a graph. Valid only if `is_mean_over_labels`."""
        targets = tf.where(real if self._head.indexed else real[:, None], targets, tf.zeros_like(targets))
        predictions = tf.where(real[:, None], predictions, 1 / self._head.units)
        values = self._metric.stateless_update_state(
            list(self.empty_sums().values()), *self._arguments(targets, predictions), tf.cast(real, tf.float32)
        )
        return dict(zip(self._empty, values, strict=True))

    def value(self, sums: Sums) -> float:
        self._load(sums)
        return float(np.mean(self._metric.result()))  # A metric with a value per class gives their mean.

    def _update_state(self, targets: tf.Tensor, predictions: tf.Tensor) -> None:
        self._metric.update_state(*self._arguments(targets, predictions))

    def _arguments(self, targets: tf.Tensor, predictions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if self._wants_logits:  # The model gives logits, and the metric was compiled for them.
            clipped = tf.clip_by_value(predictions, 1e-30, 1 - 1e-7)
            predictions = tf.math.log(clipped if self._head.task == "multiclass" else clipped / (1 - clipped))
        return tf.one_hot(targets, self._head.units) if self._one_hot else tf.cast(targets, tf.float32), predictions

    def _sums(self) -> Sums:
        return {f"{self.name}.{index}": np.array(variable) for index, variable in enumerate(self._metric.variables)}

    def _load(self, sums: Sums) -> None:
        for index, variable in enumerate(self._metric.variables):
            variable.assign(sums[f"{self.name}.{index}"])


def _own_instance(given: Any) -> keras.metrics.Metric:
    try:
        metric = keras.metrics.get(given)
    except (ValueError, TypeError):
        raise InputError(f"metrics names {given!r}, which is no built-in and no Keras metric.") from None
    if not isinstance(metric, keras.metrics.Metric):
        return keras.metrics.MeanMetricWrapper(metric, name=metric.__name__)
    try:
        return type(metric).from_config(metric.get_config()) if metric is given else metric
    except (TypeError, NotImplementedError):  # It has no config to copy it by, so the instance is shared.
        return metric
