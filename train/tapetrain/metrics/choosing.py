"""The metrics that the job itself computes for each head."""

from typing import Any

from tapetrain.base.errors import InputError
from tapetrain.base.heads import Head
from tapetrain.metrics import scores
from tapetrain.metrics.keras_metrics import KerasMetric


def choose_metrics(
    heads: dict[str, Head], logits: dict[str, bool], compiled: dict[str, Any], named: dict[str, Any], shared: bool
) -> dict[str, list[str | KerasMetric]]:
    """For each head: the metrics `named` in the setting, else the `compiled` ones, else its task's defaults.

    `logits` tells which outputs are logits. `compiled` is None where the model updates the metrics itself.
    `shared` means that the setting is one list for all heads.
    """
    chosen: dict[str, list[str | KerasMetric]] = {name: [] for name in heads}
    tasks = {name: head.task for name, head in heads.items()}
    for name, given in named.items():
        head, items = heads[name], compiled[name]
        if given:
            given = scores.named_for(name, tasks, given, shared)
        items = given if given is not None else () if items is None else items or scores.DEFAULTS[head.task]
        for item in (item for item in items if item != "loss"):
            if head.task == "other":
                raise InputError(f"The metric {item!r} cannot read the labels of {name!r}. Compile the model with it.")
            chosen[name].append(_metric(item, head, given is None and logits[name], given is None, chosen[name]))
    return chosen


def _metric(given: Any, head: Head, wants_logits: bool, compiled: bool, earlier: list) -> str | KerasMetric:
    name = "accuracy" if given == "acc" else given
    if not isinstance(name, str) or name not in (scores.AVAILABLE[head.task] if compiled else scores.HIGHER_IS_BETTER):
        return KerasMetric(name, head, wants_logits, taken=[getattr(metric, "name", metric) for metric in earlier])
    return name
