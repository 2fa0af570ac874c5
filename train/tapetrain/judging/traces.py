"""The last forecasts of a few series, end to end, for the report."""

from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from tapetrain.base.zones import to_local
from tapetrain.baselines.kinds import Baselines, Forecast
from tapetrain.data.examples import Examples
from tapetrain.data.series import zone_of
from tapetrain.judging.judge import Judge

_MOST_SERIES, _MOST_STEPS, _MOST_SEARCHED = 4, 150, 2**20


class Trace(NamedTuple):
    """Of the head's first target."""

    name: str  # Of the series. Empty if there is only one.
    times: list[str]  # For each step. Empty if the data has none.
    lines: dict[str, np.ndarray]  # The truth, the model, each baseline, and with quantiles the band's low and high.


def traces(judge: Judge, baselines: Baselines, split: str) -> dict[str, list[Trace]]:
    """By head, for those that are forecasts."""
    examples, found = judge.data.splits[split], {}
    for head, of_head in baselines.items():
        if isinstance(last := of_head.get("last_value"), Forecast) and not judge.served.network.rows:
            ahead = last.kernel.shape[1]
            chosen = _last_windows(examples, ahead)
            found[head] = [_trace(judge, examples, numbers, head, baselines, ahead) for numbers in chosen]
    return found


def _last_windows(examples: Examples, ahead: int) -> list[np.ndarray]:
    """For some evenly spaced series: the numbers of their last windows, one horizon apart."""
    numbers = np.arange(max(len(examples) - _MOST_SEARCHED, 0), len(examples))
    numbers = numbers[examples.columns[0].is_here(examples.rows(numbers))]
    series, step = np.zeros(len(numbers), int), ahead
    if cut := examples.cut:
        series, step = cut.series.series_of(cut.runs.places(examples.rows(numbers))), -(-ahead // cut.runs.stride)
    present = np.unique(series)
    shown = present[np.unique(np.linspace(0, len(present) - 1, _MOST_SERIES, dtype=int))] if len(present) else []
    return [numbers[series == one][::-step][: max(_MOST_STEPS // ahead, 2)][::-1] for one in shown]


def _trace(judge: Judge, examples: Examples, numbers: np.ndarray, head: str, baselines: Baselines, ahead: int) -> Trace:
    parts = []
    for some, batch, answers in judge.answers_for(examples, numbers):
        predictions = answers[head][0]
        labels = predictions[0].size // predictions.shape[-1]
        part = {"truth": batch.targets[head], "model": predictions}
        part |= {name: baseline.predict(batch.inputs, labels) for name, baseline in baselines[head].items()}
        if quantiles := judge.served.quantiles.get(head):
            values = quantiles(batch.inputs, predictions).numpy()
            part |= {"low": values[..., 0], "high": values[..., -1]}
        parts.append({name: values.reshape(len(some) * ahead, -1)[:, 0] for name, values in part.items()})
    lines, rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, examples.rows(numbers)
    return Trace(_name(examples, int(rows[0])), _times(examples, rows, ahead), lines)


def _name(examples: Examples, row: int) -> str:
    if examples.cut and examples.groups:
        value = examples.groups.take(np.array([row])).item()
        return f"{examples.groups.key} {value.decode() if isinstance(value, bytes) else value}"
    if not examples.cut or len(examples.cut.series.lengths) < 2:
        return ""
    file = np.searchsorted(np.cumsum([file.rows for file in examples.files]), row, side="right")
    return PurePath(examples.files[file].path).name


def _times(examples: Examples, rows: np.ndarray, ahead: int) -> list[str]:
    if not (cut := examples.cut) or not examples.times or cut.series.times is None:
        return []
    times = cut.series.times[(cut.runs.places(rows)[:, None] + cut.window + np.arange(ahead)).ravel()]
    if not (cut.series.calendar and cut.series.calendar.of_dates):
        return [f"{time:.10g}" for time in times]
    dates = to_local(times, zone_of(examples.times)).astype(np.int64).astype("M8[s]")
    unit = "D" if cut.series.calendar.step >= 86_400 else "m"
    return [text.replace("T", " ") for text in np.datetime_as_string(dates, unit)]  # type: ignore[call-overload]
