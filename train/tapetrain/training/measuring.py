"""What the graph gives back for each micro-batch, and how the host counts that into the metrics' sums."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tapetrain.base.heads import MASKED
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.packs import Place, predictions_per_micro_batch
from tapetrain.metrics.device_sums import DeviceSums
from tapetrain.metrics.scorer import Scorer
from tapetrain.metrics.sums import MetricSums
from tapetrain.program.objective import Result

T = TypeVar("T")


class Measures(NamedTuple, Generic[T]):
    """What the graph measures of a micro-batch. A head has predictions, or their sums if they are many."""

    loss: T
    head_losses: dict[str, T]
    predictions: dict[str, T]
    sums: dict[str, dict[str, T]]


class Measured(NamedTuple):
    """Measures copied to the host. Every array has a row for each micro-batch that one replica ran in one call."""

    places: Place[np.ndarray]
    measures: Measures[np.ndarray]
    targets: dict[str, np.ndarray]  # Of the heads with predictions.

    @classmethod
    def of(cls, tables: Measures, schedule: np.ndarray, targets: dict[str, np.ndarray], rows: slice) -> "Measured":
        """Copy these rows of a replica's tables. `targets` are those of its pack."""
        places = Place(*schedule[rows].T)
        measures = tf.nest.map_structure(lambda table: np.asarray(table)[rows], tables)
        targets = {name: targets[name][places.index_in_pack] for name in measures.predictions}
        for name, values in measures.predictions.items():  # The graph may have been given longer rows.
            measures.predictions[name] = values[tuple(map(slice, targets[name].shape[: values.ndim - 1]))]
        return cls(places, measures, targets)


class Measurer:
    def __init__(self, scorer: Scorer, loader: Loader, scored_pass: int) -> None:
        """`scored_pass` is the pass whose results count, or -1 if the model's own code measures."""
        self._scorer, self._scored_pass = scorer, scored_pass
        self._heads = loader.format.heads if scored_pass >= 0 else {}
        sizes = predictions_per_micro_batch(loader) if self._heads else {}
        summers = {name: DeviceSums(self._heads[name], scorer.from_keras(name)) for name in sizes}
        self._summed = {name: summer for name, summer in summers.items() if summer.suits(sizes[name])}
        self.predicted = [name for name in sizes if name not in self._summed]

    def zeros(self, batch: Batch, leading: list[tf.Tensor]) -> Measures:
        def predictions(name: str) -> tf.Tensor:
            head, label_shape = self._heads[name], tf.unstack(tf.shape(batch.targets[name]))
            return tf.zeros([*leading, *label_shape[: 1 + len(head.positions)], head.units])

        sums = {
            name: {key: tf.zeros([*leading, *shape], tf.float64) for key, shape in summer.shapes.items()}
            for name, summer in self._summed.items()
        }
        head_losses = {name: tf.zeros(leading) for name in self._heads}
        return Measures(tf.zeros(leading), head_losses, {name: predictions(name) for name in self.predicted}, sums)

    def measure(self, batch: Batch, result: Result | None) -> Measures:
        if result is None:
            return self.zeros(batch, [])
        head_losses = {name: result.head_losses.get(name, tf.zeros(())) for name in self._heads}
        predictions = {name: result.predictions[name] for name in self.predicted}
        sums = {name: summer(batch.targets[name], result.predictions[name]) for name, summer in self._summed.items()}
        return Measures(result.loss, head_losses, predictions, sums)

    def add(self, sums: MetricSums, replicas: Sequence[Measured], applied: np.ndarray) -> None:
        """Count the results into `sums`. `applied` tells for each row whether its step was applied."""
        if self._scored_pass < 0:
            return
        for (places, measures, targets), of_applied_step in _in_order([(replica, applied) for replica in replicas]):
            counted = of_applied_step & (places.last_update > 0) & (places.pass_index == self._scored_pass)
            head_losses = {name: (losses * places.batch_size)[counted] for name, losses in measures.head_losses.items()}
            losses = (measures.loss * places.batch_size)[counted]
            self._scorer.add_losses(sums, places.size[counted], losses, head_losses)
            for name, predictions in measures.predictions.items():
                self._scorer.add_predictions(sums, name, targets[name][counted], predictions[counted])
            for name, parts in measures.sums.items():
                self._scorer.add_sums(sums, name, {key: rows[counted] for key, rows in parts.items()})


def filled_up(measures: Measures, examples: tf.Tensor) -> Measures:
    """Pad the predictions to `examples` rows, the size of the pack's largest micro-batch."""

    def filled(values: tf.Tensor) -> tf.Tensor:
        padding = [[0, examples - tf.shape(values)[0]], *[[0, 0]] * (values.shape.rank - 1)]
        return tf.pad(values, padding, constant_values=MASKED)

    return measures._replace(predictions={name: filled(values) for name, values in measures.predictions.items()})


def _in_order(replicas: list[T]) -> Iterator[T]:
    """Yield by row, then by replica, so that no bit of a sum depends on where the calls ended."""
    arrays = [tf.nest.flatten(replica) for replica in replicas]
    if len(replicas) == 1:
        yield replicas[0]
    elif len({tuple(array.shape for array in leaves) for leaves in arrays}) == 1:
        interleaved = [np.stack(alike, 1).reshape(-1, *alike[0].shape[1:]) for alike in zip(*arrays, strict=True)]
        yield tf.nest.pack_sequence_as(replicas[0], interleaved)
    else:
        for row in range(len(arrays[0][0])):
            for leaves in arrays:
                yield tf.nest.pack_sequence_as(replicas[0], [array[row : row + 1] for array in leaves])
