"""A head: one output's task and classes, and how the user's labels become its targets."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tapetrain.base import spelling
from tapetrain.base.console import counted, some
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Input, Shape
from tapetrain.base.names import Task
from tapetrain.base.schema import NO_CLASS, NO_VALUE

MASKED = float("-inf")  # In predictions: a position that has no label.
Label = bool | int | float | str
Form = Literal["values", "one_hot", "vectors"]


@dataclass(frozen=True)
class Head:
    name: str
    task: Task | Literal["other"]  # With "other", only the user's loss knows what the labels mean.
    units: int
    classes: tuple[Label, ...] = ()  # In column order; a binary head's positive one is last.
    counts: tuple[float, ...] = ()  # How often each class occurs in the training data.
    total: float = 0  # How many labels there are in it.
    positions: Shape = ()  # The time steps or pixels that each have a label.
    form: Form = "values"  # How labels are stored; vectors are used as they are.
    ignored: Label | None = None  # A label that counts in no loss and no metric.
    raw: bool = False  # A classifier whose scores are served unchanged.

    @property
    def classifies(self) -> bool:
        return self.task not in ("regression", "other")

    @property
    def ignored_target(self) -> Any:
        return -1 if self.classifies else self.ignored

    @property
    def indexed(self) -> bool:
        """Whether a target is a class's index, as opposed to `units` floats."""
        return self.task == "multiclass" and self.form != "vectors"

    @property
    def target_shape(self) -> Shape:
        return self.positions if self.indexed else (*self.positions, self.units)

    @property
    def target_dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.indexed else np.float32)

    def encode(self, labels: np.ndarray) -> np.ndarray:
        if self.form == "one_hot":
            labels = labels.argmax(axis=-1)
        labels = labels.reshape(*labels.shape[: 1 + len(self.positions)], -1)
        if self.task == "regression" or self.form == "vectors":
            return labels.astype(np.float32)
        indices = self._indices(labels).astype(self.target_dtype)
        return indices[..., 0] if self.indexed else indices

    def as_saved(self, labels: np.ndarray, like: Input) -> np.ndarray:
        """Give the labels as `fit` would pass them. Only text is encoded."""
        values = self._indices(labels) if labels.dtype.kind in "SU" else labels
        return values.astype(like.dtype, copy=False).reshape(
            (-1, *like.shape) if like.shape in ((), (1,)) else values.shape
        )

    def labels_of(self, indices: np.ndarray, shape: list[int]) -> np.ndarray:
        """Made-up labels as they would be saved: for each index, one example with that class everywhere."""
        if self.task == "multilabel":
            rows = indices[:, None]
        else:
            rows = self.class_array[indices, None] if self.form == "values" else np.eye(len(self.classes))[indices]
        axes = [1] * (len(shape) - 1) + [rows.shape[1]] if shape else []
        return np.broadcast_to(rows.reshape(len(indices), *axes), (len(indices), *shape))

    def is_label(self, targets: np.ndarray) -> Any:
        """Which targets count. Ignored labels do not, nor do rows of zeros among one-hot rows."""
        if self.ignored is not None:
            return (targets if self.indexed else targets[..., 0]) != self.ignored_target
        return targets.any(axis=-1) if self.task == "multiclass" and self.form == "vectors" else True

    def _indices(self, labels: np.ndarray) -> np.ndarray:
        index_of = self._index_of | ({} if self.ignored is None else {self.ignored: -1})
        values = np.unique(labels)
        try:
            indices = np.array([index_of[as_label(value)] for value in values.tolist()], np.int32)
        except KeyError as error:
            raise InputError(
                f"{self.name!r} has the label {error}, but its classes are {some(self.classes)}."
            ) from None
        return indices[np.searchsorted(values, labels)]

    def class_weights(self, setting: Any) -> np.ndarray | None:
        """A weight per class; for a multilabel head, per column a weight for absent and one for present."""
        if not setting:
            return None
        if not self.classifies:
            kind = "a regression head" if self.task == "regression" else "which has no classes unless task is set"
            raise InputError(f"class_weight is set for {self.name!r}, {kind}. Leave it out, or give it by head name.")
        counts = np.array(self.counts, np.float64)
        if self.task == "multilabel":
            counts = np.stack([self.total - counts, counts], axis=-1)
        weights = np.ones(counts.shape)
        if setting == "balanced":
            present = counts > 0
            np.divide(self.total, present.sum(axis=-1, keepdims=True) * counts, out=weights, where=present)
        else:
            for text, weight in setting.items():
                index = self.index_of_text(text, "class_weight")
                weights[(index, 1) if self.task == "multilabel" else index] = weight
        if not (weights * counts).any():
            raise InputError(
                f"class_weight gives every class of {self.name!r} a weight of 0, so nothing would be learned."
            )
        return weights.astype(np.float32)

    def index_of_text(self, text: str, setting: str) -> int:
        """Find a class as a setting spells it: 1, 1.0 and true are the same label."""
        for label in (text, spelling.literal(text)):
            if isinstance(label, Label) and label in self._index_of:
                return self._index_of[label]
        raise InputError(f"{setting} names the label {text!r}, but {self.name!r} has {some(self.classes)}.")

    def describe(self) -> str:
        where = f" at each of {self.positions} positions" if self.positions else ""
        if self.ignored is not None:
            where += ", where a row has it" if self.ignored in (NO_CLASS, NO_VALUE) else f", ignoring {self.ignored!r}"
        if self.task == "other":
            return "labels that only the model's loss reads"
        if self.task == "regression":
            return f"regression of {counted(self.units, 'value')}{where}"
        if self.task == "binary":
            negative, positive = self.classes
            return f"binary{where}: {positive!r} ({self.counts[1] / self.total:.1%}) is positive, against {negative!r}"
        return f"{self.task}{where}: {len(self.classes):,} classes ({some(self.classes)})"

    @cached_property
    def class_array(self) -> np.ndarray:
        return np.array(self.classes)

    @cached_property
    def _index_of(self) -> dict[Label, int]:
        return {label: index for index, label in enumerate(self.classes)}


@dataclass(frozen=True)
class Hint:
    """What a user's model says about one of its outputs."""

    shape: Shape  # For one example.
    activation: str | None = None  # sigmoid or softmax.
    loss_family: str | None = None  # binary, multiclass or regression.
    compiled: bool = False  # If so, labels keep the meaning that they have under `fit`.

    @property
    def units(self) -> int | None:
        return self.shape[-1] if self.shape else 1


def check_loss_weights(weights: Collection[float | None]) -> None:
    """Refuse loss weights that are all 0. There is one per head, or None where it is not known."""
    if weights and all(weight == 0 for weight in weights):
        raise InputError(
            "loss_weights are all 0, so nothing would be learned from the labels. For no labels, set label_keys=[]."
        )


def as_label(value: Any) -> Label:
    """The plain value for labels.json: 2.0 is the class 2, and bytes are text."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating):
        return int(value) if value == int(value) else float(value)
    return value
