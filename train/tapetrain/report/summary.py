"""What a run came to, as plain data: the contents of metrics.json, and what the report draws on."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tapetrain.base.folders import Sync, replacing
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Input
from tapetrain.base.job_files import METRICS_FILE
from tapetrain.baselines.scorecard import Scorecard
from tapetrain.metrics.scores import Sums
from tapetrain.settings import MODEL_PREFIX, TABLE


@dataclass(frozen=True)
class RunSummary:
    metrics: dict[str, Any]  # The contents of metrics.json.
    plan: dict[str, str]  # As printed before training.
    monitor: str | None
    higher_is_better: dict[str, bool | None]  # By metric, without val_ or test_.
    heads: dict[str, Head]
    inputs: dict[str, Input]
    request: dict[str, np.ndarray]  # One real example per input.
    scored_on: str  # Where `sums` come from: test, validation or train.
    sums: dict[str, Sums]  # By head, for the exported weights; empty if those ended no epoch.
    variables: list[tuple[str, tuple[int, ...], float]]  # Name, shape and the last step's gradient norm.
    settings: dict[str, Any]
    versions: dict[str, str]
    how_to_resume: str = Sync.how_to_resume
    scorecards: dict[str, dict[str, Scorecard]] = field(default_factory=dict)  # By split and by head.
    traces: dict[str, list[Any]] = field(default_factory=dict)  # By head: the last forecasts of some series.
    mistakes: dict[str, list[Any]] = field(default_factory=dict)  # By head: the pictures that it got most wrong.
    class_weighted: tuple[str, ...] = ()  # The heads that have class weights.
    has_fitted: bool = True  # Whether the model did better than guessing on the training data.
    learned_from_held_out: bool = False  # Whether a forecast's baseline was fitted again after its validation.
    may_overlap: bool = False  # Whether allow_overlap lets the scored data hold training examples.
    stopped_early: bool = False  # By patience, or by a callback.
    too_small_to_spare: bool = False  # Whether validation_split=auto held out nothing for that reason.

    @property
    def scorecards_on_new_data(self) -> dict[str, Scorecard]:
        """By head, on the split `scored_on`. Empty if that is the training data."""
        return self.scorecards.get(self.scored_on, {}) if self.scored_on != "train" else {}


def spelt_settings(settings: dict[str, Any], derived: dict[str, Any]) -> dict[str, str]:
    """Each one that has a value, as a flag would spell it. `derived` tells what unset ones came to."""
    given = {name: settings[name] for name in TABLE} | {MODEL_PREFIX + k: v for k, v in settings["params"].items()}
    values = {name: derived.get(name) if value is None else value for name, value in given.items()}
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in values.items()
        if value is not None
    }


def write_metrics(summary: RunSummary, folder: Path) -> None:
    with replacing(folder / METRICS_FILE) as partial:
        partial.write_text(json.dumps(summary.metrics, indent=2, allow_nan=False) + "\n")
