"""The pictures that a model got most wrong, for the report."""

import base64
import heapq
from typing import NamedTuple

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.formats.pictures.decoding import encoded
from tapetrain.judging.judge import Judge

_SHOWN, _MOST_JUDGED, _SIDE = 12, 5000, 128


class Mistake(NamedTuple):
    error: float
    path: str
    truth: str
    answer: str
    thumbnail: str  # As a data URI.


def worst_pictures(judge: Judge, split: str) -> dict[str, list[Mistake]]:
    """By head, the worst first. A classifier's right answers are never among them."""
    examples = judge.data.splits[split]
    name = next((name for name, described in judge.data.inputs.items() if described.picture), None)
    heads = [it.head for it in judge.served.heads.values() if it.head.task != "other" and not it.head.positions]
    if not name or not heads:
        return {}
    found: dict[str, list[tuple[float, int, str, str]]] = {head.name: [] for head in heads}
    numbers = np.unique(np.linspace(0, len(examples) - 1, _MOST_JUDGED, dtype=np.int64))
    for some, batch, answers in judge.answers_for(examples, numbers):
        for head in heads:
            (predictions, counted), targets = answers[head.name], batch.targets[head.name]
            for place in np.flatnonzero(counted & head.is_label(targets)):
                error, truth, answer = _compared(head, targets[place], predictions[place])
                if error:
                    found[head.name].append((error, int(examples.rows(some)[place]), truth, answer))
    column = examples.inputs[name]
    return {
        head: [
            Mistake(error, column.locate(row), truth, answer, _thumbnail(column.take(np.array([row]))[0]))
            for error, row, truth, answer in heapq.nlargest(_SHOWN, mistakes)
        ]
        for head, mistakes in found.items()
    }


def _compared(head: Head, target: np.ndarray, prediction: np.ndarray) -> tuple[float, str, str]:
    """The error, and the label and the answer in words. A table's label is one value."""
    label, answer = float(np.ravel(target)[0]), float(prediction[0])
    if not head.classifies:
        return abs(answer - label), f"{label:.4g}", f"{answer:.4g}"
    shares = np.array([1 - answer, answer]) if head.task == "binary" else prediction
    right, chosen = round(label), int(shares.argmax())
    error = float(shares[chosen] - shares[right])
    return error, str(head.classes[right]), f"{head.classes[chosen]} ({shares[chosen]:.0%})"


def _thumbnail(pixels: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encoded(pixels, "JPEG", _SIDE)).decode()
