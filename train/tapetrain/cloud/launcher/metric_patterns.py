"""The metric definitions with which SageMaker reads our log's `name=value;` pairs."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tapetrain.base.console import pair_name
from tapetrain.base.errors import InputError
from tapetrain.base.gates import how_to_measure
from tapetrain.base.model_places import BUILT_IN_MODELS
from tapetrain.base.names import PREFIXES
from tapetrain.metrics import scores
from tapetrain.settings import Settings

FINAL = "final_"  # Printed once, for the exported weights.
_MOST = 40
# Most wanted first, since a job has room for only so many.
_BUILT_IN = ("accuracy", "mae", "roc_auc", "pr_auc", "rmse", "precision", "recall", "tp", "fp", "tn", "fn")
_ON_REQUEST = {name for task, names in scores.AVAILABLE.items() for name in names if name not in scores.DEFAULTS[task]}


def definitions(settings: Settings, heads: Sequence[str], splits: Collection[str], read: Sequence[str]) -> list[dict]:
    """Define every metric that the job may have. Which it does have depends on the labels, which are not read here.

    `read` names those that a pipeline or a search depends on.
    """
    prefixes = [PREFIXES[split] for split in PREFIXES if split in splits]
    names = _names(heads, settings.per_head("task", heads), settings.per_head("metrics", heads))
    measured = [prefix + name for name in names for prefix in prefixes]
    watched = [name for name in (*read, *(gate.metric for gate in settings.all_gates), settings.monitor) if name]
    # A compiled model brings metrics of its own, which cannot be known from here.
    all_known = settings.model in BUILT_IN_MODELS or isinstance(settings.metrics, tuple)
    for name in watched:
        _check(name, measured, all_known)
    logged: list[str] = []
    for name in (*watched, *measured):
        logged += [FINAL + name] if name.startswith("test_") else [FINAL + name, name]
    return [{"Name": name, "Regex": _pattern(name)} for name in list(dict.fromkeys(logged))[:_MOST]]


def _pattern(name: str) -> str:
    """Match `name=value;` at the start of a line or after another pair, and so not in a label or a file's name."""
    # Not anchored as a whole: SageMaker does not say what it puts around a line. Ours all start with the epoch.
    return rf"(?:^|=[^ ;]+; ){re.escape(pair_name(name))}=(-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?);"


def _names(heads: Sequence[str], tasks: dict[str, Any], chosen: dict[str, Any]) -> list[str]:
    ranked = []
    for head in heads:
        names = chosen[head] or [name for name in _BUILT_IN if name in scores.DEFAULTS.get(tasks[head], _BUILT_IN)]
        prefix = f"{head}_" if len(heads) > 1 else ""
        for rank, name in enumerate([*names[:1], "loss", *names[1:]]):
            ranked.append((rank, prefix + ("accuracy" if name == "acc" else name.lower())))
    return ["loss", *(name for _, name in sorted(ranked))]


def _check(name: str, measured: list[str], all_known: bool) -> None:
    split = next((split for split, prefix in PREFIXES.items() if prefix and name.startswith(prefix)), "train")
    if PREFIXES[split] + "loss" not in measured:
        raise InputError(f"The job will not measure {name!r}, because it has no {split} data. Add --{split}.")
    if name not in measured and all_known:
        advice = how_to_measure(name, dict.fromkeys(measured), _ON_REQUEST)
        raise InputError(f"The job will not measure {name!r}. {advice}")
