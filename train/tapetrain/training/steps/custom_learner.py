"""The learner for a model with its own train_step. It traces that step to find out how to run it."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.metrics.model_metrics import Logs, ModelMetrics
from tapetrain.program import split_check
from tapetrain.program.overrides import Apply, StepCaller
from tapetrain.program.program import Program
from tapetrain.program.trials import as_tensors
from tapetrain.training.devices import Devices
from tapetrain.training.steps.batch_norm_uses import noting_batch_norms
from tapetrain.training.steps.custom_steps import AsWrittenStep, CustomTestStep, SplitCustomStep
from tapetrain.training.steps.custom_update import CustomUpdate
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.step import Step
from tapetrain.training.steps.tracing import short_batch_refusal, takes_only_full_batches, trace

_FORMS = {"named": "by name", "grouped": "as tuples of inputs and of labels", "flat": "as one flat tuple"}


class CustomStepLearner(Learner):
    update: CustomUpdate
    obstacle_to_exact_batch_norm = "the model has its own train_step"

    def __init__(
        self, program: Program, metrics: ModelMetrics, loader: Loader, devices: Devices, seed: int, tests: bool
    ) -> None:
        self._caller = step_caller_for(program, loader, "train_step")
        self._examples = loader.examples
        applies: list[Apply] = []

        def train(batch: Batch) -> dict[str, Any]:
            of_this_replica: list[Apply] = []
            logs = self._caller.train(batch, 1.0, of_this_replica.append)
            applies[:] = of_this_replica
            return logs

        if tests:
            find_test_logs(self._caller, program, metrics, loader)
        with noting_batch_norms(keras_compat.all_layers(program.model)) as calls:
            traced, metrics.train = _traced_logs(train, program, metrics, loader)
        self._batch_norms = list(dict.fromkeys(layer for layer, _ in calls))
        conditional = any(gradient.graph is not traced.graph for apply in applies for gradient in apply.gradients)
        used = [devices.strategy.extended.value_container(variable) for variable in traced.variables]
        update = CustomUpdate(program.model, applies, conditional, used, metrics, devices, seed)
        super().__init__(program, update, metrics)

    @property
    def batch_norms(self) -> list[keras.Layer]:
        return self._batch_norms

    def needs_full_batches(self, batching: Batching, training: bool) -> bool:
        return takes_only_full_batches(partial(self.run_model, training=training), self.program, batching)

    def for_training(self, loader: Loader) -> Step:
        if loader.splits_batches:
            self._caller.sums = self._effects.sums
        return (SplitCustomStep if loader.splits_batches else AsWrittenStep)(self._caller, self.update, self.metrics)

    def run_model(self, batch: Batch, training: bool) -> None:
        _dry_run(self._caller, training, batch)

    def for_evaluation(self, loader: Loader) -> Step:
        return CustomTestStep(self._caller, self.metrics, self.update, loader.batching)

    def describe(self, loader: Loader) -> str:
        passes = len(self.update.applies) + 1
        return "the model's own train_step" + (f", in {passes} passes a step" if loader.splits_batches else "")

    def inexact_because(self, loader: Loader) -> list[str]:
        return self._effects.incurable if loader.splits_batches else []

    def training_behaviour(self) -> list[float]:
        applies: list[Apply] = []
        self._caller.train(as_tensors(self.program.sample), 1.0, applies.append)
        gradients = [tf.convert_to_tensor(gradient) for apply in applies for gradient in apply.gradients]
        return [float(np.linalg.norm(np.ravel(gradient))) for gradient in gradients]

    @cached_property
    def _effects(self) -> split_check.SplitEffects:
        # Across replicas, a tape cannot watch a mirrored variable.
        with self.metrics.set_aside(), tf.distribute.ReplicaContext(self.devices.strategy, 0):
            check = partial(split_check.effects_on_custom_step, self._caller, self.update.touched)
            return split_check.on_as_many_as_fit(check, self.program.format, self._examples)


def step_caller_for(program: Program, loader: Loader, method: str) -> StepCaller:
    """Find by trial how the model's step takes its data, where there are several inputs or labels."""
    forms = ["named"]
    if max(len(program.format.inputs), len(program.format.heads)) > 1:
        forms += ["grouped"] if program.format.heads else ["grouped", "flat"]
    calls = []
    for form in forms:
        caller = StepCaller(program.model, partial(_packed, program, form))
        calls.append(partial(_dry_run, caller, method == "train_step"))
        try:
            with blaming(f"The model's {method} cannot run on a batch"):
                trace(calls[-1], program, loader.only_size)  # Also builds its layers, metrics and optimizers.
            return caller
        except InputError as error:
            failure = error
    if any(takes_only_full_batches(call, program, loader.batching) for call in calls):
        raise short_batch_refusal(loader.batching, "train")
    tried = f" It was given its arrays {', then '.join(_FORMS[form] for form in forms)}." if len(forms) > 1 else ""
    message = f"{str(failure).rstrip('.')}.{tried} {loader.examples.missing_labels or ''}"
    raise InputError(message.strip()) from failure.__cause__


def find_test_logs(caller: StepCaller, program: Program, metrics: ModelMetrics, loader: Loader) -> None:
    with blaming("There is validation or test data, but the model's test_step cannot run on a batch"):
        test = partial(_dry_run, caller, False)
        trace(test, program, loader.only_size)
        metrics.test = _traced_logs(test, program, metrics, loader)[1]


def _dry_run(caller: StepCaller, training: bool, batch: Batch) -> dict[str, Any]:
    """Call the model's own step on a whole batch, and apply none of its updates."""
    return caller.train(batch, 1.0, on_apply=lambda _: None) if training else caller.test(batch, 1.0)


def _packed(program: Program, form: str, batch: Batch, training: bool) -> Any:
    """Pack a batch as `fit` passes it to a step: `x`, `(x, y)` or `(x, y, sample_weight)`."""

    def plain(arrays: dict[str, tf.Tensor]) -> Any:
        if len(arrays) == 1:
            return next(iter(arrays.values()))
        return arrays if form == "named" else tuple(arrays.values())

    if form == "flat":  # As from a zipped dataset of several views.
        return tuple(batch.inputs.values())
    network = program.network
    x = network.packed_inputs(batch.inputs) if network else plain(batch.inputs)
    if network and program.outputs:
        y = network.packed_labels(batch.labels)
    else:
        y = plain(batch.labels) if batch.labels else None
    if (weights := program.weights(batch, training)) is not None:
        return x, y, weights
    return (x, y) if y is not None else (x,) if isinstance(x, tuple | list) else x


def _traced_logs(
    step: Callable[[Batch], dict], program: Program, metrics: ModelMetrics, loader: Loader
) -> tuple[Any, Logs]:
    known = {id(metric) for metric in metrics.metrics}
    found = []
    metrics.metrics += [metric for metric in keras_compat.metrics_of(program.model) if id(metric) not in known]
    traced = trace(lambda batch: found.append(metrics.logs_of(lambda: step(batch))), program, loader.only_size)
    logs, returned = found[-1]
    for name in returned:
        logs.sources[name] = tf.Variable(0.0, trainable=False)
        metrics.returned.append(logs.sources[name])
    logs.replace_ours = True
    return traced, logs
