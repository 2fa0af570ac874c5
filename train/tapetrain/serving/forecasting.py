"""Forecasts from the end of each series, as a table with a row for each series and step."""

from collections.abc import Iterable, Iterator

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.data.examples import Examples
from tapetrain.data.windows import Windows
from tapetrain.formats.scanned import Scanned
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.labels import unused_name
from tapetrain.serving.manifest import Manifest


def is_the_default(manifest: Manifest) -> bool:
    """Whether the model forecasts a table, or series that have times or groups."""
    windows, is_of_a_table = manifest.windows, any(described.columns for described in manifest.inputs.values())
    return bool(windows and windows.horizon and (is_of_a_table or windows.time_key or windows.group_key))


def by_step(table: Iterable[Arrays], examples: Examples, windows: Windows) -> Iterator[Arrays]:
    """Turn the outputs for each series' last window into a row for each step ahead."""
    horizon, cut, done = windows.horizon, examples.cut, 0
    groups = Scanned(examples.groups.scan(), range(len(examples))) if examples.groups else None
    times = _next_times(examples, horizon)
    for outputs in table:
        rows = done + np.arange(len(next(iter(outputs.values()))))
        done += len(rows)
        keys = {}
        if groups and examples.groups:
            keys[examples.groups.key] = np.repeat(groups.take(rows), horizon, axis=0)
        elif cut and len(examples.files) > 1:
            names = [str(file.path) for file in examples.files for _ in range(file.rows)]
            keys["file"] = np.repeat(np.array(names)[rows], horizon)
        elif len(examples) > 1:
            keys["window"] = np.repeat(rows, horizon)
        if times is not None and examples.times:
            keys[examples.times.key] = times[rows].ravel()
        keys[unused_name("step", keys)] = np.tile(np.arange(1, horizon + 1), len(rows))
        steps = {name: _steps_first(name, values, horizon) for name, values in outputs.items()}
        yield {unused_name(name, steps): values for name, values in keys.items()} | steps


def _steps_first(name: str, values: np.ndarray, horizon: int) -> np.ndarray:
    if horizon == 1:
        return values
    if values.shape[1:2] != (horizon,):
        raise InputError(f"The output {name!r} has no axis for the {horizon:,} steps ahead. Add --every-window.")
    return values.reshape(-1, *values.shape[2:])


def _next_times(examples: Examples, horizon: int) -> np.ndarray | None:
    """For each series. Dates are in the coarsest unit that holds them all."""
    if not (cut := examples.cut) or cut.series.times is None or not (calendar := cut.series.calendar):
        return None
    times = calendar.after(cut.series.times[cut.runs.firsts + cut.window - 1], horizon)
    if not calendar.of_dates:
        return times.astype(np.int64) if (times % 1 == 0).all() else times
    dates = np.rint(times * 1e6).astype(np.int64).astype("M8[us]")
    is_daily = calendar.step >= 86_400 and (dates == dates.astype("M8[D]")).all()
    return dates.astype("M8[D]" if is_daily else "M8[s]" if (dates == dates.astype("M8[s]")).all() else "M8[us]")
