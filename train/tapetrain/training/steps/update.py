"""The update: the running sum of a batch's gradients, and the optimizer's step with it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.program.network import recurrent_states
from tapetrain.training.devices import Devices, sum_over_replicas
from tapetrain.training.steps import sparse
from tapetrain.training.steps.forward_state import ForwardState
from tapetrain.training.steps.gradient_sums import OnlyGradient, RunningSum, SlottedSum
from tapetrain.training.steps.sparse import Gradient

_STEPS_BEFORE_DOUBLING = 2000.0


class Update:
    """Sums gradients and applies them. Make it inside the devices' scope, so that each replica has its own sums."""

    def __init__(
        self, model: keras.Model, optimizer: keras.Optimizer, devices: Devices, seed: int, metrics: list[tf.Variable]
    ) -> None:
        self.optimizer = optimizer
        self.optimizers = [optimizer]
        self.devices = devices
        self._model = model
        self.variables = model.trainable_variables
        if not self.variables:
            raise InputError("The model has no trainable variable. Unfreeze a layer.")
        if not optimizer.built:
            optimizer.build(self.variables)
        self._running_sums = [RunningSum(variable) for variable in self.variables]
        self.sums: Sequence[RunningSum | OnlyGradient] = self._running_sums
        self._may_stay_sparse = True
        self.loss = tf.Variable(0.0, trainable=False)
        self.gradient_norms = tf.Variable(tf.zeros(len(self.variables)), trainable=False)  # Of the last step.
        self.forward_state = ForwardState(model, seed, devices.replicas, metrics)
        self.loss_scale = LossScale(model)
        self.scales_loss = self.loss_scale.active
        self.reached: list[int] = []  # The variables that the loss depends on; known once a step is traced.

    @contextmanager
    def tracing(self, accumulates: bool, xla: bool, one_shape: Batching | None) -> Iterator[None]:
        """The context to trace a training step in. Without `accumulates`, gradient and update share a graph.

        `one_shape` is the batching, if a full batch's micro-batches are all alike.
        """
        self.sums = self._running_sums if accumulates else [OnlyGradient() for _ in self.variables]
        self._may_stay_sparse = not (xla and accumulates) or bool(one_shape)  # XLA needs to know the number of rows.
        if xla and accumulates and one_shape:
            with self.devices.scope():
                pairs = zip(self.variables, self._running_sums, strict=True)
                self.sums = [SlottedSum(it, one_shape) if sparse.is_large(it) else total for it, total in pairs]
        yield
        for total in self.sums:
            total.clear()

    def reading_rows(self) -> AbstractContextManager[None]:
        """The context to trace any step in, so that it copies no table that the optimizer updates by rows."""
        by_rows = self._may_stay_sparse and sparse.takes_rows(self.optimizer)
        return sparse.reading_rows([variable for variable in self.variables if by_rows and sparse.is_large(variable)])

    def add(self, gradients: list[Gradient | None], loss: tf.Tensor | float = 0.0) -> None:
        reached = [index for index, gradient in enumerate(gradients) if gradient is not None]
        for index in reached:
            gradient = gradients[index]
            if not (self._may_stay_sparse and sparse.is_large(self.variables[index])):
                gradient = tf.convert_to_tensor(gradient)
            self.sums[index].add(sparse.mapped(partial(tf.cast, dtype=tf.float32), gradient))
        self.loss.assign_add(loss)
        self.reached = sorted({*self.reached, *reached})

    def apply(self) -> tf.Tensor:
        gradients, moved, finite = self.devices.run(self._totals)
        finite = self.devices.first(finite)
        # The condition stands outside `run`, because an optimizer inside a replica's tf.cond raises.
        with (
            keras_compat.without_sum_over_replicas(),
            sparse.applying(self.optimizer, self.devices.first(gradients).values()) as apply,
        ):
            tf.cond(
                finite,
                lambda: self.devices.run(partial(self._step, apply), gradients, moved),
                lambda: self.devices.run(self.forward_state.roll_back),
            )
        self.devices.run(self._clear)
        return finite

    def discard(self) -> None:
        self.devices.run(self.forward_state.roll_back)
        self.devices.run(self._clear)

    def keep(self) -> None:
        self.forward_state.keep()

    def saved_variables(self) -> dict[str, list[Any]]:
        return {
            "weights": self._model.weights,
            **optimizer_variables(self.optimizers),
            "other": recurrent_states(self._model),
            "loss_scale": self.loss_scale.variables,
            "gradient_norms": [self.gradient_norms],
        }

    def norms_by_variable(self) -> list[tuple[str, tuple[int, ...], float]]:
        """Each variable's path and shape, with the norm of its gradient in the last step."""
        norms = self.gradient_norms.numpy().tolist()
        return [(weight.path, tuple(weight.shape), norm) for weight, norm in zip(self.variables, norms, strict=True)]

    def _totals(self) -> tuple[dict[int, Gradient], list[tf.Tensor], tf.Tensor]:
        """The batch's gradients by the index of their variable, the statistics' movement, and whether all is finite."""
        local = {index: self.sums[index].total() for index in self.reached}
        dense = {index: total for index, total in local.items() if isinstance(total, tf.Tensor)}
        sums, moved, loss = sum_over_replicas((dense, self.forward_state.movement(), self.loss))
        sums |= {index: sparse.summed_over_replicas(total) for index, total in local.items() if index not in dense}
        gradients = {index: sparse.mapped(self.loss_scale.unscale, total) for index, total in sums.items()}
        norms = tf.stack([sparse.norm(gradients[i]) if i in gradients else 0.0 for i in range(len(self.variables))])
        self.gradient_norms.assign(norms)
        finite = tf.math.is_finite(loss + tf.reduce_sum(norms) + sum(map(tf.reduce_sum, moved)))
        self.loss_scale.adjust(finite)
        return gradients, moved, finite

    def _step(self, apply: sparse.Apply, gradients: dict[int, Gradient], moved: list[tf.Tensor]) -> None:
        apply([gradients[i] for i in self.reached], [self.variables[i] for i in self.reached])
        self.forward_state.commit(moved)

    def _clear(self) -> None:
        for total in self.sums:
            total.clear()
        self.loss.assign(0.0)
        self.forward_state.end()


class LossScale:
    """Scales a float16 model's loss up, so that its gradients stay in range. An overflow halves the scale."""

    def __init__(self, model: keras.Model) -> None:
        self.active = any(layer.compute_dtype == "float16" for layer in keras_compat.all_layers(model))
        self.factor = tf.Variable(2.0**15, trainable=False)
        self.good_steps = tf.Variable(0.0, trainable=False)
        self.variables = [self.factor, self.good_steps]

    def scale(self, loss: tf.Tensor) -> tf.Tensor:
        return loss * self.factor if self.active else loss

    def unscale(self, gradient: tf.Tensor) -> tf.Tensor:
        return gradient / self.factor if self.active else gradient

    def adjust(self, finite: tf.Tensor) -> None:
        if self.active:
            good_steps = tf.where(finite, self.good_steps + 1, 0.0)
            change = tf.where(finite, tf.where(good_steps >= _STEPS_BEFORE_DOUBLING, 2.0, 1.0), 0.5)
            self.factor.assign(tf.clip_by_value(self.factor * change, 2.0**-10, 2.0**24))
            self.good_steps.assign(good_steps % _STEPS_BEFORE_DOUBLING)


def optimizer_variables(optimizers: list[keras.Optimizer]) -> dict[str, list[Any]]:
    """The optimizers' variables. Learning rates are listed apart, as one under a schedule is no variable."""
    rates = [keras_compat.learning_rate_as_given(unwrapped(optimizer)) for optimizer in optimizers]
    everything = [variable for optimizer in optimizers for variable in optimizer.variables]
    return {
        "optimizer": [variable for variable in everything if not any(variable is rate for rate in rates)],
        "learning_rate": [rate for rate in rates if isinstance(rate, keras.Variable)],
    }


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)
