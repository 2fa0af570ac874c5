"""A model's own metrics: the compiled ones and its trackers. The graph updates them, as under `fit`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.contexts import all_of
from tapetrain.base.runtime import keras, tf
from tapetrain.metrics.scores import direction_by_name


@dataclass
class Logs:
    """What a step reports, by Keras's names. Each is a metric's result, or a value that the last step returned."""

    sources: dict[str, tuple[keras.Metric, str | None] | tf.Variable] = field(default_factory=dict)
    replace_ours: bool = False  # For a user's own step, which computes the loss itself.


class ModelMetrics:
    def __init__(self, model: keras.Model, heads_by_output: dict[str, str]) -> None:
        self.metrics: list[keras.Metric] = []
        self.train, self.test = Logs(), Logs()
        self.returned: list[tf.Variable] = []  # Logged values that a step returns directly, with no metric.
        self._heads_by_output = heads_by_output  # The prefix that replaces an output's name in a metric's name.
        arguments = keras_compat.compile_arguments(model)
        compiled = keras.tree.flatten([arguments.get("metrics"), arguments.get("weighted_metrics")])
        self._spelt = {metric for metric in compiled if isinstance(metric, str)}

    @property
    def variables(self) -> list[tf.Variable]:
        own = {id(variable): variable.value for metric in self.metrics for variable in metric.variables}
        return [*own.values(), *self.returned]

    def logs_of(self, call: Callable[[], dict[str, Any]]) -> tuple[Logs, dict[str, tf.Tensor]]:
        """Trace a call that returns logs. Return those that are metrics' results, and the other values apart."""
        with self._noting_results() as results:
            returned = dict(_flattened(call()))
        sources = {name: results[id(value)][:2] for name, value in returned.items() if id(value) in results}
        return Logs(dict(sources)), {name: value for name, value in returned.items() if name not in sources}

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset_state()

    def read(self) -> list[np.ndarray]:
        """The values of the variables, summed over this host's replicas."""
        return [
            np.sum([copy.numpy() for copy in _copies(variable)], axis=0, dtype=variable.dtype.as_numpy_dtype)
            for variable in self.variables
        ]

    def assign(self, values: list[np.ndarray]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            for index, copy in enumerate(_copies(variable)):
                copy.assign(np.zeros_like(value) if index else value)

    def results(self, values: list[np.ndarray], training: bool) -> dict[str, np.ndarray]:
        """The metrics' results by Keras's names, if their variables held these values."""
        found = {}
        with self.set_aside():
            self.assign(values)
            for name, source in (self.train if training else self.test).sources.items():
                result = source[0].result() if isinstance(source, tuple) else _copies(source)[0]
                value = result[source[1]] if isinstance(result, dict) else result
                found[name] = np.array(tf.convert_to_tensor(value).numpy())
        return found

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Restore the metrics after the block, so that it can count other examples."""
        before = self.read()
        try:
            yield
        finally:
            self.assign(before)

    def names(self, training: bool) -> dict[str, str]:
        """Map Keras's names to those of the history, which go by head and are the same in every process."""
        names: dict[str, str] = {}
        for logged, source in (self.train if training else self.test).sources.items():
            name = logged
            if isinstance(source, tuple) and source[1] is None:
                name = logged.replace(source[0].name, self._steady_name(source[0]))
                for output, prefix in self._heads_by_output.items():
                    name = prefix + name.removeprefix(f"{output}_") if logged.startswith(f"{output}_") else name
            names[logged] = name if name not in names.values() else f"{name}_{len(names) + 1}"
        return names

    def higher_is_better(self, training: bool) -> dict[str, bool | None]:
        sources, found = (self.train if training else self.test).sources, {}
        for logged, name in self.names(training).items():
            source = sources[logged]
            found[name] = direction_of(source[0] if isinstance(source, tuple) and source[1] is None else None, name)
        return found

    def _steady_name(self, metric: keras.Metric) -> str:
        if metric.name in self._spelt:
            return "accuracy" if metric.name == "acc" else metric.name.lower()
        return without_keras_number(metric)

    @contextmanager
    def _noting_results(self) -> Iterator[dict[int, tuple[keras.Metric, str | None, Any]]]:
        results = {}

        def noting(metric: keras.Metric, result: Callable[[], Any]) -> Callable[[], Any]:
            def note() -> Any:
                value = result()
                for key, tensor in value.items() if isinstance(value, dict) else [(None, value)]:
                    results[id(tensor)] = metric, key, tensor  # Holding the value keeps its id from being used again.
                return value

            return note

        with all_of(keras_compat.patched(metric, "result", noting(metric, metric.result)) for metric in self.metrics):
            yield results


def direction_of(metric: keras.Metric | None, name: str) -> bool | None:
    """Whether higher is better. Keras knows that for most of its metrics; for the others, the name may tell."""
    if metric is not None and (higher := keras_compat.higher_is_better(metric)) is not None:
        return higher
    if isinstance(metric, keras.metrics.TruePositives | keras.metrics.TrueNegatives):
        return True
    if isinstance(metric, keras.metrics.FalsePositives | keras.metrics.FalseNegatives):
        return False
    return direction_by_name(name)


def without_keras_number(metric: keras.Metric) -> str:
    """The metric's name without the number that Keras adds, which depends on what else the process built."""
    stem = re.sub(r"_\d+$", "", metric.name)
    return stem if stem.replace("_", "") == type(metric).__name__.lower() else metric.name


def _flattened(logs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in logs.items():
        yield from _flattened(value) if isinstance(value, dict) else [(name, value)]


def _copies(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    return getattr(variable, "values", (variable,))
