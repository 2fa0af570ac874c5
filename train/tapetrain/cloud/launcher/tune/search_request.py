"""From the job of `launch` and some ranges to a checked CreateHyperParameterTuningJob request."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.cloud.launcher import limits
from tapetrain.cloud.launcher.jobs import follow
from tapetrain.cloud.launcher.launch import preflight, request
from tapetrain.cloud.launcher.metric_patterns import FINAL
from tapetrain.cloud.launcher.options import Options
from tapetrain.cloud.launcher.tune.ranges import Range, corners
from tapetrain.cloud.s3 import is_uri
from tapetrain.data.holdout.holding_out import may_hold_out
from tapetrain.metrics import scores
from tapetrain.metrics.meanings import settings_that_shape
from tapetrain.model_sources import model_source
from tapetrain.settings import Settings, canonical_name, parse_settings

DEFAULT_TRIALS = 10
# From SageMaker's table of resource limits. The API's own description leaves them out.
_MOST_METRICS = 20
_MOST_PARALLEL = 100
_MOST_TRIALS = {"bayesian": 750, "grid": 750, "random": 10_000}
_CUT_THE_DATA = {
    *("input_keys", "future_keys", "weight_key", "window", "stride", "horizon"),
    *("validation_split", "group_key", "time_key"),
}
_CHANGE_THE_EXAMPLES = ("label_keys", "horizon", "validation_split")
_CHANGE_THE_HOLDOUT = ("seed", "group_key", "time_key")


@dataclass(frozen=True)
class Search:
    job: request.Job  # With every range at its first value.
    config: dict[str, Any]
    ranged: frozenset[str]

    @property
    def request(self) -> dict[str, Any]:
        """The search's request. It is built on each use, since staging the job changes its channels and volume."""
        trial = copy.deepcopy(self.job.request)
        # One location would serve all trials, and a trial would refuse the checkpoints of another's settings.
        del trial["CheckpointConfig"], trial["TensorBoardOutputConfig"]
        del trial["AlgorithmSpecification"]["MetricDefinitions"][_MOST_METRICS:]  # The objective is the first.
        fixed = {name: value for name, value in trial.pop("HyperParameters").items() if name not in self.ranged}
        tags = {"Tags": trial.pop("Tags")} if "Tags" in trial else {}
        return {
            "HyperParameterTuningJobName": trial.pop("TrainingJobName"),
            "HyperParameterTuningJobConfig": self.config,
            "TrainingJobDefinition": trial | {"StaticHyperParameters": fixed},
            **tags,
        }

    def start(self, sagemaker: Any) -> None:
        options = self.job.options
        self.job.stage()
        with follow.starting(options.name):
            sagemaker.create_hyper_parameter_tuning_job(**self.request)
        objective = self.config["HyperParameterTuningJobObjective"]
        budget = self.config["ResourceLimits"]
        console.say(
            f"Started {options.name}, to {objective['Type'].lower()} {objective['MetricName']}: "
            f"{console.counted(budget['MaxNumberOfTrainingJobs'], 'trial')}, {budget['MaxParallelTrainingJobs']} at a "
            f"time, each on {options.instance_count} x {options.instance_type} for at most {options.max_hours:g} hours."
        )


def prepare(
    options: Options, given: dict[str, Any], ranges: Sequence[Range], strategy: str, trials: int | None, parallel: int
) -> Search:
    """Build a search, and refuse every mistake that shows without a call to AWS. A range overrides a given value."""
    limits.check("CreateHyperParameterTuningJob", {"HyperParameterTuningJobName": options.name})
    if strategy == "grid" and (intervals := [varied.name for varied in ranges if varied.scale]):
        raise InputError(f"A grid needs lists, but {intervals[0]} has an interval. List its values.")
    ranged = frozenset(varied.name for varied in ranges)
    first = {name: value for name, value in given.items() if canonical_name(name) not in ranged}
    first |= {varied.name: varied.values[0] for varied in ranges}
    settings = parse_settings(first)
    if not settings.verbose:
        raise InputError("With verbose=0 a trial prints no metrics, so the search would have none to compare.")
    monitor = settings.monitor or "val_loss"
    variants = _checked_variants(options, first, ranges, monitor)
    holds_out = may_hold_out(settings, model_source(settings).needs)
    _check_comparable(monitor, ranged, holds_out=holds_out and not options.validation)
    entries = [varied.entry(first) for varied in ranges]
    budget = _budget([_choices(*entry) for entry in entries], strategy, trials, parallel)
    if monitor.startswith("val_") and is_uri(options.train) and not (options.validation or holds_out):
        console.warn(f"The search needs {monitor}. Unless {options.train} holds validation data, every trial fails.")
        first["monitor"] = monitor  # Then it fails at its start, and not after all its epochs.

    job = request.prepare(options, first, [monitor], variants)
    parameter_ranges: dict[str, list[dict[str, Any]]] = {}
    for kind, entry in entries:
        if "Values" in entry:
            entry["Values"] = [job.places.get(value, value) for value in entry["Values"]]
        parameter_ranges.setdefault(kind, []).append(entry)
    direction = "Maximize" if _higher_is_better(monitor, settings.monitor_mode, job.heads) else "Minimize"
    config = {
        "Strategy": strategy.title(),
        "HyperParameterTuningJobObjective": {"Type": direction, "MetricName": FINAL + monitor},
        "ResourceLimits": budget,
        "ParameterRanges": parameter_ranges,
    }
    search = Search(job, config, ranged)
    limits.check("CreateHyperParameterTuningJob", search.request)
    if options.spot:
        console.warn("Trials keep no checkpoints, so one that is interrupted starts again.")
    return search


def _check_comparable(monitor: str, ranged: frozenset[str], holds_out: bool) -> None:
    choosing_examples = _CHANGE_THE_EXAMPLES + _CHANGE_THE_HOLDOUT if holds_out else _CHANGE_THE_EXAMPLES
    if changed := [name for name in choosing_examples if name in ranged]:
        cure = " or give --validation" if changed[0] in _CHANGE_THE_HOLDOUT else ""
        raise InputError(
            f"{changed[0]} changes the examples that {monitor} is measured on, so trials would not compare. "
            f"Give it one value{cure}."
        )
    if changed := [name for name in settings_that_shape(monitor) if name in ranged]:
        cure = "Give it one value"
        if changed[0] not in settings_that_shape(""):
            cure = "Set monitor to a metric that it leaves alone, such as val_roc_auc, val_accuracy or val_rmse"
        raise InputError(f"{changed[0]} changes what {monitor} means, so trials would not compare. {cure}.")


def _choices(kind: str, entry: dict[str, Any]) -> float:
    if kind == "IntegerParameterRanges":
        return int(entry["MaxValue"]) - int(entry["MinValue"]) + 1
    return len(entry["Values"]) if "Values" in entry else math.inf


def _budget(choices: Sequence[float], strategy: str, trials: int | None, parallel: int) -> dict[str, int]:
    """The search's ResourceLimits. SageMaker refuses more trials than the ranges have combinations."""
    combinations = math.prod(choices)
    if strategy == "grid":
        if trials not in (None, combinations):
            raise InputError(f"The grid has {combinations:,} trials, but --trials is {trials:,}. Leave that out.")
        trials = int(combinations)
    trials = trials or int(min(DEFAULT_TRIALS, combinations))
    if trials > combinations:
        raise InputError(f"--trials is {trials:,}, but the ranges have only {combinations:,} combinations. Lower it.")
    if trials > _MOST_TRIALS[strategy]:
        raise InputError(f"The search has {trials:,} trials, but SageMaker takes at most {_MOST_TRIALS[strategy]:,}.")
    if parallel > min(trials, _MOST_PARALLEL):
        raise InputError(f"--parallel is {parallel:,}, but can be at most {min(trials, _MOST_PARALLEL)}.")
    return {"MaxNumberOfTrainingJobs": trials, "MaxParallelTrainingJobs": parallel}


def _checked_variants(options: Options, first: dict[str, Any], ranges: Sequence[Range], monitor: str) -> list[Settings]:
    """The settings at the corners of the ranges. Any that `launch` would refuse is refused here."""
    preflight.check_settings(options, parse_settings(first))
    variants = []
    for changes in corners(ranges):
        try:
            settings = parse_settings(first | changes)
            variants.append(settings)
            preflight.check_settings(options, settings)
            if changes.keys() <= _CUT_THE_DATA:
                request.survey(options, settings, [monitor])
        except InputError as error:
            values = " and ".join(f"{name}={value}" for name, value in changes.items())
            raise InputError(f"A trial with {values} would fail. {error}") from None
    return variants


def _higher_is_better(monitor: str, mode: str, heads: Sequence[str]) -> bool | None:
    name = monitor.removeprefix("val_")
    if len(heads) > 1:  # Drop the head's name: for a head named error, error_accuracy should still rise.
        name = min((name.removeprefix(f"{head}_") for head in heads), key=len)
    return scores.monitor_direction(monitor, mode, scores.HIGHER_IS_BETTER.get(name, scores.direction_by_name(name)))
