"""A learner is a model with its optimizers. It makes the steps that train and evaluate it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import variables
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.metrics.model_metrics import ModelMetrics
from tapetrain.program.program import Program
from tapetrain.training.steps.custom_update import CustomUpdate
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.update import Update, unwrapped


class Learner(ABC):
    """Chooses a program's steps for each way of splitting its batch, and holds the variables that they change."""

    def __init__(self, program: Program, update: Update | CustomUpdate, metrics: ModelMetrics) -> None:
        self.program = program
        self.update = update
        self.metrics = metrics
        self.devices = update.devices
        self._optimizer = program.model.optimizer
        self.layers = keras_compat.all_layers(program.model)
        self._optimizers = [unwrapped(optimizer) for optimizer in update.optimizers]
        self.averages_weights = any(optimizer.use_ema for optimizer in self._optimizers)
        # Most of an optimizer's variables start as zeros, which need no copy.
        state = [variable for optimizer in update.optimizers for variable in optimizer.variables]
        values = (value if value.any() else None for value in map(variables.value_of, state))
        self._fresh = list(zip(state, values, strict=True))

    @abstractmethod
    def for_training(self, loader: Loader) -> Step: ...

    @abstractmethod
    def run_model(self, batch: Batch, training: bool) -> None:
        """Call the model as a step does, and update nothing. This is only for tracing."""

    @abstractmethod
    def for_evaluation(self, loader: Loader) -> Step: ...

    @abstractmethod
    def describe(self, loader: Loader) -> str | None:
        """Describe the step for the plan. None for the plain step."""

    @abstractmethod
    def inexact_because(self, loader: Loader) -> list[str]:
        """List the reasons why the loader's split would change the update, other than BatchNormalization."""

    @property
    @abstractmethod
    def batch_norms(self) -> list[keras.Layer]:
        """The BatchNormalization layers that take the statistics of their batch in training."""

    @property
    @abstractmethod
    def obstacle_to_exact_batch_norm(self) -> str | None: ...

    @abstractmethod
    def needs_full_batches(self, batching: Batching, training: bool) -> bool:
        """Whether the model's own code runs on a full batch, but not on the last, shorter one."""

    @abstractmethod
    def training_behaviour(self) -> list[float]:
        """Numbers that change if the training code does, such as the gradients' norms for a few examples."""

    def check_traced(self) -> None:  # noqa: B027
        """Warn or raise about faults that tracing the training step has shown."""

    @property
    def normalises_exactly(self) -> bool:
        """Whether BatchNormalization gets the whole batch's statistics under a split."""
        return False

    def syncs_batch_norm(self, loader: Loader) -> bool:
        """Whether the devices add those statistics up within one pass."""
        return False

    def optimizer_attached(self) -> AbstractContextManager[None]:
        """Set `model.optimizer` to the optimizer that trains, where callbacks and the model's code look for it."""
        return keras_compat.with_optimizer(self.program.model, self._optimizer)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The context to choose a step in, since choosing may run trials and make variables."""
        with self.devices.scope(), self.optimizer_attached():
            yield

    def keep(self) -> None:
        """Record the variables' current values as the state that a dropped step goes back to."""
        self._keep()

    @cached_property
    def _keep(self) -> Callable[[], Any]:
        return tf.function(lambda: self.devices.run(self.update.keep), autograph=False).get_concrete_function()

    def changeable_variables(self) -> list[Any]:
        return [variable for group in self.update.saved_variables().values() for variable in group]

    def restore(self, saved: dict[str, list[np.ndarray]]) -> None:
        for name, group in self.update.saved_variables().items():
            if saved.get(name) and group:  # With no saved rate, the optimizer keeps the one that it was made with.
                variables.assign(group, saved[name])

    def learning_rate(self) -> float | None:
        """The learning rate of the next step. None unless there is exactly one optimizer."""
        rates = [keras.ops.convert_to_numpy(optimizer.learning_rate) for optimizer in self._optimizers]
        return float(rates[0]) if len(rates) == 1 else None

    def use_averaged_weights(self) -> None:
        """Replace the weights with their moving averages under `use_ema`, as `fit` does at its end."""
        for optimizer in self._optimizers:
            if optimizer.use_ema and keras.ops.convert_to_numpy(optimizer.iterations):
                optimizer.finalize_variable_values(keras_compat.variables_trained_by(optimizer))

    @contextmanager
    def resetting_optimizers(self) -> Iterator[None]:
        """Reset the model's optimizers on leaving, because a job changes only a model's weights."""
        try:
            yield
        finally:
            if self.program.follows_fit:
                for variable, value in self._fresh:
                    variable.assign(tf.zeros(variable.shape, variable.dtype) if value is None else value)
