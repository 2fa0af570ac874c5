"""A Keras metric, kept as plain arrays like the built-in ones, so that it is saved, merged and rolled back alike."""

import re
from typing import Any

import numpy as np

from tapetrain.data.heads import Head
from tapetrain.engine.scores import Sums
from tapetrain.errors import InputError
from tapetrain.models.loading import blaming
from tapetrain.runtime import keras, tf


class KerasMetric:
    def __init__(self, given: Any, head: Head, wants_logits: bool) -> None:
        try:
            metric = keras.metrics.get(given)
        except (ValueError, TypeError):
            raise InputError(f"metrics names {given!r}, which is no built-in and no Keras metric.") from None
        if not isinstance(metric, keras.metrics.Metric):
            metric = keras.metrics.MeanMetricWrapper(metric, name=metric.__name__)
        elif metric is given:
            metric = type(metric).from_config(metric.get_config())  # The model's own stays untouched.
        # Keras numbers the names it makes up, and the number depends on what else the process has built.
        self.name = given.lower() if isinstance(given, str) else re.sub(r"_\d+$", "", metric.name)
        direction = getattr(metric, "_direction", None)
        self.higher_is_better = direction == "up" if direction else not re.search("loss|err|entropy", self.name)
        self._metric, self._head, self._wants_logits = metric, head, wants_logits
        from_keras = getattr(metric, "_fn", None) or metric
        users_own = not isinstance(given, str) and not from_keras.__module__.startswith(("keras", "functools"))
        # A user's own metric gets the labels in the form in which they were saved, as under `fit`.
        sparse = head.form == "values" if users_own else "sparse" in f"{type(metric).__name__} {metric.name}".lower()
        self._one_hot = head.indexed and not sparse
        targets = tf.TensorSpec((None,) if head.indexed else (None, head.units), head.target_dtype)
        with (
            blaming(f"The metric {self.name!r} does not fit {head.name!r}, which is {head.describe()}"),
            tf.device("CPU"),
        ):
            self._update = tf.function(self._update_state, autograph=False).get_concrete_function(
                targets, tf.TensorSpec((None, head.units))
            )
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

    def value(self, sums: Sums) -> float:
        self._load(sums)
        return float(np.mean(self._metric.result()))  # A metric with a value per class gives their mean.

    def _update_state(self, targets: tf.Tensor, predictions: tf.Tensor) -> None:
        if self._wants_logits:  # The model gives logits, and the metric was compiled for them.
            clipped = tf.clip_by_value(predictions, 1e-30, 1 - 1e-7)
            predictions = tf.math.log(clipped if self._head.task == "multiclass" else clipped / (1 - clipped))
        self._metric.update_state(tf.one_hot(targets, self._head.units) if self._one_hot else targets, predictions)

    def _sums(self) -> Sums:
        return {f"{self.name}.{index}": np.array(variable) for index, variable in enumerate(self._metric.variables)}

    def _load(self, sums: Sums) -> None:
        for index, variable in enumerate(self._metric.variables):
            variable.assign(sums[f"{self.name}.{index}"])
