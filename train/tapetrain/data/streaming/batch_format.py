"""The form of a batch: how examples become the arrays that a model and its loss take."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch, Input, Shape
from tapetrain.data.examples import MOST_FIRST_ROWS, Examples
from tapetrain.formats.columns import Column


@dataclass(frozen=True)
class BatchFormat:
    inputs: dict[str, Input]
    heads: dict[str, Head]
    padding: float | None = None  # None keeps examples of different sizes in different micro-batches.
    saved_labels: dict[str, Input] = field(default_factory=dict)  # Labels that are also needed as they were saved.
    weights_shape: Shape = ()  # The shape of one example's weights.
    halves: tuple[str, ...] = ()  # The float32 inputs that are read as float16, as they are stored.

    @property
    def scored_heads(self) -> dict[str, Head]:
        return {name: head for name, head in self.heads.items() if head.task != "other"}

    def of(self, examples: Examples) -> "BatchFormat":
        """Adapt the format to a split, which may have weights of its own shape, or none."""
        shape = examples.weights.shape if examples.weights else ()
        return replace(self, weights_shape=shape[:-1] if shape[-1:] == (1,) else shape)

    def input_dtype(self, name: str) -> np.dtype:
        described = self.inputs[name]
        if name in self.halves and described.dtype == "float32":
            return np.dtype("float16")
        return np.dtype("float32") if self.padding and None in described.shape else described.numpy_dtype

    def length_of(self, shapes: Mapping[str, Iterable[int]]) -> int:
        """Given each input's shape for one example, the longest of the axes whose size may vary."""
        sizes = (pair for name, shape in shapes.items() for pair in zip(shape, self.inputs[name].shape, strict=True))
        return max((size for size, declared in sizes if declared is None), default=0)

    def read(self, examples: Examples, rows: np.ndarray) -> Batch[np.ndarray]:
        return self.encode(self.take(examples, rows))

    def take(self, examples: Examples, rows: np.ndarray, into: Mapping[str, np.ndarray] = {}) -> Batch[np.ndarray]:
        """Read the inputs as a model gets them, and the labels and weights as they were saved. Targets stay empty.

        `into` has arrays to fill with the inputs.
        """
        fill = self.padding or 0
        inputs = {
            name: examples.take(column, rows, fill, self.input_dtype(name), into.get(name))
            for name, column in examples.inputs.items()
        }
        weights = examples.take(examples.weights, rows) if examples.weights else np.ones(len(rows), np.float32)
        labels = {name: _labels(examples, examples.labels[name], rows) for name in self.heads}
        return Batch(inputs, {}, weights, labels)

    def encode(self, taken: Batch[np.ndarray]) -> Batch[np.ndarray]:
        inputs, _, weights, labels = taken
        if not weights.all():
            weightless = np.count_nonzero(weights.reshape(len(weights), -1), axis=1) == 0
            labels = {name: _with_known_classes(self.heads[name], found, weightless) for name, found in labels.items()}
        return Batch(
            inputs,
            {name: head.encode(labels[name]) for name, head in self.scored_heads.items()},
            weights.astype(np.float32, copy=False).reshape(weights.shape[: 1 + len(self.weights_shape)]),
            {name: self.heads[name].as_saved(labels[name], like) for name, like in self.saved_labels.items()},
        )

    def sample(self, examples: Examples, count: int | None = None) -> Batch[np.ndarray]:
        """The first few examples that have one shape, unpadded, as a request would hold them."""
        rows = examples.first_rows(count or _most_in_a_sample(examples, MOST_FIRST_ROWS))
        return replace(self, padding=None).read(examples, _of_one_shape(examples, rows))

    def varied_sample(self, examples: Examples, most: int = 12) -> Batch[np.ndarray]:
        """A few examples with labels and weights as different as the data has, for trials of the loss."""
        rows = _of_one_shape(examples, examples.random_rows())
        count = max(_most_in_a_sample(examples, most), min(most, 4))
        sums = np.zeros(len(rows))
        for column in (*examples.labels.values(), *([examples.weights] if examples.weights else ())):
            values = examples.take(column, rows).reshape(len(rows), -1)
            if values.dtype.kind in "SU":
                values = np.unique(values, return_inverse=True)[1].reshape(values.shape)
            sums += values @ np.linspace(1, 2, values.shape[1])
        distinct = rows[np.unique(sums, return_index=True)[1]]
        chosen = distinct[np.linspace(0, len(distinct) - 1, min(count, len(distinct)), dtype=np.int64)]
        chosen = np.resize(np.concatenate([chosen, np.setdiff1d(rows, chosen)]), count)
        return replace(self, padding=None).read(examples, chosen)


def _with_known_classes(head: Head, labels: np.ndarray, is_weightless: np.ndarray) -> np.ndarray:
    """Replace the placeholder labels of examples with the weight 0 by a real class, so that they can be encoded."""
    if head.form != "values" or not head.classifies:
        return labels
    classes = np.array([*head.classes, *([] if head.ignored is None else [head.ignored])])
    known = np.char.encode(classes) if labels.dtype.kind == "S" else classes
    is_mark = (~np.isin(labels, known).T & is_weightless).T
    return np.where(is_mark, known[0], labels) if is_mark.any() else labels


def _most_in_a_sample(examples: Examples, most: int) -> int:
    return min(most, max(2**22 // examples.example_bytes, 1))


def _of_one_shape(examples: Examples, rows: np.ndarray) -> np.ndarray:
    shapes = examples.shapes(rows)
    return rows[(shapes == shapes[0]).all(axis=1)]


def _labels(examples: Examples, column: Column, rows: np.ndarray) -> np.ndarray:
    """Read labels. Short ones are padded with a real label, which the model's mask leaves out."""
    return examples.take(column, rows, examples.take(column, rows[:1]).flat[0] if column.ragged else 0)
