"""The built-in metrics of one head, from counts and sums whose size does not depend on the data's."""

import math
import re
from collections.abc import Mapping

import numpy as np

from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head

Sums = dict[str, np.ndarray]  # Of one head.
HIGHER_IS_BETTER = {
    **dict.fromkeys(("accuracy", "precision", "recall", "f1", "roc_auc", "pr_auc", "tp", "tn"), True),
    **dict.fromkeys(("loss", "fp", "fn", "mae", "rmse", "brier"), False),
}
_FALLING_WORDS = {
    *("loss", "error", "errors", "err", "mse", "rmse", "mae", "mape", "smape", "msle", "entropy", "crossentropy"),
    *("distance", "divergence", "hinge", "perplexity"),
}
_RISING_WORDS = {
    *("score", "accuracy", "acc", "auc", "f1", "iou", "dice", "precision", "recall", "r2", "correlation", "corr"),
    "similarity",
}
DEFAULTS: dict[str, tuple[str, ...]] = {
    "binary": ("accuracy", "precision", "recall", "roc_auc", "pr_auc", "tp", "fp", "tn", "fn"),
    "multilabel": ("accuracy", "precision", "recall", "roc_auc", "pr_auc"),
    "multiclass": ("accuracy",),
    "regression": ("mae", "rmse"),
    "other": (),
}
AVAILABLE = DEFAULTS | {
    **dict.fromkeys(("binary", "multilabel"), (*DEFAULTS["binary"], "f1", "brier")),
    "multiclass": ("accuracy", "precision", "recall", "f1", "brier"),
}
MOST_CLASSES_CONFUSED = 512
# Scores are binned by their logit, so that probabilities near 0 and 1, where rare labels live, stay apart.
LOGIT_LIMIT, SCORE_BINS = 24.0, 2**15
# Scores may lie closer together than that. So they are also counted in bins this many times as fine, which wrap round.
FINER = 512
CONFIDENCE_BINS = 10
# Residuals are binned by asinh, which keeps 3% resolution from 1e-9 up.
RESIDUAL_UNIT, RESIDUAL_BINS_PER_E, RESIDUAL_BINS = 1e-9, 32, 4096
_MIDDLES = 1 / (1 + np.exp(LOGIT_LIMIT * (1 - (2 * np.arange(SCORE_BINS) + 1) / SCORE_BINS)))  # Each bin's probability.


def direction_by_name(name: str) -> bool | None:
    """Guess from the words of a metric's name whether higher is better. None if no word tells."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()))
    return False if words & _FALLING_WORDS else True if words & _RISING_WORDS else None


def monitor_direction(monitor: str | None, mode: str, known: bool | None) -> bool | None:
    """Whether a higher value of the monitor is better. `mode` is monitor_mode, which overrides what is `known`."""
    if monitor and mode == "auto" and known is None:
        raise InputError(f"monitor is {monitor!r}, and its name does not say which way is better. Set monitor_mode.")
    return known if mode == "auto" else mode == "max"


def named_for(head: str, tasks: Mapping[str, str], named: tuple, shared: bool) -> tuple:
    """Check the setting `metrics` for one head. From a list that all heads share, drop what is meant for the others."""
    available = AVAILABLE[tasks[head]]
    if shared:  # The launcher may not know another head's task.
        of_any_head = {metric for task in tasks.values() for metric in AVAILABLE.get(task, HIGHER_IS_BETTER)}
        named = tuple(metric for metric in named if metric in available or metric not in of_any_head)
    for name in ("accuracy" if metric == "acc" else metric for metric in named):
        if available and name in HIGHER_IS_BETTER and name not in (*available, "loss"):
            raise InputError(
                f"metrics names {name!r}, but {head!r} is {tasks[head]}, which has {some(available)} "
                "and Keras's metrics."
            )
    return named


def empty_sums(head: Head) -> Sums:
    """The sums of no examples. Those of different examples add up, entry by entry."""
    if head.task == "regression":
        # moments: the count, and the sums of |residual|, residual squared, target and target squared.
        return {"moments": np.zeros(5), "residuals": np.zeros(RESIDUAL_BINS, np.int64)}
    if head.task != "multiclass":
        # outcomes: per column, [actual, predicted]. scores: per actual value, a histogram.
        histograms = {name: np.zeros((2, SCORE_BINS), np.int64) for name in ("scores", "fine_scores")}
        return {"outcomes": np.zeros((head.units, 2, 2), np.int64), **histograms}
    sums: dict[str, np.ndarray] = {name: np.zeros(head.units, np.int64) for name in ("hits", "actual", "predicted")}
    # confidence: for wrong and for right answers, a histogram of the highest probability.
    sums |= {"confidence": np.zeros((2, 10 * CONFIDENCE_BINS), np.int64), "squared_misses": np.zeros(())}
    if head.units <= MOST_CLASSES_CONFUSED:
        sums["confusion"] = np.zeros((head.units, head.units), np.int64)  # [actual, predicted]
    return sums


def add_in_order(total: np.ndarray, rows: np.ndarray) -> None:
    """Add rows one by one, so that no bit of the total depends on how they were grouped into calls."""
    total[...] = np.add.accumulate(np.concatenate([total[None], rows]))[-1]


def add(sums: Sums, head: Head, targets: np.ndarray, predictions: np.ndarray) -> None:
    """Count predictions of the shape (labels, units)."""
    if head.task == "regression":
        target = targets.astype(np.float64).ravel()
        residual = predictions.ravel() - target
        add_in_order(
            sums["moments"], np.stack([np.ones_like(target), abs(residual), residual**2, target, target**2], 1)
        )
        bins = np.arcsinh(residual / RESIDUAL_UNIT) * RESIDUAL_BINS_PER_E
        np.add.at(sums["residuals"], _binned(bins, RESIDUAL_BINS), 1)
    elif head.task == "multiclass":
        actual, predicted = targets if head.indexed else targets.argmax(axis=1), predictions.argmax(axis=1)
        for name, classes in (("hits", actual[actual == predicted]), ("actual", actual), ("predicted", predicted)):
            np.add.at(sums[name], classes, 1)
        rows, bins = np.arange(len(actual)), sums["confidence"].shape[1]
        places = _binned((predictions[rows, predicted] - 0.5) * bins, bins)
        np.add.at(sums["confidence"].reshape(-1), (actual == predicted) * bins + places, 1)
        squares = np.einsum("ij,ij->i", predictions, predictions, dtype=np.float64)
        add_in_order(sums["squared_misses"], squares - 2.0 * predictions[rows, actual] + 1)
        if "confusion" in sums:
            np.add.at(sums["confusion"].reshape(-1), actual * head.units + predicted, 1)
    else:
        actual = targets.astype(np.int64)
        np.add.at(
            sums["outcomes"].reshape(-1), (np.arange(head.units) * 4 + actual * 2 + (predictions > 0.5)).ravel(), 1
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            logits = np.log(predictions / (1 - predictions.astype(np.float64)))
        fine = _binned(logits * (FINER * SCORE_BINS / 2 / LOGIT_LIMIT), FINER * SCORE_BINS)
        for name, bins in (("scores", fine // FINER), ("fine_scores", fine % SCORE_BINS)):
            np.add.at(sums[name].reshape(-1), (actual * SCORE_BINS + bins).ravel(), 1)


def _binned(around_zero: np.ndarray, bins: int) -> np.ndarray:
    return np.fmin(np.fmax(around_zero + bins / 2, 0), bins - 1).astype(np.int64)  # fmax sends NaN to bin 0.


def values(sums: Sums, head: Head) -> dict[str, float]:
    if head.task == "regression":
        count, absolute, squared = sums["moments"][:3]
        return {"mae": _ratio(absolute, count), "rmse": math.sqrt(_ratio(squared, count))}
    if head.task == "multiclass":
        hits, seen = sums["hits"], sums["actual"] + sums["predicted"] > 0
        macro = {
            name: _ratio((hits / np.maximum(sums[total], 1)).sum(), seen.sum())
            for name, total in (("precision", "predicted"), ("recall", "actual"))
        }
        f1 = _ratio((2 * hits / np.maximum(sums["actual"] + sums["predicted"], 1)).sum(), seen.sum())
        brier = _ratio(float(sums["squared_misses"]), sums["confidence"].sum())
        return {"accuracy": _ratio(hits.sum(), sums["actual"].sum()), **macro, "f1": f1, "brier": brier}
    (tn, fp), (fn, tp) = sums["outcomes"].sum(axis=0).tolist()
    _, false, true = curve(sums)
    return {
        "accuracy": _ratio(tp + tn, tp + tn + fp + fn),
        "precision": tp / max(tp + fp, 1),
        "recall": tp / max(tp + fn, 1),
        "f1": 2 * tp / max(2 * tp + fp + fn, 1),
        "roc_auc": _ratio(np.trapezoid(np.append(0, true), np.append(0, false)), float(tp + fn) * (fp + tn)),
        "pr_auc": _ratio(np.sum(np.diff(true, prepend=0) * true / (true + false)), tp + fn),  # Average precision.
        # No matrix product: OpenBLAS's threads would spin after it, and slow the next epoch.
        "brier": _ratio(np.sum(sums["scores"] * [_MIDDLES**2, (1 - _MIDDLES) ** 2]), sums["scores"].sum()),
        **{"tp": tp, "fp": fp, "tn": tn, "fn": fn},
    }


def curve(sums: Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Falling thresholds, with the false and the true positives at or above each."""
    places, counts = _finest_counts(sums["scores"], sums["fine_scores"].reshape(2, -1, FINER))
    falling = np.argsort(-places)
    false, true = np.cumsum(counts[:, falling], axis=1, dtype=np.float64)
    return 1 / (1 + np.exp(LOGIT_LIMIT * (1 - 2 * places[falling] / SCORE_BINS))), false, true


def _finest_counts(coarse: np.ndarray, fine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bins that are in use, and their counts. One that fills nearly all of its fine bins is cut into those."""
    turn = fine.shape[1]  # Coarse bins that lie this far apart share their fine bins.
    totals = coarse.sum(axis=0).reshape(-1, turn)
    alone = np.flatnonzero(
        (totals.max(axis=0) > 0.9 * totals.sum(axis=0)) & (fine.sum(axis=(0, 2)) == totals.sum(axis=0))
    )
    cut = totals.argmax(axis=0)[alone] * turn + alone
    whole = np.setdiff1d(np.flatnonzero(totals), cut)
    parts = fine[:, alone] * (coarse[:, cut] / np.maximum(fine[:, alone].sum(axis=2), 1))[..., None]
    places = np.append(whole, cut[:, None] + np.arange(FINER) / FINER)
    counts = np.hstack([coarse[:, whole], parts.reshape(2, -1)])
    return places[counts.any(axis=0)], counts[:, counts.any(axis=0)]


def reliability(sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    """For each tenth of the probabilities that is in use: their mean, and how often they came true."""
    counts = sums["confidence"] if "confidence" in sums else sums["scores"]
    middles = (np.arange(counts.shape[1]) + 0.5) / counts.shape[1] if "confidence" in sums else _MIDDLES
    tenths, totals = (middles * CONFIDENCE_BINS).astype(np.int64), counts.sum(axis=0)
    sizes, said, true = (np.bincount(tenths, values) for values in (totals, totals * middles, counts[1]))
    return said[sizes > 0] / sizes[sizes > 0], true[sizes > 0] / sizes[sizes > 0]


def residual_edges() -> np.ndarray:
    """The edges of the bins of sums["residuals"], which hold prediction minus target."""
    return np.sinh((np.arange(RESIDUAL_BINS + 1) - RESIDUAL_BINS / 2) / RESIDUAL_BINS_PER_E) * RESIDUAL_UNIT


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan
