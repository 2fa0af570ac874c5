"""Score an exported model on labelled data, for `evaluate` and `compare --on`."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapetrain.base import console, gates
from tapetrain.base.channels import Channel
from tapetrain.base.errors import InputError
from tapetrain.baselines import kinds, verdict
from tapetrain.baselines.scorecard import Scorecard
from tapetrain.checkpoints import trained_file
from tapetrain.data.examples import Examples
from tapetrain.data.holdout.new_examples import NewExamples, find_new
from tapetrain.metrics.scorer import Values
from tapetrain.serving.answers import Answer, batches_of_answers, load
from tapetrain.serving.finding_arrays import find_data
from tapetrain.serving.labels import Threshold, Thresholds, choose_thresholds, describe_thresholds
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.scoring import BaselineScorer, LabelScorer
from tapetrain.settings import Settings

if TYPE_CHECKING:
    from tapetrain.serving.served import Served


class Tally:
    """The sums that an export's loss and metrics come from."""

    def __init__(self, manifest: Manifest, outputs: list[str], labelled: Collection[str], thresholds: Thresholds):
        from tapetrain.serving.losses import LossSums  # Late, since it imports TensorFlow.

        self.losses, self._names_heads = LossSums(manifest.heads, manifest.losses), len(outputs) > 1
        self.scorer = LabelScorer(manifest.heads, outputs, labelled, thresholds, strict=True)

    def add(self, answer: Answer) -> None:
        self.scorer.add(answer)
        self.losses.add(answer)

    def absorb(self, other: "Tally") -> None:
        self.scorer.absorb(other.scorer)
        self.losses.absorb(other.losses)

    def values(self, warns: bool = True) -> Values:
        return self.losses.values(self._names_heads, warns) | self.scorer.values()


class Evaluation:
    """An export, and labelled data that suits it. The model is loaded only when it is first needed."""

    def __init__(
        self,
        model_dir: Path,
        path: Channel,
        split: str | None,
        settings: Settings,
        threshold: Threshold,
        stride: int | None = None,
    ) -> None:
        """`stride` replaces the one that the model's windows had in training."""
        self.version, self._batch_size = find_version(model_dir), settings.batch_size
        self.manifest = manifest = Manifest.read(self.version)
        if not manifest.heads:
            raise InputError(
                f"The model in {self.version} has no head that the built-in metrics can score: it was trained without "
                "labels, or on labels that only its own loss reads. predict gives its outputs."
            )
        if stride and manifest.windows:
            manifest.windows = replace(manifest.windows, stride=stride)
        self.thresholds = choose_thresholds(threshold, manifest.heads, manifest.thresholds)
        self.trained, self.new = trained_file.read_from_export(self.version), NewExamples()
        trained = self.trained if settings.allow_overlap != "true" else None
        group_key = trained.group_key if trained else None
        self.examples, _ = find_data(path, manifest, split, settings, group_key=group_key, needs_labels=True)
        if group_key and not self.examples.groups:
            console.warn(f"{path} has no {group_key!r}, so examples of the groups that were trained on are scored too.")
        for name, ignored in self.examples.labels_for_gaps.items():
            head = manifest.heads[name]
            if head.ignored is None:  # Training had every label, and its loss cannot skip one.
                manifest.heads[name], manifest.losses = replace(head, ignored=ignored), {}
        if trained:
            self.new = find_new(self.examples, trained, trained.by_groups)

    @cached_property
    def _model(self) -> "Served":
        return load(self.version, self.manifest, with_masks=True)

    def tally(self) -> Tally:
        outputs = [name for name in self._model.outputs if name not in self.manifest.other_outputs]
        return Tally(self.manifest, outputs, self.examples.labels, self.thresholds)

    def answers(self, examples: Examples) -> Iterator[Answer]:
        with closing(batches_of_answers(self._model, self.manifest, examples, self._batch_size)) as batches:
            yield from chain.from_iterable(batches)

    def score(self) -> tuple[Values, dict[str, Scorecard]]:
        """The metrics on the examples that are new to the model, and each head beside its baselines."""
        if self.new.note:
            console.warn(f"{self.new.note}.")
        examples, tally = self.new.of(self.examples), self.tally()
        baselines = BaselineScorer(self.manifest.heads, kinds.read(self.version), examples)
        for answer in self.answers(examples):
            tally.add(answer)
            baselines.add(answer)
        return tally.values(), baselines.scorecards()

    def as_json(self, values: Values, scorecards: dict[str, Scorecard]) -> dict[str, Any]:
        others = {"left_out": self.new.left_out, "baselines": {name: it.as_json() for name, it in scorecards.items()}}
        return values | {name: value for name, value in others.items() if value}


def run(
    model_dir: Path, path: Channel, split: str | None, settings: Settings, threshold: Threshold, as_json: bool
) -> None:
    evaluation, may_overlap = Evaluation(model_dir, path, split, settings, threshold), settings.allow_overlap == "true"
    values, scorecards = evaluation.score()
    if as_json:
        print(json.dumps(evaluation.as_json(values, scorecards), indent=2))
    else:
        scored = console.counted(len(evaluation.examples) - evaluation.new.left_out, "example")
        title = f"Scored {scored} of {path}{describe_thresholds(evaluation.thresholds)}"
        title += " (may include training examples)" if may_overlap else ""
        console.table(title, {name: _figure(value) for name, value in values.items()})
        for name, scorecard in scorecards.items():
            subject = verdict.subject_of(name, len(evaluation.manifest.heads))
            console.table(f"{subject} beside the baselines", verdict.rows(scorecard))
            console.say(verdict.judge(scorecard, subject, "scored", may_overlap).headline)
    enforce(settings.all_gates, values)


def enforce(given: list[gates.Gate], values: Values) -> None:
    """Test the gates. A job's own serve here too: val_ and test_ both stand for the data that was scored."""
    without_split = [
        gate if gate.metric in values else replace(gate, metric=re.sub("^(val|test)_", "", gate.metric))
        for gate in given
    ]
    gates.check_measured(without_split, values)
    gates.enforce(gates.results(without_split, values))


def _figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
