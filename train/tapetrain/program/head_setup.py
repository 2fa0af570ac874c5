"""Decide what each head is, which loss it has, and what its output means."""

from dataclasses import replace
from typing import Any

import numpy as np

from tapetrain import keras_compat
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head, Hint, as_label
from tapetrain.base.runtime import keras
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.tasks import infer_head, other_head
from tapetrain.program import stock_losses
from tapetrain.program.loss_reading import Reading
from tapetrain.program.losses import CompiledLoss, ExampleLoss, HeadLoss, named_loss
from tapetrain.program.model_source import BuiltModel
from tapetrain.program.network import Compiled, Network
from tapetrain.program.outputs import HeadOutput
from tapetrain.settings import Settings

_DEFAULT_LOSSES = {
    "binary": "binary_crossentropy",
    "multilabel": "binary_crossentropy",
    "multiclass": "categorical_crossentropy",
    "regression": "mean_squared_error",
}
_ROWS_WITH_PADDING = 256
_PER_HEAD = ("loss", "loss_weights", "class_weight", "outputs", "task")


class HeadSetup:
    """One head's task, loss and output. `own_code` tells that the model computes its loss itself."""

    def __init__(self, name: str, network: Network | None, data: Data, settings: Settings, own_code: bool) -> None:
        self.name, self._data, self._settings = name, data, settings
        self._given = {setting: settings.per_head(setting, data.train.labels)[name] for setting in _PER_HEAD}
        self.has_output = network is not None and name in network.heads
        self._network = network if self.has_output else None
        self._compiled = self._network.compiled[name] if self._network else Compiled()
        chosen = self._given["loss"] or self._compiled.loss
        self._loss = None if chosen in (None, "crossentropy", "ce") else named_loss(chosen)
        self._stock = stock_losses.stock_name(self._loss)
        self._is_compiled = self._compiled.loss is not None and not self._given["loss"]
        self._own_code, self.loss_is_the_users = own_code, own_code or self._is_compiled
        # Only its behaviour can tell what such a loss takes the output for.
        self.has_own_loss = own_code or (self._loss is not None and not self._stock)
        self.warnings: list[str] = []
        self._target_scale: np.ndarray | None = None

    def head(self, built: BuiltModel) -> Head:
        """Infer the head. A label that lies only under the model's mask is padding, if it cannot be a class."""
        try:
            head = self._head(built)
        except InputError:
            if (padding := self._padding_label()) is None:
                raise
            return self._head(built, padding)
        has_negative = head.classifies and isinstance(head.classes[0], int) and head.classes[0] < 0
        if self._is_compiled and has_negative and self._padding_label() == head.classes[0]:
            return self._head(built, head.classes[0])
        return head

    def _padding_label(self) -> Any:
        """The one value that a sample of the labels has at all masked positions, and at no other. Else None."""
        train, column = self._data.train, self._data.train.labels[self.name]
        if not self._network or self.has_own_loss or not column.shape or train.ragged or self._network.rows:
            return None
        rows = train.random_rows(_ROWS_WITH_PADDING)
        mask = self._network.mask_of(self.name, BatchFormat(self._data.inputs, {}).take(train, rows).inputs)
        labels = train.take(column, rows)
        if mask is None or labels.size != mask.size:
            return None
        masked, real = (set(labels.ravel()[mask.ravel() == counts].tolist()) for counts in (False, True))
        return as_label(masked.pop()) if len(masked) == 1 and not masked & real else None

    def _head(self, built: BuiltModel, padding: Any = None) -> Head:
        column, statistics = self._data.train.labels[self.name], self._data.statistics
        if not self._network or (self.loss_is_the_users and not stock_losses.may_have_class_columns(self._loss)):
            return other_head(self.name, column, statistics)
        family = stock_losses.FAMILIES.get(self._stock or "") if self._is_compiled else None
        hint = Hint(self._network.sample_shapes[self.name][1:], self._activation(), family, self.loss_is_the_users)
        ignored, output = stock_losses.ignored_class(self._loss), self._network.output_of[self.name]
        ignored = padding if ignored is None else ignored
        known = built.card.head_of(output, len(self._network.heads))
        by_value = known and known.form == "values" and known.task != "multilabel"
        classes = known.classes if known and (by_value or known.task == "binary") else ()
        task = known.task if known and (classes or not known.classes) else None
        self._target_scale = built.handling.target_scale(built.model, output)
        told = None if built.handling.was_built_for_the_labels else hint
        splits, settings = self._data.splits, self._settings
        try:
            head, warnings = infer_head(self.name, splits, statistics, settings, told, task, ignored, classes)
            self._check_shape(head, hint)
        except InputError:
            needs_a_task = not self.loss_is_the_users or (family and not self._own_code)
            if needs_a_task or (classes and isinstance(classes[0], str)):
                raise
            return other_head(self.name, column, statistics)
        self.warnings = warnings
        return head

    def needs_reading(self, head: Head) -> bool:
        """Whether a trial must tell if the user's loss takes the output for logits."""
        is_open = self._given["outputs"] in (None, "auto") and not self._activation()
        return self.has_own_loss and head.classifies and is_open

    def output(self, head: Head, reading: Reading = "logits") -> HeadOutput:
        activation, setting = self._activation(), self._given["outputs"]
        if setting == "logits" and (activation or head.task == "other"):
            found = f"ends in a {activation}" if activation else "has labels that fit no task; set task"
            raise InputError(f"outputs=logits is set for {self.name!r}, which {found}.")
        fitting = "softmax" if head.task == "multiclass" else "sigmoid"
        if not head.classifies or activation:
            return HeadOutput(head, activation, "sigmoid" if setting == "logits" else None, self._target_scale)
        if setting == "probabilities":
            return HeadOutput(head, fitting)
        if reading is None and self.loss_is_the_users and self._given["task"] in (None, "auto"):
            self.warnings = []
            return HeadOutput(other_head(self.name, self._data.train.labels[self.name], self._data.statistics))
        scores = reading != "logits" or self._stock in stock_losses.ON_SCORES
        return HeadOutput(replace(head, raw=setting == "raw" or (setting != "logits" and scores)), None, fitting)

    def reading_by_type(self) -> Reading:
        return "logits" if self._stock in stock_losses.CROSSENTROPIES else None

    def class_weights(self, head: Head, some_head_classifies: bool) -> np.ndarray | None:
        if self._settings.class_weight == "balanced" and some_head_classifies and not head.classifies:
            return None
        return head.class_weights(self._given["class_weight"])

    def loss(self, output: HeadOutput, class_weights: np.ndarray | None, others_are_compiled: bool) -> HeadLoss:
        head, smoothing = output.head, self._settings.label_smoothing if output.head.classifies else None
        loss = self._loss or named_loss(stock_losses.SPARSE if head.indexed else _DEFAULT_LOSSES[head.task])
        # As under `fit`, an output that `compile` gave no loss, beside others that it did, is not trained.
        untrained = others_are_compiled and self._compiled.loss is None and not self._given["loss"]
        weights = (self._given["loss_weights"], self._compiled.weight, float(not untrained))
        weight = next(weight for weight in weights if weight is not None)
        self._check_loss(stock_losses.stock_name(loss), head, smoothing)
        by_column = head.task == "multilabel" and class_weights is not None
        if self.loss_is_the_users and not by_column:
            loss = loss if isinstance(loss, keras.losses.Loss) else keras_compat.loss_of_function(loss)
            return CompiledLoss(output, loss, weight, class_weights, weighted=self._data.train.weights is not None)
        if smoothing and stock_losses.stock_name(loss) == stock_losses.SPARSE:
            loss = named_loss("categorical_crossentropy")
        return ExampleLoss(output, loss, weight, class_weights, smoothing or 0.0)

    def _activation(self) -> str | None:
        traced = self._network.activations[self.name] if self._network else None
        if traced or not (self._is_compiled and stock_losses.expects_probabilities(self._loss)):
            return traced
        softmax = stock_losses.FAMILIES.get(self._stock or "") == "multiclass" or self._stock == "kl_divergence"
        return "softmax" if softmax else "sigmoid"

    def _check_shape(self, head: Head, hint: Hint) -> None:
        assert self._network
        found, label = hint.shape, self._data.train.labels[self.name]
        expected = (*label.shapes(self._data.train.rows(np.arange(1)))[0].tolist()[: len(head.positions)], head.units)
        if found != expected and (*found, 1) != expected:
            raise InputError(
                f"The model's output {self._network.output_of[head.name]!r} has the shape {found} per example, but "
                f"{head.name!r} needs {expected}: it is {head.describe()}. "
                f"spec.heads[{head.name!r}].units gives the size of the last layer, and task overrides the task."
            )
        if hint.activation == "softmax" and (head.units == 1 or head.task == "multilabel"):
            raise InputError(f"The model ends in a softmax, but {head.name!r} is {head.describe()}. Use a sigmoid.")

    def _check_loss(self, stock: Any, head: Head, smoothing: float | None) -> None:
        if stock == stock_losses.SPARSE and not head.indexed:
            raise InputError(f"The loss {stock} needs one class per label, but {head.name!r} is {head.describe()}.")
        if stock_losses.FAMILIES.get(stock) == "multiclass" and head.units == 1:
            raise InputError(f"The loss {stock} needs a column per class, but {head.name!r} is {head.describe()}.")
        if smoothing and (self._is_compiled or stock not in stock_losses.CROSSENTROPIES):
            raise InputError(
                "label_smoothing is for the job's own cross-entropy. For a compiled model, set it on the loss."
            )
        ignored = stock_losses.ignored_class(self._loss)
        if ignored is not None and 0 <= ignored < head.units and head.classes != tuple(range(head.units)):
            raise InputError(
                f"The loss has ignore_class={ignored}, which is the column of the class {head.classes[ignored]!r}. "
                "Give the model a column for every label value from 0, or use the setting ignore_label instead."
            )
