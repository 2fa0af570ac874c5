"""Score several exported models on the same examples, and tell how much of a difference is noise."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from tapetrain.base import console
from tapetrain.base.channels import Channel
from tapetrain.base.errors import InputError
from tapetrain.baselines.scorecard import BLOCKS, stretches_by_class
from tapetrain.comparison.comparable import FALLBACKS
from tapetrain.data.examples import Examples
from tapetrain.data.holdout.new_examples import refuse_too_few
from tapetrain.data.holdout.survey import read_labels
from tapetrain.data.per_row import PerRow
from tapetrain.data.row_set import RowSet
from tapetrain.metrics.meanings import settings_that_shape
from tapetrain.metrics.scorer import Values
from tapetrain.serving.evaluation import Evaluation
from tapetrain.serving.labels import Threshold
from tapetrain.serving.manifest import Manifest
from tapetrain.settings import Settings


class Gap(NamedTuple):
    """Between a model's metric and the best model's."""

    behind: float | None
    margin: float | None  # What chance explains 19 times in 20.
    clearly_worse: bool


@dataclass(frozen=True)
class Scores:
    """One model's metrics."""

    values: Values
    without_each_block: list[Values]
    manifest: Manifest

    def gap_to(self, best: "Scores", metric: str) -> Gap:
        """The margin comes from a jackknife of the difference, which leaves out the same block for both models."""
        whole, *parts = self.estimates(metric) - best.estimates(metric)
        degrees = len(parts) - 1
        behind, margin = abs(whole), stdtrit(degrees, 0.975) * math.sqrt(degrees * np.var(parts))
        known = [float(it) if math.isfinite(it) else None for it in (behind, margin)]
        return Gap(known[0], known[1], bool(behind > margin))

    def estimates(self, metric: str) -> np.ndarray:
        return np.array([values.get(metric) for values in (self.values, *self.without_each_block)], float)

    def meaning(self, metric: str) -> dict[str, Any]:
        """What must be alike for this metric to rank models, by the settings that decide it."""
        heads = self.manifest.heads
        facts = {
            "task": {name: head.task for name, head in heads.items()},
            "ignore_label": {name: head.ignored for name, head in heads.items()},
            "positive_label": self.manifest.positive_labels,
            "loss": self.manifest.losses,
        }
        return {name: facts[name] for name in settings_that_shape(metric) if name in facts}


def rescore(
    models: Mapping[str, Path], data: Channel, split: str | None, settings: Settings, threshold: Threshold
) -> tuple[dict[str, Scores], int]:
    """Give each model's scores on the examples that are new to all of them, and the number of those."""
    evaluations = {}
    for name, folder in models.items():
        with _blaming(name):
            # Only with every window are the models' windows sure to meet.
            evaluations[name] = Evaluation(folder, data, split, settings, threshold, stride=1)
    _check_same_question(evaluations)
    _scale_losses_alike([it.manifest for it in evaluations.values()])
    rows = {name: _label_rows(it.examples) for name, it in evaluations.items()}
    shared = reduce(np.intersect1d, (rows[name][it.new.flags(len(it.examples))] for name, it in evaluations.items()))
    total = max(map(len, rows.values()))
    if len(shared) < total:
        found = f"{total - len(shared):,} of the {total:,} examples in {data} are not new to every run"
        refuse_too_few(len(shared), total, found)
        console.warn(f"{found}, and are left out of all scores.")
    if unknown := [name for name, it in evaluations.items() if not it.trained]:
        console.warn(f"{console.some(unknown)} has no record of its training examples. Any in {data} flatter it.")
    scores, blocks = {}, None
    for name, evaluation in evaluations.items():
        kept = np.isin(rows[name], shared)
        examples = replace(evaluation.examples, subset=RowSet(np.packbits(kept, bitorder="little")))
        places = np.searchsorted(shared, rows[name][kept])  # Models may put the series of a file in other orders.
        if blocks is None:
            blocks = _blocks(evaluation, kept)[np.argsort(places)]
        with _blaming(name):
            scores[name] = _scored(evaluation, examples, blocks[places])
    return scores, len(shared)


def ranking_metric(scores: Mapping[str, Scores], by: str | None, monitored: list[str]) -> str:
    """`by`, or else the first that can rank the models among the metrics that they monitored and the usual ones."""
    first, *_ = scores.values()

    def obstacle(metric: str) -> str | None:
        if lacking := [name for name, it in scores.items() if it.values.get(metric) is None]:
            return f"{console.some(lacking)} has no value for it on this data"
        meanings = [it.meaning(metric) for it in scores.values()]
        differing = (name for name, value in meanings[0].items() if any(it[name] != value for it in meanings))
        return next((f"they differ in their {name}" for name in differing), None)

    # Several heads have none of the fallbacks, since only the user can say which head decides.
    wanted, *others = [by] if by else [*monitored, "loss", *FALLBACKS]
    if not (cause := obstacle(wanted)):
        return wanted
    reason = f"The runs cannot be ranked by {wanted}, since {cause}."
    if other := next((name for name in others if not obstacle(name)), None):
        console.warn(f"{reason} {other} compares.")
        return other
    raise InputError(f"{reason} --by takes {console.some(it for it in first.values if not obstacle(it)) or 'none'}.")


@contextmanager
def _blaming(run: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot score {run}. {error}") from None


def _check_same_question(evaluations: Mapping[str, Evaluation]) -> None:
    def question(it: Evaluation) -> str:
        labels, cut = console.some(sorted(column.key for column in it.examples.labels.values())), it.examples.cut
        return f"{labels} with horizon {cut.span - cut.window}" if cut else f"{labels} in {len(it.examples):,} rows"

    runs = {question(evaluation): name for name, evaluation in evaluations.items()}
    if len(runs) > 1:
        each = ", and ".join(f"{name} predicts {question}" for question, name in runs.items())
        raise InputError(f"The runs answer different questions: {each}. `tapetrain evaluate` scores each alone.")


def _scale_losses_alike(manifests: list[Manifest]) -> None:
    """A total loss measures each regression by its training labels' spread. Give all models the first one's."""
    scales = {name: loss.target_scale for name, loss in manifests[0].losses.items()}
    for manifest in manifests:
        manifest.losses = {name: replace(it, target_scale=scales.get(name)) for name, it in manifest.losses.items()}


def _label_rows(examples: Examples) -> np.ndarray:
    """For each example, the row of its first label. Windows of different lengths are matched by that."""
    numbers, cut = np.arange(len(examples)), examples.cut
    if not cut:
        return numbers
    return cut.series.rows(cut.runs.places(numbers) + cut.first_label)


def _blocks(evaluation: Evaluation, kept: np.ndarray) -> np.ndarray:
    """Cut the examples into blocks of neighbours, which may be alike. A file may be sorted by class, so cut each."""
    examples, classes = evaluation.examples, np.zeros(len(kept), np.uint64)
    heads = [evaluation.manifest.heads[name] for name in examples.labels]
    if not examples.cut and all(head.task in ("binary", "multiclass") and not head.positions for head in heads):
        classes = read_labels(examples, PerRow(len(examples)))
    return stretches_by_class(np.unique(classes[kept], return_inverse=True)[1]) % BLOCKS


def _scored(evaluation: Evaluation, examples: Examples, blocks: np.ndarray) -> Scores:
    tallies = {block: evaluation.tally() for block in np.unique(blocks)}
    for answer in evaluation.answers(examples):
        for block in np.unique(blocks[answer.rows]):
            tallies[block].add(answer.only(blocks[answer.rows] == block))

    def values(without: int | None) -> Values:
        total = evaluation.tally()
        for block in tallies.keys() - {without}:
            total.absorb(tallies[block])
        return total.values(warns=without is None)

    return Scores(values(None), [values(block) for block in tallies], evaluation.manifest)
