"""Infer each head's task from the settings, the model and the labels, in that order; ask where it is a toss-up."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tapetrain.base import spelling
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head, Hint, Label, as_label
from tapetrain.data.examples import Splits
from tapetrain.data.labels import Labels
from tapetrain.data.statistics import LabelStatistics, Statistics
from tapetrain.formats.columns import Column
from tapetrain.settings import Settings

BySplit = dict[str, Statistics]


def infer_heads(splits: Splits, by_split: BySplit, settings: Settings) -> tuple[dict[str, Head], list[str]]:
    """Give the heads, and warnings about them."""
    heads, warnings = {}, []
    for name in splits["train"].labels:
        heads[name], more = infer_head(name, splits, by_split, settings, hint=None)
        warnings += more
    return heads, warnings


def infer_head(
    name: str,
    splits: Splits,
    by_split: BySplit,
    settings: Settings,
    hint: Hint | None,
    saved_task: Any = None,
    ignore_class: int | None = None,
    known_classes: Sequence[Label] = (),
) -> tuple[Head, list[str]]:
    train, warnings = splits["train"], list[str]()
    task, saved = settings.per_head("task", train.labels)[name], dict(by_split["train"].labels[name].counts or ())
    present = {setting: label for setting, label in settings.labels_if_present.items() if label in saved}
    positive = present.get("positive_label", settings.per_head("positive_label", train.labels)[name])
    ignore = present.get("ignore_label", settings.per_head("ignore_label", train.labels)[name])
    ignored = ignore_class if ignore is None else _as_label_of(ignore, train.labels[name])
    statistics = {split: _without(found.labels[name], ignored) for split, found in by_split.items()}
    labels = Labels(name, train, statistics, hint, warnings)
    if known_classes and labels.are_values(known_classes) and task in (None, "auto", saved_task):
        head = replace(labels.with_classes(saved_task, tuple(known_classes)), ignored=ignored)
        if positive is not None and head.index_of_text(positive, "positive_label") == 0:
            known = head.classes[1]
            raise InputError(f"positive_label is {positive!r}, but the model gives the probability of {known!r}.")
        return head, warnings
    head = replace(labels.head(saved_task or labels.task() if task in (None, "auto") else task), ignored=ignored)
    if ignored is not None and (head.form != "values" or (head.task == "regression" and head.units > 1)):
        raise InputError(f"ignore_label needs one value per label, but {name!r} is {head.describe()}.")
    if head.task == "binary":
        if positive is None and list(known_classes) != sorted(known_classes):
            positive = str(head.classes[0])  # One-hot rows, for a model that gives its first class's probability.
        head = _with_positive(head, positive, warnings)
    elif positive is not None and (len(train.labels) == 1 or isinstance(settings.positive_label, dict)):
        raise InputError(f"positive_label is set for {name!r}, which is {head.task}, not binary.")
    return head, warnings


def other_head(name: str, column: Column, by_split: BySplit) -> Head:
    """Make a head for labels that only the user's loss understands. Text gets classes, so that it can be encoded."""
    counts = (found.labels[name].counts or () for found in by_split.values() if column.dtype.kind in "SU")
    return Head(name, "other", 0, tuple(sorted({label for pairs in counts for label, _ in pairs})))


def _as_label_of(text: str, column: Column) -> Label:
    label = text if column.dtype.kind in "SU" else spelling.literal(text)
    if column.dtype.kind not in "SU" and not isinstance(label, int | float):
        raise InputError(f"ignore_label is {text!r}, but {column.origin} holds numbers.")
    return as_label(label)


def _without(statistics: LabelStatistics, ignored: Label | None) -> LabelStatistics:
    if ignored is None or statistics.counts is None:
        return statistics
    return statistics.model_copy(update={"counts": [pair for pair in statistics.counts if pair[0] != ignored]})


def _with_positive(head: Head, label: str | None, warnings: list[str]) -> Head:
    if label is not None and head.index_of_text(label, "positive_label") == 0:
        return replace(head, classes=head.classes[::-1], counts=head.counts[::-1])
    if label is None and head.counts[1] > 1.5 * head.counts[0]:
        warnings.append(
            f"The positive label of {head.name!r} is {head.classes[1]!r}, the majority, and precision and recall "
            f"describe it. For the rarer class, set positive_label={head.classes[0]}."
        )
    return head
