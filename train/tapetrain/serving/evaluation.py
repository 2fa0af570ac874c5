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
    model = load(version, manifest, with_masks=True)
    from tapetrain.serving.losses import LossSums  # Only now, as it imports TensorFlow.

    losses = LossSums(manifest.heads, manifest.losses)
    trained = [name for name in model.outputs if name not in manifest.other_outputs]
    scorer = LabelScorer(manifest.heads, trained, examples.labels, thresholds, strict=True)
    baselines = BaselineScorer(manifest.heads, kinds.read(version), examples)
    with closing(batches_of_answers(model, manifest, examples, settings.batch_size)) as batches:
        for answer in chain.from_iterable(batches):
            scorer.add(answer)
            losses.add(answer)
            baselines.add(answer)
    values = losses.values(name_heads=len(trained) > 1) | scorer.values()
    scorecards = baselines.scorecards()
    if as_json:
        by_head = {name: scorecard.as_json() for name, scorecard in scorecards.items()}
        print(json.dumps(values | ({"baselines": by_head} if by_head else {}), indent=2))
    else:
        title = f"Scored {console.counted(len(examples), 'example')} of {path}{describe_thresholds(thresholds)}"
        console.table(title, {name: _figure(value) for name, value in values.items()})
        for name, scorecard in scorecards.items():
            subject = verdict.subject_of(name, len(manifest.heads))
            console.table(f"{subject} beside the baselines", verdict.rows(scorecard))
            console.say(verdict.judge(scorecard, subject, "scored").headline)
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
