"""A Keras model, bound to the data: its heads, its loss, its metrics and its export."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import console
from tapetrain.base.console import some
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.heads import Head, check_loss_weights
from tapetrain.base.inputs import PADDING, Batch
from tapetrain.base.names import serving_name
from tapetrain.base.runtime import keras, tf
from tapetrain.data.examples import describe_saved_labels
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.program import loss_reading
from tapetrain.program.head_setup import HeadSetup
from tapetrain.program.losses import class_weight_of, with_rank
from tapetrain.program.model_source import BuiltModel, Handling
from tapetrain.program.network import Network
from tapetrain.program.objective import ModelsOwnLoss, Objective, Outputs
from tapetrain.program.outputs import HeadOutput
from tapetrain.program.overrides import overrides
from tapetrain.program.trials import as_tensors, trial
from tapetrain.settings import Settings

_FOR_THE_JOBS_LOSS = ("loss", "loss_weights", "objective", "label_smoothing", "ignore_label")


@dataclass(frozen=True)
class Program:
    model: keras.Model
    network: Network | None  # None if the model has its own train_step, and no `call` that takes the data.
    format: BatchFormat
    outputs: dict[str, HeadOutput]
    objective: Objective | None  # None if the model has its own train_step.
    weights: Callable[[Batch, bool], Any]  # The sample_weight that `fit` would give, in training or outside it.
    sample: Batch[np.ndarray]  # The first few examples.
    handling: Handling
    follows_fit: bool  # Whether `compile` or the model's own code decides anything.


def bind(built: BuiltModel, network: Network | None, data: Data, settings: Settings) -> Program:
    model, card, handling = built.model, built.card, built.handling
    own = [method for method in ("train_step", "compute_loss", "test_step") if overrides(model, method)]
    own_loss = bool({"train_step", "compute_loss"}.intersection(own))
    _check_settings(model, own, own_loss, data, settings)
    setups = {name: HeadSetup(name, network, data, settings, own_loss) for name in data.train.labels}
    heads = {name: setup.head(built) for name, setup in setups.items()}
    users_losses = [name for name, setup in setups.items() if setup.loss_is_the_users]
    saved_labels = describe_saved_labels(data.splits, list(setups) if own else users_losses)

    def with_outputs(readings: dict[str, loss_reading.Reading]) -> Program:
        outputs = {name: setup.output(heads[name], readings.get(name, "logits")) for name, setup in setups.items()}
        read = {name: output.head for name, output in outputs.items()}
        format = BatchFormat(data.inputs, read, PADDING if card.padded else None, saved_labels).of(data.train)
        classifies = any(head.classifies for head in read.values())
        class_weights = {name: setup.class_weights(read[name], classifies) for name, setup in setups.items()}
        weights = partial(_sample_weight, read, class_weights, data.train.weights is not None)
        paired = {name: outputs[name] for name, setup in setups.items() if setup.has_output}
        objective: Objective | None = None
        if network and "train_step" not in own and own_loss:
            objective = ModelsOwnLoss(network, paired, weights)
        elif network and not own_loss:
            losses = {name: setups[name].loss(outputs[name], class_weights[name], bool(users_losses)) for name in read}
            check_loss_weights([loss.weight for loss in losses.values()])
            objective = (handling.objective or Objective)(network, outputs, losses, _minimised(network, settings))
            objective.skips_weightless = handling.skips_weightless_examples and data.has_weights
        sample = format.sample(data.train, network.rows if network else None)
        follows_fit = bool(own or model.compiled)
        return Program(model, network, format, paired, objective, weights, sample, handling, follows_fit)

    program = with_outputs({})
    if unread := [name for name, setup in setups.items() if setup.needs_reading(heads[name])]:
        readings = {name: setups[name].reading_by_type() or _reading(program, data, name) for name in unread}
        program = with_outputs(readings)
    for setup in setups.values():
        for warning in setup.warnings:
            console.warn(warning)
    _check_weights(program, data)
    if settings.label_smoothing and not any(head.classifies for head in heads.values()):
        raise InputError("label_smoothing is set, but no head has classes. Leave it out.")
    return program


def _check_settings(model: keras.Model, own: list[str], own_loss: bool, data: Data, settings: Settings) -> None:
    if own_loss and (with_gaps := [name for part in data.splits.values() for name in part.labels_for_gaps]):
        raise InputError(
            f"Some rows have no label {with_gaps[0]!r}, which the model's own {own[0]} cannot skip. Drop those rows."
        )
    if own_loss and (given := [name for name in _FOR_THE_JOBS_LOSS if getattr(settings, name) is not None]):
        raise InputError(f"The model computes its loss in its own {own[0]}, so {given[0]} cannot apply. Leave it out.")
    if own and keras_compat.compile_arguments(model).get("run_eagerly"):
        raise InputError(
            f"The model is compiled with run_eagerly, but a job runs its {own[0]} in a graph. Compile without."
        )
    if own and settings.class_weight and len(data.train.labels) > 1:
        raise InputError(f"With the model's own {own[0]}, class_weight takes one head only, as under fit.")
    if not own_loss and not data.train.labels:
        if data.train.missing_labels:
            raise InputError(data.train.missing_labels)
        if keras_compat.compile_arguments(model).get("loss") and not settings.objective:
            raise InputError(
                "The model is compiled with a loss, but has no labels. For an autoencoder, set label_keys to its input."
            )


def _minimised(network: Network, settings: Settings) -> str | None:
    name = settings.objective and serving_name(settings.objective)
    if name and name not in network.output_of:
        raise InputError(f"objective is {settings.objective!r}, but the model's outputs are {some(network.output_of)}.")
    return name


def _sample_weight(
    heads: dict[str, Head], class_weights: dict[str, np.ndarray | None], weighted: bool, batch: Batch, training: bool
) -> tf.Tensor | None:
    for name, table in class_weights.items():
        if table is not None and training:
            by_class = class_weight_of(heads[name], table, batch.targets[name])
            return by_class * with_rank(batch.weights, by_class.shape.rank)
    return batch.weights if weighted else None


def _check_weights(program: Program, data: Data) -> None:
    """Refuse weights of several numbers per example, unless there is one for each position of every head."""
    shape, column, objective = program.format.weights_shape, data.train.weights, program.objective
    if not (shape and column and objective):
        return
    for head in (loss.head for loss in objective.losses.values()):
        if head.task != "other" and shape != head.positions[: len(shape)]:
            raise InputError(
                f"{column.origin} has rows of {shape}, but weights are one number per example or per position, and "
                f"{head.name!r} is {head.describe()}. Set weight_key to another array, or to [] for none."
            )
    if objective.minimised:
        raise InputError(
            "With objective, weights are one number per example. Set weight_key to another array, or to []."
        )


def _reading(program: Program, data: Data, name: str) -> loss_reading.Reading:
    if not (program.objective and program.network):
        return None
    objective, head, output = program.objective, program.format.heads[name], program.network.output_of[name]
    sample = program.sample if program.network.rows else program.format.varied_sample(data.train)
    label_shape = data.train.labels[name].shapes(data.train.rows(np.arange(1)))[0].tolist()

    def gradient(classes: np.ndarray, values: np.ndarray) -> np.ndarray:
        labels = head.labels_of(classes, label_shape)
        saved = {key: head.as_saved(labels, spec) for key, spec in program.format.saved_labels.items() if key == name}
        made_up = sample._replace(targets=sample.targets | {name: head.encode(labels)}, labels=sample.labels | saved)
        batch, watched = as_tensors(made_up._replace(weights=np.ones_like(sample.weights))), tf.constant(values)
        with tf.GradientTape() as tape:
            tape.watch(watched)
            given = outputs._replace(tensors=outputs.tensors | {output: watched})
            loss, _ = objective.loss(batch, given, len(classes), training=True)
        return tape.gradient(loss, watched, unconnected_gradients="zero").numpy()

    # If the loss fails on these values, it is a loss of something else. A real fault shows when it is traced.
    with trial(program.model, program.model.weights), suppress(Exception):
        outputs = objective.forward(as_tensors(sample), training=True)
        return loss_reading.reading_of(head, tuple(outputs.tensors[output].shape), gradient)
    return None


def sample_outputs(program: Program) -> tuple[Batch, Outputs]:
    """A few examples and the model's outputs for them, which show their shapes and masks."""
    assert program.objective and program.network
    batch = as_tensors(program.sample, slice(program.network.rows or 2))
    with trial(program.model, program.model.weights), blaming("The model or its loss cannot run on a batch"):
        return batch, program.objective.forward(batch, training=True)
