"""report.html: one page with no scripts and no links out, drawn from a run's summary."""

import math
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import first_line
from tapetrain.base.folders import replacing
from tapetrain.base.job_files import MODEL_VERSION, REPORT_FILE
from tapetrain.base.names import PREFIXES
from tapetrain.baselines.scorecard import MODEL, Scorecard
from tapetrain.report import charts
from tapetrain.report.charts import Axis, Chart
from tapetrain.report.head_figures import MOST_IN_MATRIX, figures_for
from tapetrain.report.summary import RunSummary
from tapetrain.report.verdicts import DATA_NAMES, verdicts
from tapetrain.settings import TABLE

_COUNTS = ("tp", "fp", "tn", "fn")
_MOST_TILES = 6


def write_report(summary: RunSummary, folder: Path) -> None:
    """Write report.html. A failure is only a warning, since the model and the metrics matter more."""
    path = folder / REPORT_FILE
    try:
        with replacing(path) as partial:
            partial.write_text(render(summary), encoding="utf-8")
    except Exception as error:
        if path.is_file():
            path.unlink()  # An earlier one would describe other weights.
        console.warn(f"report.html is not written ({first_line(error)}). The model and metrics.json are complete.")


def render(summary: RunSummary) -> str:
    metrics, final, history = summary.metrics, summary.metrics["final"], summary.metrics["history"]
    # The confusion matrix shows the four counts better than curves or tiles would.
    counts = {*_COUNTS, *(f"{head}_{count}" for head in summary.heads for count in _COUNTS)}
    shown = [
        name for name in summary.higher_is_better if name not in counts or summary.monitor in (name, f"val_{name}")
    ]
    # With several heads, the few tiles go to the whole loss and to each head's main metric.
    main = [name for name in shown if name == "loss" or name.endswith(("_accuracy", "_rmse"))]
    prefix, tiled = PREFIXES[summary.scored_on], main if len(summary.heads) > 1 else shown
    scorecards = summary.scorecards_on_new_data
    return _template().render(
        summary=summary,
        metrics=metrics,
        final=final,
        data_name=DATA_NAMES[summary.scored_on],
        verdicts=verdicts(summary),
        scorecards=scorecards,
        tiles=[(name, final[prefix + name]) for name in tiled if prefix + name in final][:_MOST_TILES],
        scored={
            DATA_NAMES[split]: prefix
            for split, prefix in PREFIXES.items()
            if any(prefix + name in final for name in shown)
        },
        curves=[_learning_curve(name, history, final.get("epoch")) for name in shown] if history else [],
        heads=[
            figures_for(summary.heads[name], sums, metrics["thresholds"].get(name))
            for name, sums in summary.sums.items()
        ],
        forecasts={
            name: list(_forecasts(it, summary.traces.get(name, []))) for name, it in scorecards.items() if it.by_step
        },
        coverage=metrics["coverage"].get(summary.scored_on, {}),
        largest_norm=max((norm for *_, norm in summary.variables if math.isfinite(norm)), default=0),
        duration=timedelta(seconds=round(sum(record["seconds"] for record in history))),
        settings=_settings(metrics["settings"], summary.settings),
    )


def _learning_curve(metric: str, history: list[dict], exported: int | None) -> Chart:
    epochs = [record["epoch"] for record in history]
    lines = {split: [record.get(PREFIXES[split] + metric) for record in history] for split in ("train", "validation")}
    margin = max(0.03 * len(epochs), 0.2)
    x = Axis("epoch", 1 - margin, epochs[-1] + margin, whole=True)
    chart = Chart(metric, x, Axis.around("", [*lines["train"], *lines["validation"]]))
    for split, values in lines.items():
        chart.line(split, epochs, values, DATA_NAMES[split])
    if exported:
        chart.rule([exported] * 2, [chart.y.low, chart.y.high], "exported")
    return chart


def _forecasts(scorecard: Scorecard, traces: list[Any]) -> Iterator[Chart]:
    best, title = scorecard.best, scorecard.titles[scorecard.best]
    for name, times, lines in traces:
        steps, shown = np.arange(len(lines["truth"])), lines.keys() & {"truth", MODEL, best, "low", "high"}
        x = Axis("" if times else "step", 0, max(len(steps) - 1, 1), whole=True, names=tuple(times))
        y = Axis.around("", np.concatenate([lines[line] for line in shown]).tolist())
        chart = Chart(f"The last forecasts of {name or 'the series'}, end to end", x, y)
        if "low" in lines:
            chart.band(steps, lines["low"], lines["high"], "the quantiles")
        chart.line("rule", steps, lines[best], title)
        chart.line("train", steps, lines["truth"], "the truth")
        chart.line("validation", steps, lines[MODEL], "the model")
        yield chart
    errors, steps = scorecard.by_step, np.arange(1, len(scorecard.by_step[MODEL]) + 1)
    if len(steps) > 1:
        x, y = Axis("steps ahead", 1, len(steps), whole=True), Axis.around("RMSE", [0, *errors[MODEL], *errors[best]])
        chart = Chart("The error by step ahead", x, y)
        chart.line("rule", steps, errors[best], title)
        chart.line("validation", steps, errors[MODEL], "the model")
        yield chart


def _settings(spelt: dict[str, str], given: dict[str, object]) -> list[tuple[str, str, bool]]:
    """Each setting's name, its value as a flag would spell it, and whether that differs from the default."""
    defaults = {name: setting.default for name, setting in TABLE.items()} | {"shuffle": "rows", "check": "full"}
    return [(name, text, name not in TABLE or given[name] != defaults[name]) for name, text in spelt.items()]


def _number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "n/a"
    return f"{value:,.0f}" if isinstance(value, int) or 1e3 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")


def _percent(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.1%}"


def _as_text(value: object) -> object:
    """Spell out control codes and lone surrogates in users' text. Jinja's escaping handles only markup."""
    return console.printable(value) if type(value) is str else value


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # Each template runs once, so folding its constants would only cost time.
    )
    environment.filters.update(number=_number, percent=_percent, size=console.size)
    environment.globals.update(area=charts, version=MODEL_VERSION, most_in_matrix=MOST_IN_MATRIX)
    return environment.get_template("report.html")
