"""The state that a model's own `train_step` changes, with a copy to go back to."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.runtime import keras, tf
from tapetrain.metrics.model_metrics import ModelMetrics
from tapetrain.program.overrides import Apply
from tapetrain.training.devices import Devices
from tapetrain.training.steps.forward_state import ForwardState
from tapetrain.training.steps.step import copy_of, zero_variable
from tapetrain.training.steps.update import optimizer_variables


class CustomUpdate:
    """Keeps or undoes a step. `applies` are the optimizer calls in its trace, and `used` the variables there."""

    def __init__(
        self,
        model: keras.Model,
        applies: list[Apply],
        applies_conditionally: bool,
        used: list[tf.Variable],
        metrics: ModelMetrics,
        devices: Devices,
        seed: int,
    ) -> None:
        self.applies = applies
        self.applies_conditionally = applies_conditionally
        self.devices = devices
        self.optimizers = list({id(apply.optimizer): apply.optimizer for apply in applies}.values())
        self.forward_state = ForwardState(model, seed, devices.replicas, metrics.variables)
        self.scales_loss = any(isinstance(apply.optimizer, keras.optimizers.LossScaleOptimizer) for apply in applies)
        self._weights = model.weights
        self._metrics = metrics.variables
        self._trained = [plain(variable) for apply in applies for variable in apply.variables]
        of_optimizers = [plain(variable) for optimizer in self.optimizers for variable in optimizer.variables]
        seeds = [state.value for state in keras_compat.seed_states(keras_compat.all_layers(model))]
        others = _without([*used, *self._trained], [*seeds, *self._metrics])
        self.touched = [variable for variable in others if variable.dtype.is_floating or variable.dtype.is_integer]
        # Such as plain tf.Variables, which a checkpoint must hold too.
        self._untracked = _without(self.touched, [*map(plain, self._weights), *of_optimizers])
        changing = {id(variable): variable for variable in (*self.touched, *of_optimizers, *self._metrics)}
        self._kept = {key: (variable, copy_of(variable)) for key, variable in changing.items()}
        self._norms = [zero_variable([len(apply.variables)]) for apply in applies]

    def tracing(self, *_: object) -> AbstractContextManager[None]:
        """The model's own step sums and applies its gradients, so unlike `Update`, this has nothing to set up."""
        return nullcontext()

    reading_rows = tracing

    def saved_variables(self) -> dict[str, list[Any]]:
        return {
            "weights": self._weights,
            **optimizer_variables(self.optimizers),
            "other": self._untracked,
            "gradient_norms": self._norms,
        }

    def kept(self, variable: tf.Variable) -> tf.Variable:
        """The variable's value before this step."""
        return self._kept[id(variable)][1]

    def updated_by(self, apply: Apply) -> list[tf.Variable]:
        updated = {id(plain(variable)) for variable in (*apply.variables, *apply.optimizer.variables)}
        return [variable for variable in self.touched if id(variable) in updated]

    def note_gradients(self, index: int, gradients: list[tf.Tensor]) -> None:
        norms = [tf.norm(tf.cast(getattr(gradient, "values", gradient), tf.float32)) for gradient in gradients]
        self._norms[index].assign(tf.stack(norms) if norms else tf.zeros(0))

    def norms_by_variable(self) -> list[tuple[str, tuple[int, ...], float]]:
        return [
            (getattr(variable, "path", variable.name), tuple(variable.shape), norm)
            for apply, norms in zip(self.applies, self._norms, strict=True)
            for variable, norm in zip(apply.variables, norms.numpy().tolist(), strict=True)
        ]

    def keep_if_finite(self) -> tf.Tensor:
        finite = self.devices.first(self.devices.run(self._is_finite))
        tf.cond(finite, lambda: self.devices.run(self.keep), lambda: self.devices.run(self.roll_back))
        return finite

    def keep(self) -> None:
        for variable, kept in self._kept.values():
            kept.assign(variable)
        self.forward_state.keep()

    def roll_back(self) -> None:
        for variable, kept in self._kept.values():
            variable.assign(kept)

    def roll_back_metrics(self) -> None:
        for variable in self._metrics:
            variable.assign(self.kept(variable))

    def _is_finite(self) -> tf.Tensor:
        # A LossScaleOptimizer skips its own overflows, and must keep the lower scale that it takes then.
        checked = [*self._trained, *([] if self.scales_loss else self._norms)]
        finite = [tf.reduce_all(tf.math.is_finite(variable)) for variable in checked]
        # The others may hold infinities on purpose.
        no_nan = [~tf.reduce_any(tf.math.is_nan(variable)) for variable in self.touched if variable.dtype.is_floating]
        return tf.reduce_all([*finite, *no_nan])


def _without(variables: list[tf.Variable], excluded: list[tf.Variable]) -> list[tf.Variable]:
    """The variables that are not excluded, each once. They are compared by identity, as == compares values."""
    ids = set(map(id, excluded))
    return list({id(variable): variable for variable in variables if id(variable) not in ids}.values())


def plain(variable: keras.Variable | tf.Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
