"""BatchNormalization's moving averages lag behind the weights. Take its statistics afresh, on a sample of the data."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import console, variables
from tapetrain.base.inputs import Batch
from tapetrain.data.order import Order
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.program.trials import as_tensors, trial
from tapetrain.training.steps.batch_norm_uses import training_batch_norms
from tapetrain.training.steps.learner import Learner

_MOST_EXAMPLES, _MOST_BYTES, _PARTS = 1024, 2**24, 4


class FreshStatistics:
    """With `replaces`, validation and the export get fresh statistics. Training goes on with the moving averages."""

    def __init__(self, learner: Learner, loader: Loader, replaces: bool) -> None:
        self._learner, self._loader, self._program = learner, loader, learner.program
        self._layers = training_batch_norms(learner.layers) if learner.program.objective else []
        self._variables = [moving for layer in self._layers for moving in (layer.moving_mean, layer.moving_variance)]
        self._replaces = replaces and bool(self._layers)
        if self._replaces:  # Read now, so that a job that is stopped can export without its data.
            _ = self._sample

    @contextmanager
    def for_validation(self) -> Iterator[None]:
        with variables.preserving(self._variables if self._replaces else ()):
            self.for_export()
            yield

    def for_export(self) -> None:
        if self._replaces:
            variables.assign(self._variables, self._measured())

    def warn_if_stale(self, first_loss: float | None) -> None:
        """Warn if a user's model, whose statistics stay as under `fit`, would do much better with fresh ones."""
        if self._replaces or not self._layers or first_loss is None:
            return
        with suppress(Exception):  # A model or a loss may take one batch size only, and this is just advice.
            stored = self._loss()
            with variables.preserving(self._variables):
                variables.assign(self._variables, self._measured())
                fresh = self._loss()
            if stored - fresh > max(0.25 * abs(fresh), 0.1 * abs(first_loss)):
                console.warn(
                    "BatchNormalization's moving statistics are stale: on training examples the exported model's loss "
                    f"is {stored:.4g}, and would be {fresh:.4g} with fresh ones. Lower the layers' momentum, or train "
                    "for more steps."
                )

    def _measured(self) -> list[np.ndarray]:
        """Each layer's mean and variance of its inputs, as they are outside training, with no dropout."""
        assert self._program.objective
        found = []
        with self._learner.metrics.set_aside(), trial(self._program.model, self._variables), ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(keras_compat.patched(layer, "momentum", 0.0))
                stack.enter_context(keras_compat.patched(layer, "call", partial(_in_training, layer.call)))
            for batch in self._sample:
                self._program.objective.forward(as_tensors(batch), training=False)
                found.append(variables.values_of(self._variables))
        average = partial(np.average, axis=0, weights=[len(batch.weights) for batch in self._sample])
        by_variable = [np.array(by_batch, np.float64) for by_batch in zip(*found, strict=True)]
        values = []
        for means, variances in zip(by_variable[::2], by_variable[1::2], strict=True):
            values += [average(means), average(variances + (means - average(means)) ** 2)]
        return values

    def _loss(self) -> float:
        objective, batches = self._program.objective, list(map(as_tensors, self._sample))
        assert objective
        size = sum(len(batch.weights) for batch in batches)
        with self._learner.metrics.set_aside(), self._learner.optimizer_attached(), trial(self._program.model, []):
            return sum(float(objective.loss(part, objective.forward(part, False), size, False)[0]) for part in batches)

    @cached_property
    def _sample(self) -> list[Batch]:
        """The examples that are measured, which do not depend on how a batch is split."""
        examples = self._loader.examples
        count = min(len(examples), _MOST_EXAMPLES, max(_MOST_BYTES // examples.example_bytes, 2 * _PARTS))
        part = max(min(_MOST_EXAMPLES, _MOST_BYTES // examples.example_bytes) // _PARTS, 2)
        loader = Loader(examples, self._loader.format, Order(len(examples), "rows"), Batching(count, count, part))
        return [loader.reader().read(0, np.array(micro.positions)) for micro in loader.micro_batches(0, 0)]


def _in_training(call: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    return call(inputs, training=True, mask=mask)
