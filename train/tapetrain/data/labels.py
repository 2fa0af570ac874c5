"""One head's labels: which task they suggest, and the head that they make for a task."""

from collections.abc import Sequence

import numpy as np

from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Form, Head, Hint, Label
from tapetrain.base.names import Task
from tapetrain.data.examples import Examples
from tapetrain.data.statistics import MAX_CLASSES, LabelStatistics

FEW_VALUES = 20


class TossUp(InputError):
    """The labels alone do not settle the task. A user's model still may."""


class Labels:
    def __init__(
        self, name: str, train: Examples, statistics: dict[str, LabelStatistics], hint: Hint | None, warnings: list[str]
    ) -> None:
        column = train.labels[name]
        self.name, self.statistics, self.hint, self.warnings = name, statistics, hint, warnings
        self.where = column.origin
        self.train = statistics["train"]
        self.counts = dict(self.train.counts or ())
        self.named = column.dtype.kind in "SUb"
        self.zero_one = bool(self.counts) and self.counts.keys() <= {0, 1}
        is_column = column.shape[-1:] == (1,)
        self.shape = column.shape[:-1] if is_column else column.shape
        # Whether the last axis may run over time steps or pixels, and whether it must.
        self.surely_positions = is_column or not self.shape or self.shape[-1] is None or column.dtype.kind in "SU"
        self.one_hot = not self.surely_positions and self.zero_one and self.train.sums_to_one
        # A window may be as long as a row of labels by chance. Then only a model with an output per step pairs them.
        may_pair = not train.windowed or bool(hint and len(hint.shape) > len(self.shape))
        self.maybe_positions = self.surely_positions or any(
            may_pair
            and other.shape[: len(self.shape)] == self.shape
            and (len(other.shape) > 1 or other.dtype.kind in "iu")
            and (other is not column or other.dtype.kind in "iu")
            for other in train.inputs.values()
        )
        self.follows_steps = any(len(other.shape) > len(self.shape) for other in train.inputs.values())

    def task(self) -> Task:
        return (self.hint and self._task_of_model(self.hint)) or self._task_of_labels()

    def _task_of_model(self, hint: Hint) -> Task | None:
        per_column = not self.surely_positions and len(hint.shape) == len(self.shape)
        says = hint.loss_family or {"sigmoid": "binary", "softmax": "multiclass"}.get(hint.activation or "")
        if says == "binary" and hint.activation != "softmax":
            if per_column:
                return "multilabel" if self.zero_one else "regression"
            return "binary" if self.train.whole or self.named else "regression"
        if says:
            return "regression" if says == "regression" else "multiclass"
        if not self.train.whole or self.named:
            return None
        if per_column:
            return None if self.zero_one else "regression"
        if hint.units == 1:
            return "binary" if len(self.counts) == 2 else "regression"
        return "multiclass"

    def _task_of_labels(self) -> Task:
        if not (self.named or self.train.whole):
            return "regression"
        if not self.surely_positions:
            if self.one_hot:
                return "multiclass"
            if self.zero_one and not self.maybe_positions:
                return "multilabel"
            if self.zero_one:
                raise self._toss_up(f"rows of {self.shape} zeros and ones", "multilabel, or binary (per position)")
            if not self.maybe_positions and not self._may_be_classes:
                return "regression"
            if not self.maybe_positions:
                raise self._toss_up(f"rows of {self.shape} whole numbers", "regression, or multiclass (per position)")
        values = list(self.counts)
        gapless = self.train.integers and bool(values) and _run_from(values) in (0, 1)
        if self.named or gapless or 0 < len(values) <= FEW_VALUES:
            return "binary" if len(values) == 2 else "multiclass"
        if not self._may_be_classes:
            return "regression"
        raise self._toss_up(f"{len(values):,} different whole numbers", "regression or multiclass")

    @property
    def _may_be_classes(self) -> bool:
        """Whether the values are few, or each has several examples and all are about as common, unlike prices."""
        counts = np.array(list(self.counts.values()))
        if len(counts) <= FEW_VALUES:
            return len(counts) > 0
        return bool(np.median(counts) >= 5 and counts.std() < 0.5 * counts.mean())

    def _toss_up(self, found: str, choices: str) -> TossUp:
        return TossUp(f"{self.where} holds {found}, which could be read in two ways. Set task to {choices}.")

    def head(self, task: Task) -> Head:
        if task == "regression":
            return self._regression()
        if task == "multilabel":
            if self.surely_positions or not self.zero_one:
                raise InputError(f"task=multilabel needs rows of zeros and ones, but {self._found()}.")
            return self._by_column(task, "vectors")
        if self.one_hot and (task == "multiclass" or self.shape[-1] == 2):
            return self._by_column(task, "one_hot")
        are_probabilities = not self.surely_positions and self.train.sums_to_one
        if task == "multiclass" and (are_probabilities or self._has_a_column_per_class):
            return self._by_column(task, "vectors")
        return self._by_value(task)

    @property
    def _has_a_column_per_class(self) -> bool:
        """Whether the model has one unit per label column. Such rows need not sum to one: padding leaves zeros."""
        if not self.hint or self.surely_positions:
            return False
        return len(self.hint.shape) == len(self.shape) and self.hint.units == self.shape[-1]

    def are_values(self, classes: Sequence[Label]) -> bool:
        """Whether each label is a class's value, as opposed to a one-hot row."""
        return not (self.one_hot and self.shape[-1] == len(classes))

    def with_classes(self, task: Task, classes: tuple[Label, ...]) -> Head:
        """Make the head of a fine-tuned model, whose classes keep their columns."""
        known = set(classes)
        for split, other in self.statistics.items():
            new = [value for value, _ in other.counts or () if value not in known]
            if new or other.counts is None:
                what = f"the class {some(new)}" if new else "very many values"
                raise InputError(
                    f"The {split} data has {what} in {self.name!r}, but the model was trained on {some(classes)}. "
                    "Use those labels, or load the model in a FILE.py:FUNCTION that gives it a new last layer."
                )
        counts = tuple(self.counts.get(value, 0) for value in classes)
        return Head(self.name, task, 1 if task == "binary" else len(classes), classes, counts, sum(counts), self.shape)

    def _regression(self) -> Head:
        if self.counts and isinstance(next(iter(self.counts)), str):
            raise InputError(f"Regression needs numbers, but {self._found()}. Set task, or use a classifier.")
        if self.surely_positions or (self.maybe_positions and self.follows_steps):
            return Head(self.name, "regression", 1, positions=self.shape)
        return Head(self.name, "regression", self.shape[-1] or 1, positions=self.shape[:-1])

    def _by_column(self, task: Task, form: Form) -> Head:
        counts = tuple(self.train.column_sums)
        for split, other in self.statistics.items():
            zero_one = {value for value, _ in other.counts or [(2, 0)]} <= {0, 1}
            fits = zero_one if task == "multilabel" else other.sums_to_one and (zero_one or form == "vectors")
            fits = fits or (form == "vectors" and task == "multiclass" and self._has_a_column_per_class)
            if len(other.column_sums) != len(counts) or not fits:
                raise InputError(
                    f"The {split} labels of {self.name!r} are not {task} rows of {len(counts)} like {self.where}."
                )
            self._name_unseen(split, [i for i, count in enumerate(other.column_sums) if count and not counts[i]])
        if task != "multilabel" and sum(count > 0 for count in counts) < 2:
            raise self._single_class(counts.index(max(counts)))
        units = 1 if task == "binary" else len(counts)
        classes = tuple(range(len(counts)))
        return Head(self.name, task, units, classes, counts, self.train.vectors, self.shape[:-1], form)

    def _by_value(self, task: Task) -> Head:
        if any(other.counts is None for other in self.statistics.values()):
            raise InputError(f"{self.where} has more than the limit of {MAX_CLASSES:,} classes. Is it task=regression?")
        if not self.counts:
            raise InputError(f"Every label of {self.where} is the ignored one.")
        if len(self.counts) == 1:
            raise self._single_class(*self.counts)
        if task == "binary" and len(self.counts) > 2:
            raise InputError(
                f"The head {self.name!r} is binary, by the task setting or the model's sigmoid, but {self._found()}. "
                f"Use task=multiclass and an output of {len(self.counts):,} units."
            )
        values = set(self.counts)
        for split, other in self.statistics.items():
            unseen = [value for value, _ in other.counts or () if value not in self.counts]
            if unseen and task == "binary":
                raise InputError(
                    f"The class {some(unseen)} of {self.name!r} appears only in the {split} data; "
                    f"{self.where} has {some(self.counts)}. Label both alike, or leave the {split} part out."
                )
            self._name_unseen(split, unseen)
            values.update(unseen)
        classes = sorted(values) if task == "binary" else self._as_model_numbers_them(sorted(values))
        counts = tuple(self.counts.get(value, 0) for value in classes)
        units = 1 if task == "binary" else len(classes)
        return Head(self.name, task, units, tuple(classes), counts, sum(counts), self.shape)

    def _as_model_numbers_them(self, values: list[Label]) -> list[Label]:
        """List the classes. As under `fit`, a wider output takes labels with gaps as column numbers, like tokens."""
        units = self.hint and self.hint.units
        complete = _run_from(values) == 0 and not self.shape if self.train.whole else True
        complete = complete and not (self.hint and self.hint.compiled and self.train.whole)
        if not units or units <= len(values) or self.named or complete or not set(values) <= set(range(units)):
            return values
        self.warnings.append(
            f"The model has {units:,} columns for {self.name!r}, which has {len(values):,} classes. "
            "Each label is taken as the number of its column."
        )
        return list(range(units))

    def _name_unseen(self, split: str, values: list) -> None:
        if values:
            self.warnings.append(
                f"The class {some(values)} of {self.name!r} appears only in the {split} data, so it cannot be learned."
            )

    def _single_class(self, value: Label) -> InputError:
        return InputError(f"{self.where} has a single class to train on, {value!r}. Add examples of another.")

    def _found(self) -> str:
        values = f"the values {some(self.counts)}" if self.counts else "very many values"
        return f"{self.where} has labels of shape {self.shape} with {values}"


def _run_from(values: list) -> int | None:
    """The first of these sorted whole numbers, or None if they have a gap."""
    return values[0] if values[-1] - values[0] == len(values) - 1 else None
