"""One run of `evaluate`, from top to bottom."""

import json
import re
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

from tapetrain.base import console, gates
from tapetrain.base.channels import Channel
from tapetrain.base.errors import InputError
from tapetrain.baselines import kinds, verdict
from tapetrain.checkpoints import trained_file
from tapetrain.data.holdout.new_examples import NewExamples, find_new
from tapetrain.metrics.scorer import Values
from tapetrain.serving.answers import batches_of_answers, load
from tapetrain.serving.finding_arrays import find_data
from tapetrain.serving.labels import Threshold, choose_thresholds, describe_thresholds
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.scoring import BaselineScorer, LabelScorer
from tapetrain.settings import Settings


def run(
    model_dir: Path, path: Channel, split: str | None, settings: Settings, threshold: Threshold, as_json: bool
) -> None:
    version = find_version(model_dir)
    manifest = Manifest.read(version)
    if not manifest.heads:
        raise InputError(
            f"The model in {version} has no head that the built-in metrics can score: it was trained without labels, "
            "or on labels that only its own loss reads. predict gives its outputs."
        )
    thresholds = choose_thresholds(threshold, manifest.heads, manifest.thresholds)
    examples, _ = find_data(path, manifest, split, settings, needs_labels=True)
    for name, ignored in examples.labels_for_gaps.items():
        head = manifest.heads[name]
        if head.ignored is None:  # Training had every label, and its loss cannot skip one.
            manifest.heads[name], manifest.losses = replace(head, ignored=ignored), {}
    trained = trained_file.read_from_export(version)
    new, may_overlap = NewExamples(), settings.allow_overlap == "true"
    if trained and not may_overlap:
        new = find_new(replace(examples, groups=None), trained, by_groups=False)
    if new.note:
        console.warn(f"{new.note}.")
    examples = new.of(examples)
    model = load(version, manifest, with_masks=True)
    from tapetrain.serving.losses import LossSums  # Only now, as it imports TensorFlow.

    losses = LossSums(manifest.heads, manifest.losses)
    outputs = [name for name in model.outputs if name not in manifest.other_outputs]
    scorer = LabelScorer(manifest.heads, outputs, examples.labels, thresholds, strict=True)
    baselines = BaselineScorer(manifest.heads, kinds.read(version), examples)
    with closing(batches_of_answers(model, manifest, examples, settings.batch_size)) as batches:
        for answer in chain.from_iterable(batches):
            scorer.add(answer)
            losses.add(answer)
            baselines.add(answer)
    values = losses.values(name_heads=len(outputs) > 1) | scorer.values()
    scorecards = baselines.scorecards()
    if as_json:
        by_head = {name: scorecard.as_json() for name, scorecard in scorecards.items()}
        others = {"left_out": new.left_out, "baselines": by_head}
        print(json.dumps(values | {name: value for name, value in others.items() if value}, indent=2))
    else:
        title = f"Scored {console.counted(len(examples), 'example')} of {path}{describe_thresholds(thresholds)}"
        title += " (may include training examples)" if may_overlap else ""
        console.table(title, {name: _figure(value) for name, value in values.items()})
        for name, scorecard in scorecards.items():
            subject = verdict.subject_of(name, len(manifest.heads))
            console.table(f"{subject} beside the baselines", verdict.rows(scorecard))
            console.say(verdict.judge(scorecard, subject, "scored", may_overlap).headline)
    _enforce(settings.all_gates, values)


def _enforce(given: list[gates.Gate], values: Values) -> None:
    """Test the gates. A job's own serve here too: val_ and test_ both stand for the data that was scored."""
    without_split = [
        gate if gate.metric in values else replace(gate, metric=re.sub("^(val|test)_", "", gate.metric))
        for gate in given
    ]
    gates.check_measured(without_split, values)
    gates.enforce(gates.results(without_split, values))


def _figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
