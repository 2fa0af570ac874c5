"""The `compare` command, which shows several runs side by side."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from tapetrain.base import console
from tapetrain.base.channels import Channel, as_channel, local_path
from tapetrain.base.errors import InputError
from tapetrain.base.folders import Output
from tapetrain.base.job_files import METRICS_FILE, read_metrics
from tapetrain.comparison import comparable
from tapetrain.serving.commands import ALLOW_OVERLAP, with_data_options
from tapetrain.settings import parse_settings

Rows = dict[str, list[str]]  # A cell for each run.
_NONE, _UNKNOWN = "-", "?"


@dataclass(frozen=True)
class Run:
    name: str
    final: dict[str, float | None]
    metrics: dict[str, Any]  # The oldest files have no monitor, settings or fingerprints.

    @property
    def monitor(self) -> dict[str, Any]:
        return self.metrics.get("monitor", {})


@click.command()
@click.argument("paths", nargs=-1, required=True, type=local_path, metavar="RUN...")
@click.option("--by", metavar="METRIC", help="The final metric that orders the runs. Default: the one they monitored.")
@click.option("--json", "as_json", is_flag=True, help="Print the runs as JSON, the best first.")
@click.option(
    "--on",
    type=as_channel,
    metavar="PATH",
    help="Rank by scores on this data, without what any run was trained on. The options below describe it.",
)
@ALLOW_OVERLAP
@with_data_options
def compare(paths: Sequence[Path], by: str | None, as_json: bool, on: Channel | None, **options: Any) -> None:
    """Show runs side by side, the best first: the settings that differ, and the final metrics.

    A RUN is a job's output folder, or its metrics.json.
    """
    if on is not None:
        _by_scores(_read(paths), by, as_json, on, **options)
    elif given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"--{given[0].replace('_', '-')} describes the data of --on. Add that, or leave it out.")
    else:
        _by_final_metrics(_read(paths), by, as_json)


def _by_final_metrics(runs: list[Run], by: str | None, as_json: bool) -> None:
    higher = None
    metric, reason = _ranking_metric(runs, by)
    if metric:
        higher = _higher_is_better(metric, runs)
        runs = _best_first(runs, metric, higher)
    if reason:
        console.warn(reason)
    if overlapping := [run.name for run in runs if run.metrics.get("settings", {}).get("allow_overlap") == "true"]:
        console.warn(f"The scores of {console.some(overlapping)} may include training examples: allow_overlap is set.")
    if as_json:
        click.echo(json.dumps({"by": metric, "higher_is_better": higher, "runs": list(map(_as_json, runs))}, indent=2))
        return
    if metric:
        console.say(f"The best first, by the {'highest' if higher else 'lowest'} {metric}.")
    else:
        console.say("In the order given, since the runs share no metric that compares. --by names one.")
    names = {"run": [run.name for run in runs]}
    _print([names, _differing_settings(runs), _final_metrics(runs, metric), _progress(runs)])


def _by_scores(
    runs: list[Run], by: str | None, as_json: bool, data: Channel, split: str | None, threshold: Any, **given: Any
) -> None:
    from tapetrain.comparison import rescoring
    from tapetrain.storage import scratch

    settings = parse_settings(given)
    models = {run.name: path.resolve().parents[2] if (path := Path(run.name)).is_file() else path for run in runs}
    with scratch.located_in(settings.scratch_dir):
        scores, examples = rescoring.rescore(models, data, split, settings, threshold)
    monitored = [run.monitor.get("name") or "loss" for run in runs]
    metric = rescoring.ranking_metric(scores, by and _without_split(by), list(map(_without_split, monitored)))
    scored = [replace(run, final=scores[run.name].values) for run in runs]
    higher = _higher_is_better(metric, scored)
    scored = _best_first(scored, metric, higher)
    gaps = [scores[run.name].gap_to(scores[scored[0].name], metric) for run in scored]
    if as_json:
        listed = [_as_json(run) | {"scores": run.final} | gap._asdict() for run, gap in zip(scored, gaps, strict=True)]
        click.echo(
            json.dumps({"by": metric, "higher_is_better": higher, "examples": examples, "runs": listed}, indent=2)
        )
        return
    overlap = " (may include training examples)" if settings.allow_overlap == "true" else ""
    scored_on = f"{console.counted(examples, 'example')} of {data}{overlap}"
    console.say(f"The best first, by the {'highest' if higher else 'lowest'} {metric} on {scored_on}.")
    noise = {
        "behind the best by": [_NONE, *(_figure(gap.behind) for gap in gaps[1:])],
        "margin of noise": [_NONE, *(_figure(gap.margin) for gap in gaps[1:])],
        "clearly worse": [_NONE, *("yes" if gap.clearly_worse else "no" for gap in gaps[1:])],
    }
    _print([{"run": [run.name for run in scored]}, _differing_settings(scored), _final_metrics(scored, metric), noise])


def _as_json(run: Run) -> dict[str, Any]:
    return {"run": run.name} | {key: run.metrics.get(key) for key in ("status", "final", "settings", "fingerprints")}


def _read(paths: Sequence[Path]) -> list[Run]:
    """Read the runs, and skip paths with no metrics.json: runs/* may match a failed or unfinished job."""
    runs, others = [], []
    for path in paths:
        metrics = read_metrics(path) or read_metrics(Output.under(path).data / METRICS_FILE)
        if metrics:
            runs.append(Run(str(path), metrics["final"], metrics))
        else:
            others.append(str(path))
    if not runs:
        raise InputError(f"There is no job's metrics.json in {console.some(others)}. Give the --output of a run.")
    if others:
        console.warn(f"Left out, for want of a job's metrics.json: {console.some(others)}.")
    return runs


def _ranking_metric(runs: list[Run], by: str | None) -> tuple[str | None, str | None]:
    """A metric that means the same in all runs, and what to say if it is not the one that they monitored."""
    metric, records = by or _common_metric(runs), [run.metrics for run in runs]
    if not (metric and (difference := comparable.difference(records, metric))):
        return metric, None
    reason = f"The runs cannot be ranked by {metric}, since {difference}."
    prefix = next((prefix for prefix in ("val_", "test_") if metric.startswith(prefix)), "")
    if (other := comparable.alternative(records, prefix)) and not by:
        return other, f"{reason} {other} compares."
    other = other or comparable.alternative(records, "test_")
    reason += f" --by {other} compares." if other else " --on DATA scores each on the same data."
    if by:
        raise InputError(reason)
    return None, reason


def _common_metric(runs: list[Run]) -> str | None:
    """The metric to order by. Never a test metric, since choosing by it would spoil the test."""
    scored = [run for run in runs if run.final]
    candidates = [*(run.monitor.get("name") for run in scored), "val_loss", "loss"]
    return next((name for name in candidates if scored and all(name in run.final for run in scored)), None)


def _higher_is_better(metric: str, runs: list[Run]) -> bool:
    from tapetrain.metrics.scores import HIGHER_IS_BETTER  # It imports NumPy, which would slow down --help.

    if not any(metric in run.final for run in runs):
        raise InputError(f"No run has the final metric {metric!r}. They have {console.some(_metric_names(runs), 30)}.")
    for run in runs:
        if _without_split(run.monitor.get("name") or "") == _without_split(metric):
            return run.monitor["higher_is_better"]
    for name, higher in HIGHER_IS_BETTER.items():
        if f"_{metric}".endswith(f"_{name}"):
            return higher
    raise InputError(f"It is not known which way {metric!r} is better. Give a built-in metric, or a run's monitor.")


def _without_split(metric: str) -> str:
    return metric.removeprefix("val_").removeprefix("test_")


def _best_first(runs: list[Run], metric: str, higher: bool) -> list[Run]:
    scored = [(value, run) for run in runs if (value := run.final.get(metric)) is not None]
    scored.sort(key=lambda pair: pair[0], reverse=higher)
    return [run for _, run in scored] + [run for run in runs if run.final.get(metric) is None]


def _differing_settings(runs: list[Run]) -> Rows:
    described = [_settings(run.metrics) for run in runs]
    known = [settings for settings in described if settings]
    names = [name for name in _union(known) if len({settings.get(name) for settings in known}) > 1]
    return {name: [settings.get(name, _NONE) if settings else _UNKNOWN for settings in described] for name in names}


def _settings(metrics: dict[str, Any]) -> dict[str, str]:
    data = {f"{split} data": fingerprint for split, fingerprint in metrics.get("fingerprints", {}).items()}
    return metrics.get("settings", {}) | data


def _final_metrics(runs: list[Run], first: str | None) -> Rows:
    names = sorted(_metric_names(runs), key=lambda name: name != first)
    return {name: [_figure(run.final.get(name)) for run in runs] for name in names}


def _metric_names(runs: list[Run]) -> list[str]:
    return [name for name in _union(run.final for run in runs) if name != "epoch"]


def _progress(runs: list[Run]) -> Rows:
    return {
        "status": [run.metrics["status"] for run in runs],
        "exported epoch": [_figure(run.final.get("epoch")) for run in runs],
        "steps": [_figure(run.metrics["steps"]) for run in runs],
        "seconds": [f"{sum(epoch['seconds'] for epoch in run.metrics['history']):,.1f}" for run in runs],
    }


def _union(mappings: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _figure(value: float | None) -> str:
    return _NONE if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def _print(sections: list[Rows]) -> None:
    """Print aligned columns. None is cut to fit a terminal, since names often differ only at their ends."""
    tables = [[list(map(console.printable, (name, *cells))) for name, cells in rows.items()] for rows in sections]
    columns = zip(*(line for table in tables for line in table), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    for table in filter(None, tables):
        console.say("")
        for line in table:
            console.say("  ".join(map(set_cell_size, line, widths)).rstrip())
