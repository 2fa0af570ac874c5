"""Turn a head's outputs into the user's own labels."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.base.names import unused_name
from tapetrain.metrics.sums import Arrays

Threshold = float | Literal["best"] | None  # As the user gave it.
Thresholds = Mapping[str, float]  # By head. A head that is missing uses 0.5.


def choose_thresholds(given: Threshold, heads: Mapping[str, Head], best: Thresholds) -> Thresholds:
    if given is None:
        return {}
    names = [name for name, head in heads.items() if head.task in ("binary", "multilabel")]
    if not names:
        raise InputError("--threshold is for binary and multilabel heads, and this model has none. Leave it out.")
    if given != "best":
        return dict.fromkeys(names, given)
    if missing := [name for name in names if name not in best]:
        raise InputError(
            f"The model holds no best threshold for {console.some(missing)}. A job stores one if its validation data "
            "has both positives and negatives. Give a number, or train again."
        )
    return {name: best[name] for name in names}


def describe_thresholds(thresholds: Thresholds) -> str:
    """A clause such as ", with the threshold 0.3 for 'y'". Empty if there are no thresholds."""
    each = " and ".join(f"{threshold} for {name!r}" for name, threshold in thresholds.items())
    return each and f", with the threshold {each}"


def with_labels(outputs: Arrays, heads: Mapping[str, Head], thresholds: Thresholds) -> Arrays:
    """Put HEAD_label after each classifier's output. Labels are decided by the same rule as in the metrics."""
    answer: Arrays = {}
    for name, values in outputs.items():
        answer[name] = values
        if name in heads and heads[name].classifies:
            labels = _labels(heads[name], values, thresholds.get(name, 0.5))
            answer[unused_name(f"{name}_label", outputs.keys() | answer.keys())] = labels
    return answer


def _labels(head: Head, outputs: np.ndarray, threshold: float) -> np.ndarray:
    scores = comparable_scores(head, outputs)
    if head.task == "multiclass":
        return head.class_array[scores.argmax(-1)]
    positive = is_positive(scores, threshold).astype(np.uint8)
    return positive if head.task == "multilabel" else head.class_array[positive[..., 0]]


def comparable_scores(head: Head, outputs: np.ndarray) -> np.ndarray:
    """Scores to compare with a threshold. Raw ones go through a sigmoid, which keeps their order."""
    if not head.raw:
        return outputs
    scores = outputs.reshape(*outputs.shape[: 1 + len(head.positions)], head.units)
    with np.errstate(over="ignore"):
        return scores if head.task == "multiclass" else 1 / (1 + np.exp(-scores))


def is_positive(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    return probabilities > np.float64(threshold)  # NumPy would round a plain float to float32.


def rows_with_nan(outputs: Arrays) -> np.ndarray:
    """Which rows have a NaN output, as after an overflow. They would wrongly get the first class as their label."""
    return np.any([np.isnan(values).reshape(len(values), -1).any(axis=1) for values in outputs.values()], axis=0)
