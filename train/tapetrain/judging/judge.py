"""Score the trained model beside the baselines, and find an example that it cannot score."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapetrain.base.inputs import Batch
from tapetrain.base.peers import ALONE, Peers
from tapetrain.base.runtime import tf
from tapetrain.baselines import comparing
from tapetrain.baselines.kinds import Baselines
from tapetrain.baselines.scorecard import Scorecard
from tapetrain.data import sample
from tapetrain.data.examples import Examples
from tapetrain.data.holdout.assignment import from_text
from tapetrain.data.per_row import PerRow
from tapetrain.data.prepared import Data
from tapetrain.data.series import read_groups
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.kernels import cudnn
from tapetrain.program.served_model import ServedModel

Scorecards = dict[str, dict[str, Scorecard]]  # By split and by head.
Answers = dict[str, tuple[np.ndarray, np.ndarray]]  # By head: the predictions, and which of them count.
_MOST_TRAINING_EXAMPLES = 2000


@dataclass
class Judge:
    served: ServedModel
    data: Data
    format: BatchFormat
    batch_size: int

    @property
    def peers(self) -> Peers:
        return self.data.peers

    def scorecards(self, baselines: Baselines, split: str) -> dict[str, Scorecard]:
        heads, examples = {name: self.served.heads[name].head for name in baselines}, self.data.splits[split]
        if not heads:
            return {}
        most = min(comparing.most_examples(examples, heads), _MOST_TRAINING_EXAMPLES if split == "train" else 2**31)
        parts: dict[str, list[sample.Arrays]] = {name: [] for name in heads}
        for numbers, batch, answers in self.answered(examples, most):
            for name, head in heads.items():
                labelled = numbers, batch.inputs, batch.targets[name]
                parts[name].append(comparing.entries(head, baselines[name], *labelled, *answers[name]))
        blocks, found = self._blocks(examples), {}
        for name, head in heads.items():
            entries = sample.joined(parts[name], examples, self.peers)
            if scorecard := comparing.scorecard(head, baselines[name], entries, blocks):
                found[name] = scorecard
        return found

    def where_not_finite(self, split: str) -> str | None:
        """Name the first example on this host with an infinite input, or an output that is not finite."""
        examples = self.data.splits[split]
        for start in range(0, len(examples), step := 2**16):
            numbers = np.arange(start, min(start + step, len(examples)))
            for some, batch, answers in self.answers_for(examples, numbers):
                values = [predictions.reshape(len(some), -1) for predictions, _ in answers.values()]
                infinite = [np.isinf(x).reshape(len(some), -1) for x in batch.inputs.values() if x.dtype.kind == "f"]
                is_bad = np.hstack([np.zeros((len(some), 1), bool), *infinite, *(~np.isfinite(x) for x in values)])
                if len(bad := np.flatnonzero(is_bad.any(axis=1))):
                    return _describe(examples, batch, int(bad[0]), int(examples.rows(some)[bad[0]]))
        return None

    def answered(self, examples: Examples, most: int) -> Iterator[tuple[np.ndarray, Batch, Answers]]:
        """The model's answers for a sample of the examples, batch by batch, with their numbers."""
        if rows := self.served.network.rows:  # A stateful model needs whole batches, in their order.
            return self.answers_for(examples, np.arange(min(len(examples), max(most // rows, 1) * rows)))
        return self.answers_for(examples, sample.sampled(examples, most))

    def answers_for(self, examples: Examples, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, Batch, Answers]]:
        network = self.served.network
        size = network.rows or self._batch_size(examples)
        with network.keeping_states(), cudnn.with_any_mask():
            for some, batch in sample.batches(examples, self.format, numbers, size):
                yield some, batch, self.answers(batch)

    def answers(self, batch: Batch) -> Answers:
        (outputs, masks), answers = self._run(batch.inputs), {}
        has_weight = batch.weights.reshape(len(batch.weights), -1).any(axis=1)
        for name, output in self.served.heads.items():
            if output.head.task != "other":
                predictions = output.predictions(outputs[name]).numpy()
                counted = np.broadcast_to(has_weight, predictions.shape[-2::-1]).T
                answers[name] = predictions, counted & masks[name].numpy() if name in masks else counted
        return answers

    def _batch_size(self, examples: Examples) -> int:
        """How many examples to run at once. Small ones go in larger batches than in training, to save calls."""
        example_bytes = examples.example_bytes + 4 * self.served.network.output_size
        return max(self.batch_size, min(2**16 // example_bytes, 1024))

    @cached_property
    def _run(self) -> Callable[[dict[str, np.ndarray]], tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]]:
        """Gives the outputs and their masks. Only masks need a trace of their own."""
        network, heads = self.served.network, self.served.heads
        if not any(output.head.positions for output in heads.values()):
            return lambda inputs: (network.by_head(network.infer(inputs)), {})

        @tf.function(autograph=False)
        def with_masks(inputs: dict[str, tf.Tensor]) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
            outputs = network(inputs, training=False)
            masks = {name: head.models_mask(outputs[name]) for name, head in heads.items()}
            return outputs, {name: mask for name, mask in masks.items() if mask is not None}

        return with_masks.get_concrete_function(network.signature)

    def _blocks(self, examples: Examples) -> np.ndarray | None:
        """For each example, the id of its correlated group. None if no groups are known."""
        if examples.held_out and (holdout := self.data.findings.holdout):
            return from_text(holdout.blocks)
        if examples.groups and not examples.windowed:
            per_row = PerRow(len(examples.groups), self.peers if examples.shards else ALONE)
            return read_groups(examples.groups, per_row)[examples.rows(np.arange(len(examples)))]
        return None


def _describe(examples: Examples, batch: Batch, place: int, row: int) -> str:
    for name, values in batch.inputs.items():
        if values.dtype.kind == "f" and len(bad := np.argwhere(~np.isfinite(values[place : place + 1]))):
            found = "NaN" if np.isnan(values[place]).any() else "an infinite value"
            return f"{examples.inputs[name].locate(row, *bad[0, 1:2].tolist())} holds {found}"
    return f"The model's output is not finite for {examples.columns[0].locate(row).replace('Row', 'row', 1)}"
