"""Forecasts from the end of each series, as a table with a row for each series and step."""

from collections.abc import Iterable, Iterator
from datetime import datetime

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.base.names import unused_name
from tapetrain.base.zones import named
from tapetrain.data import future
from tapetrain.data.calendar import Calendar
from tapetrain.data.examples import Examples
from tapetrain.data.series import is_empty, zone_of
from tapetrain.data.windows import Windows
from tapetrain.formats.scanned import Scanned
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.manifest import Manifest


def is_the_default(manifest: Manifest) -> bool:
    """Whether the model forecasts a table, or series that have times or groups."""
    windows, is_of_a_table = manifest.windows, any(described.columns for described in manifest.inputs.values())
    return bool(windows and windows.horizon and (is_of_a_table or windows.time_key or windows.group_key))


def check_future(examples: Examples, manifest: Manifest) -> None:
    if examples.cut and manifest.windows:
        known = {name: examples.inputs[name] for name in manifest.windows.future_inputs}
        refuse_unknown_future({name: it.take(np.arange(len(examples))) for name, it in known.items()}, manifest)


def refuse_unknown_future(inputs: Arrays, manifest: Manifest) -> None:
    """Refuse an empty cell over the horizon in a column that always had a value: the model would guess the plan."""
    assert manifest.windows
    for name in manifest.windows.future_inputs:
        for place, column in enumerate(manifest.inputs[name].columns):
            if column.missing == 0 and is_empty(inputs[name][:, manifest.windows.window :, place]).any():
                raise InputError(
                    f"{column.name!r} is in future_keys, but a row after the last label lacks it. Fill it in."
                )


def zones(examples: Examples) -> dict[str, str]:
    """The zone of the column of times that `by_step` gives, if it has one."""
    return {examples.times.key: zone} if examples.times and (zone := zone_of(examples.times)) else {}


def by_step(table: Iterable[Arrays], examples: Examples, windows: Windows) -> Iterator[Arrays]:
    """Turn the outputs for each series' last window into a row for each step ahead."""
    horizon, cut, done = windows.horizon, examples.cut, 0
    groups = Scanned(examples.groups.scan(), range(len(examples))) if examples.groups else None
    times, wanted = None, np.ones((len(examples), horizon), bool)
    if cut:
        wanted = future.steps_with_rows(cut.series, cut.window)
        wanted[~wanted.any(axis=1)] = True  # With no future rows, a series gets its whole horizon.
    if cut and examples.times and cut.series.calendar and cut.series.times is not None:
        ahead = cut.series.times.reshape(len(examples), -1)[:, cut.window :]
        times = spelt(ahead, cut.series.calendar, zone_of(examples.times))
    for outputs in table:
        rows = done + np.arange(len(next(iter(outputs.values()))))
        done += len(rows)
        keys = {}
        if groups and examples.groups:
            keys[examples.groups.key] = np.repeat(groups.take(rows), horizon, axis=0)
        elif cut and len(examples) > 1:
            names = [str(file.path) for file in examples.files for _ in range(file.rows)]
            keys["file"] = np.repeat(np.array(names)[rows], horizon)
        elif len(examples) > 1:
            keys["window"] = np.repeat(rows, horizon)
        if times is not None and examples.times:
            keys[examples.times.key] = times[rows].ravel()
        keys[unused_name("step", keys)] = np.tile(np.arange(1, horizon + 1), len(rows))
        steps = {name: _steps_first(name, values, horizon) for name, values in outputs.items()}
        columns = {unused_name(name, steps): values for name, values in keys.items()} | steps
        yield {name: values[wanted[rows].ravel()] for name, values in columns.items()}


def _steps_first(name: str, values: np.ndarray, horizon: int) -> np.ndarray:
    if horizon == 1:
        return values
    if values.shape[1:2] != (horizon,):
        raise InputError(f"The output {name!r} has no axis for the {horizon:,} steps ahead. Add --every-window.")
    return values.reshape(-1, *values.shape[2:])


def spelt(times: np.ndarray, calendar: Calendar, zone: str | None) -> np.ndarray:
    """Dates are in the coarsest unit that holds them all, or with a zone, text such as 2024-03-31T03:00:00+02:00."""
    if not calendar.of_dates:
        return times.astype(np.int64) if (times % 1 == 0).all() else times
    if zone:
        return np.vectorize(lambda time: datetime.fromtimestamp(time, named(zone)).isoformat())(times)
    dates = np.rint(times * 1e6).astype(np.int64).astype("M8[us]")
    is_daily = calendar.step >= 86_400 and (dates == dates.astype("M8[D]")).all()
    return dates.astype("M8[D]" if is_daily else "M8[s]" if (dates == dates.astype("M8[s]")).all() else "M8[us]")
