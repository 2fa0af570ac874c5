"""Whether a metric means the same in several runs, judged by their metrics.json."""

from collections.abc import Sequence
from typing import Any

from tapetrain.metrics.meanings import settings_that_shape

Metrics = dict[str, Any]
FALLBACKS = ("roc_auc", "accuracy", "rmse", "mae")


def difference(runs: Sequence[Metrics], metric: str) -> str | None:
    """What keeps the runs from being ranked by this metric. Runs that record no settings are taken on trust."""
    known = [metrics for metrics in runs if "settings" in metrics and metric in metrics["final"]]
    split = {"val": "validation", "test": "test"}.get(metric.partition("_")[0], "train")
    if _vary([_examples(metrics, split) for metrics in known]):
        return f"they measured it on different {split} data"
    heads = [metrics["heads"] for metrics in known if "heads" in metrics]
    for name in settings_that_shape(metric):
        if len(heads) == len(known) and name in ("task", "loss", "positive_label"):  # What these settings came to.
            values = [{head: facts[name] for head, facts in of_run.items()} for of_run in heads]
        else:
            values = [metrics["settings"].get(name) for metrics in known]
        if _vary([None if value in ("0.0", "{}") else value for value in values]):
            return f"they differ in {name}"
    return None


def alternative(runs: Sequence[Metrics], prefix: str) -> str | None:
    """A metric with this prefix that all runs have, and that means the same in each."""
    scored = [metrics for metrics in runs if metrics["final"]]
    shared = [name for name in scored[0]["final"] if all(name in metrics["final"] for metrics in scored)]
    of_split = [
        name for name in shared if name.startswith(prefix) and (prefix or not name.startswith(("val_", "test_")))
    ]
    candidates = (name for ending in FALLBACKS for name in of_split if f"_{name}".endswith(f"_{ending}"))
    return next((name for name in candidates if not difference(runs, name)), None)


def _examples(metrics: Metrics, split: str) -> Any:
    """What identifies a split's examples. Older runs tell their holdout only by its fraction and the seed."""
    settings = metrics["settings"]
    fraction = float(settings.get("validation_split", 0)) if split == "validation" else 0
    seed = fraction and "heads" not in metrics and settings.get("seed")
    return metrics["fingerprints"].get(split), fraction, seed, settings.get("horizon", "0")


def _vary(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)
