"""What the graph returns for each micro-batch: its losses, and what the metrics need of its predictions."""

from typing import NamedTuple

from tapetrain.base.heads import MASKED
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.packs import predictions_per_micro_batch
from tapetrain.metrics.device_sums import DeviceSums
from tapetrain.metrics.scorer import Scorer
from tapetrain.program.objective import Result


class Measures(NamedTuple):
    """A head has either its predictions or, if they are many, the sums that its metrics come from."""

    loss: tf.Tensor
    head_losses: dict[str, tf.Tensor]
    predictions: dict[str, tf.Tensor]
    sums: dict[str, dict[str, tf.Tensor]]


class Measurer:
    def __init__(self, scorer: Scorer, loader: Loader, scored_pass: int) -> None:
        """`scored_pass` is the pass whose results count, or -1 if the model's own code measures."""
        self._heads = loader.format.heads if scored_pass >= 0 else {}
        sizes = predictions_per_micro_batch(loader) if self._heads else {}
        summers = {name: DeviceSums(self._heads[name], scorer.from_keras(name)) for name in sizes}
        self._summed = {name: summer for name, summer in summers.items() if summer.suits(sizes[name])}
        self._predicted = [name for name in sizes if name not in self._summed]

    def zeros(self, batch: Batch, leading: list[tf.Tensor]) -> Measures:
        def predictions(name: str) -> tf.Tensor:
            head = self._heads[name]
            label_shape = tf.unstack(tf.shape(batch.targets[name]))
            return tf.zeros([*leading, *label_shape[: 1 + len(head.positions)], head.units])

        sums = {
            name: {key: tf.zeros([*leading, *shape], tf.float64) for key, shape in summer.shapes.items()}
            for name, summer in self._summed.items()
        }
        head_losses = {name: tf.zeros(leading) for name in self._heads}
        return Measures(tf.zeros(leading), head_losses, {name: predictions(name) for name in self._predicted}, sums)

    def measure(self, batch: Batch, result: Result | None) -> Measures:
        if result is None:
            return self.zeros(batch, [])
        head_losses = {name: result.head_losses.get(name, tf.zeros(())) for name in self._heads}
        predictions = {name: result.predictions[name] for name in self._predicted}
        sums = {name: summer(batch.targets[name], result.predictions[name]) for name, summer in self._summed.items()}
        return Measures(result.loss, head_losses, predictions, sums)


def filled_up(measures: Measures, examples: tf.Tensor) -> Measures:
    """Pad the predictions to `examples` rows, the size of the pack's largest micro-batch."""

    def filled(values: tf.Tensor) -> tf.Tensor:
        padding = [[0, examples - tf.shape(values)[0]], *[[0, 0]] * (values.shape.rank - 1)]
        return tf.pad(values, padding, constant_values=MASKED)

    return measures._replace(predictions={name: filled(values) for name, values in measures.predictions.items()})
