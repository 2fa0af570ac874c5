"""Score a model and the baselines on the same examples, and tell whether the model's lead is more than noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base.heads import Head

MODEL = "model"
BLOCKS = 20
_RARE = 0.4  # A class is rare below this part of an equal share.
_MOST_RANKED = 64  # Classes for which the ranking is measured.
_MOST_OWN_SCALES = 32  # More targets than this are taken to be of one kind, as pixels are.
_MOST_RAISED = 0.01  # Even beyond noise, a smaller gain in the squared error is none to speak of.


class Score(NamedTuple):
    """A score for which higher is better, and each label's part in its chance error."""

    value: float
    influence: np.ndarray


class Lead(NamedTuple):
    size: float
    margin: float  # What chance could explain.

    @property
    def is_clear(self) -> bool:
        return self.size > self.margin

    @property
    def is_clearly_behind(self) -> bool:
        return -self.size > self.margin


@dataclass(frozen=True)
class Scorecard:
    """One head on one split. The first baseline is the constant."""

    head: Head
    examples: int
    titles: dict[str, str]  # By baseline.
    figures: dict[str, dict[str, float | None]]  # Of the model and of each baseline.
    measure: str  # The figure that decides.
    best: str  # The best baseline by that measure.
    leads: dict[str, Lead]  # Over each baseline.
    noise: float  # The standard error of the model's own figure. For a regression, as a share of it.
    ranks_above_chance: bool = False  # Whether a classifier's ranking is clearly better than chance.
    errors: tuple[float, ...] = ()  # A regression's squared error for each target.
    unlearned: tuple[int, ...] = ()  # Its targets that do no better than their mean.
    inflation: tuple[int, float, float] | None = None  # The most overstated class, its mean probability and its share.
    # Of a forecast's first target: the RMSE of the model and of each baseline at each step ahead.
    by_step: dict[str, np.ndarray] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        is_better = self.leads[self.best].is_clear and next(iter(self.leads.values())).is_clear
        return {
            "examples": self.examples,
            "measure": self.measure,
            "best": self.best,
            "model_is_better": is_better,
            "scores": self.figures,
        }


def scorecard_of(
    head: Head,
    targets: np.ndarray,
    predictions: Mapping[str, np.ndarray],
    titles: dict[str, str],
    examples: np.ndarray,
    blocks: np.ndarray | None,
) -> Scorecard:
    """Score the predictions. Each array has a row for each label.

    Labels of one block may be correlated. With no `blocks`, those of neighbouring examples are taken to be.
    """
    blocks = _stretches(head, targets, examples) if blocks is None else np.unique(blocks, return_inverse=True)[1]
    noise = _Noise(blocks % BLOCKS)
    judge = _of_classes if head.classifies else _of_quantities
    with np.errstate(all="ignore"):
        return judge(head, targets, predictions, noise, titles, len(np.unique(examples)))


def _stretches(head: Head, targets: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """Cut the examples into consecutive blocks, class by class, since a file may be sorted by class."""
    places = np.unique(examples, return_inverse=True)[1]
    if head.task not in ("binary", "multiclass") or head.positions:
        return places * BLOCKS // (places.max() + 1)
    return stretches_by_class(_classes(head, targets))


def stretches_by_class(classes: np.ndarray) -> np.ndarray:
    order, counts = np.argsort(classes, kind="stable"), np.bincount(classes)
    within = np.empty(len(classes), np.int64)
    within[order] = np.arange(len(classes)) - (np.cumsum(counts) - counts)[classes[order]]
    return (within * BLOCKS + classes % BLOCKS) // counts[classes]


class _Noise:
    def __init__(self, blocks: np.ndarray) -> None:
        from scipy.special import stdtrit  # Late, since it is slow to import.

        self._blocks, self._count = blocks, len(np.unique(blocks))
        self._students_t = float(stdtrit(self._count - 1, 0.975)) if self._count > 1 else math.inf

    def error(self, influence: np.ndarray) -> float:
        """The standard error between blocks. Few blocks may agree by luck, so it is at least that between labels."""
        between = np.sum(np.square(np.bincount(self._blocks, influence))) * self._count / max(self._count - 1, 1)
        return math.sqrt(max(between, np.sum(np.square(influence))))

    def lead(self, ours: Score, theirs: Score, least_error: float = 0.0) -> Lead:
        error = max(self.error(ours.influence - theirs.influence), least_error, 1e-12)
        return Lead(ours.value - theirs.value, self._students_t * error)


def _mean(values: np.ndarray) -> Score:
    return Score(float(values.mean()), (values - values.mean()) / len(values))


def _logarithm(score: Score) -> Score:
    """The same score for the logarithm of an error, given the score for the error itself."""
    error = max(-score.value, 1e-30)
    return Score(-float(np.log(error)), score.influence / error)


def _of_quantities(
    head: Head,
    targets: np.ndarray,
    predictions: Mapping[str, np.ndarray],
    noise: _Noise,
    titles: dict[str, str],
    examples: int,
) -> Scorecard:
    squares, figures = {}, {}
    for name, values in predictions.items():
        misses = values.astype(np.float64) - targets
        figures[name] = _finite({"rmse": np.sqrt(np.mean(misses**2)), "mae": np.abs(misses).mean()})
        squares[name] = misses**2 if head.units <= _MOST_OWN_SCALES else np.mean(misses**2, axis=1, keepdims=True)
    errors = {name: values.mean(axis=0) for name, values in squares.items()}
    constant = next(iter(titles))
    # Each target is measured against the best baseline's error for it, so that none counts for more by its units.
    scales = np.maximum(np.min([errors[name] for name in titles], axis=0), 1e-6 * errors[constant])
    factors = np.divide(1, scales * len(scales), out=np.zeros(len(scales)), where=scales > 0)
    scores = {name: _mean(-values @ factors) for name, values in squares.items()}
    # Errors are compared by their ratio, which is far steadier than their difference where series differ in size.
    leads = {name: noise.lead(_logarithm(scores[MODEL]), _logarithm(scores[name]), _MOST_RAISED / 2) for name in titles}
    best = max(titles, key=lambda name: scores[name].value)
    unlearned = np.flatnonzero((errors[MODEL] >= errors[constant]) & (errors[constant] > 0)).tolist()
    own_noise = noise.error(scores[MODEL].influence) / max(-scores[MODEL].value, 1e-30)
    return Scorecard(
        head,
        examples,
        titles,
        figures,
        "rmse",
        best,
        leads,
        own_noise,
        errors=tuple(errors[MODEL].tolist()),
        unlearned=tuple(unlearned) if len(scales) > 1 else (),
    )


def _of_classes(
    head: Head,
    targets: np.ndarray,
    predictions: Mapping[str, np.ndarray],
    noise: _Noise,
    titles: dict[str, str],
    examples: int,
) -> Scorecard:
    truth = np.arange(head.units) == _classes(head, targets)[:, None] if head.task == "multiclass" else targets > 0.5
    shares = truth.mean(axis=0)
    scores = {name: _class_scores(head, truth, values) for name, values in predictions.items()}
    figures = {name: _finite({key: score.value for key, score in found.items()}) for name, found in scores.items()}
    for name in predictions.keys() - ({MODEL} if head.raw else set()):
        misses = np.square(predictions[name] - truth)
        figures[name] |= _finite({"brier": misses.sum(axis=1).mean() if head.task == "multiclass" else misses.mean()})
    present = shares[shares > 0] if head.task == "multiclass" else np.array([shares.mean(), 1 - shares.mean()])
    measure = "accuracy"
    if 0 < present.min() * len(present) < _RARE:
        measure = "roc_auc" if "roc_auc" in scores[MODEL] else "mean_recall"
    constant, chance = next(iter(titles)), _chance_errors(truth, head)

    def lead(name: str, measure: str) -> Lead:
        return noise.lead(scores[MODEL][measure], scores[name][measure], chance[measure] * (name == constant))

    leads = {name: lead(name, measure) for name in titles}
    # Where the classes' shares have shifted since training, even a coin is more accurate than the old commonest class.
    if measure == "accuracy" and not lead(constant, "mean_recall").is_clear:
        leads[constant] = Lead(leads[constant].size, max(leads[constant]))
    means = predictions[MODEL].mean(axis=0)
    if head.task == "binary":
        means, shares = np.append(1 - means, means), np.append(1 - shares, shares)
    most = int(np.argmax(np.where(shares > 0, means / shares, 0)))
    return Scorecard(
        head,
        examples,
        titles,
        figures,
        measure,
        best=max(titles, key=lambda name: scores[name][measure].value),
        leads=leads,
        noise=max(noise.error(scores[MODEL][measure].influence), chance[measure] / 2),
        ranks_above_chance="roc_auc" in scores[MODEL] and lead(constant, "roc_auc").is_clear,
        inflation=None if head.raw else (most, float(means[most]), float(shares[most])),
    )


def _classes(head: Head, targets: np.ndarray) -> np.ndarray:
    if head.task == "binary":
        return (targets[:, 0] > 0.5).astype(np.int64)
    return targets.astype(np.int64) if head.indexed else targets.argmax(axis=1)


def _class_scores(head: Head, truth: np.ndarray, probabilities: np.ndarray) -> dict[str, Score]:
    """The mean recall and the ROC AUC are means over the classes that occur."""
    if head.task == "multiclass":
        classes = truth.argmax(axis=1)
        hits = probabilities.argmax(axis=1) == classes
        scores = {"accuracy": _mean(hits * 1.0), "mean_recall": _mean_by_class(hits, classes)}
    else:
        hits = (probabilities > 0.5) == truth
        recalls = [_mean_by_class(*pair) for pair in zip(hits.T, truth.T.astype(np.int64), strict=True)]
        scores = {"accuracy": _mean(hits.mean(axis=1)), "mean_recall": _average(recalls)}
    columns = np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0))
    if 0 < len(columns) <= _MOST_RANKED:
        scores["roc_auc"] = _average([_ranking(probabilities[:, column], truth[:, column]) for column in columns])
    return scores


def _mean_by_class(values: np.ndarray, classes: np.ndarray) -> Score:
    counts = np.bincount(classes)
    means, present = np.bincount(classes, values) / np.maximum(counts, 1), np.count_nonzero(counts)
    return Score(float(means.sum() / present), (values - means[classes]) / (counts[classes] * present))


def _ranking(scores: np.ndarray, positive: np.ndarray) -> Score:
    """The ROC AUC, with DeLong's influences: for each label, the share of the other class that it is rightly beyond."""
    places = np.empty(len(scores))
    for side in (positive, ~positive):
        others = np.sort(scores[~side])
        below = sum(np.searchsorted(others, scores[side], way) for way in ("left", "right")) / (2 * len(others))
        places[side] = below if side is positive else 1 - below
    mean = _mean_by_class(places, positive.astype(np.int64))
    return Score(mean.value, 2 * mean.influence)


def _average(scores: list[Score]) -> Score:
    return Score(float(np.mean([score.value for score in scores])), np.mean([score.influence for score in scores], 0))


def _chance_errors(truth: np.ndarray, head: Head) -> dict[str, float]:
    """The standard errors of guessing. A class with one or two examples shows no spread of its own."""
    counts = truth.sum(axis=0)
    mixed = counts[(counts > 0) & (counts < len(truth))]
    sizes = counts[counts > 0] if head.task == "multiclass" else np.append(mixed, len(truth) - mixed)
    guess, classes = 1 / len(sizes) if head.task == "multiclass" else 0.5, max(len(sizes), 1)
    return {
        "accuracy": 0.0,
        "mean_recall": math.sqrt(np.sum(guess * (1 - guess) / sizes)) / classes,
        "roc_auc": math.sqrt(np.sum((len(truth) + 1) / (12.0 * mixed * (len(truth) - mixed)))) / max(len(mixed), 1),
    }


def _finite(figures: Mapping[str, Any]) -> dict[str, float | None]:
    return {name: float(value) if np.isfinite(value) else None for name, value in figures.items()}
