"""Cut the histories in a request to the windows that a model takes, as `predict` cuts a file's series."""

from typing import Any

import numpy as np

from tapetrain.base.console import counted
from tapetrain.base.inputs import served_names
from tapetrain.base.schema import TableColumn
from tapetrain.data import future
from tapetrain.data.series import Series, is_empty
from tapetrain.data.windows import Windows
from tapetrain.metrics.sums import Arrays
from tapetrain.serving import forecasting
from tapetrain.serving.manifest import Manifest
from tapetrain.serving.server import records
from tapetrain.serving.server.messages import Refusal


def read(given: Any, by_column: bool, manifest: Manifest) -> tuple[Arrays, Arrays]:
    """Give the model's inputs, and the times of each forecast's steps if the reply is to have them."""
    windows, time = manifest.windows, manifest.ties.get("time")
    assert windows
    inputs = manifest.read_inputs
    served = served_names(manifest.inputs)
    if time and (manifest.dates_its_replies or records.names_column(given, time.name)):
        served.setdefault(time.name, time.name)
    else:
        time = None
    lists = records.of_columns(given, served) if by_column else records.of_records(given, served)
    columns = {column.name: column for described in inputs.values() for column in described.columns}
    ahead = {name for name, column in columns.items() if column.is_known_ahead} | ({time.name} if time else set())
    lengths, is_padded = _pad(lists, ahead, windows.horizon)
    values = {name: _values(column, lists[name], lengths) for name, column in columns.items()}
    times = _values(time, lists[time.name], lengths).astype(np.float64) if time else None
    series = _in_order(values, times, lengths, is_padded).on(windows.calendar, windows.most_repeated)

    labels = [values[key] for key in map(manifest.keys.get, manifest.heads) if key in values]
    unlabelled = np.all(list(map(is_empty, labels)), axis=0) if labels and windows.horizon else None
    if unlabelled is not None and not time:  # With no times and no row to spare, an empty label is only missing.
        unlabelled &= np.repeat(lengths != windows.window, lengths)
    if not labels and windows.future_inputs:  # The model reads no label, so the last steps must be the future.
        unlabelled = np.zeros(lengths.sum(), bool)
        unlabelled[series.rows(np.maximum(series.starts[1:, None] - 1 - np.arange(windows.horizon), 0))] = True
    last = _around_the_ends(series, future.ends_of_the_past(series, unlabelled), windows)

    rows, arrays = last.rows(np.arange(last.starts[-1])).reshape(len(lengths), -1), {}
    for key, described in inputs.items():
        arrays[key] = np.stack([values[it.name][rows[:, : described.shape[0]]] for it in described.columns], axis=-1)
        if not described.missing and described.dtype != "string" and np.isnan(arrays[key]).any():
            example, _, place = np.argwhere(np.isnan(arrays[key]))[0]
            raise Refusal(f"Example {example} has null for {described.columns[place].name!r}, {records.TAKES_NO_GAP}.")
    forecasting.refuse_unknown_future(arrays, manifest)
    if not (time and manifest.dates_its_replies and windows.calendar and last.times is not None):
        return arrays, {}
    times = last.times.reshape(rows.shape)
    if windows.calendar_input:
        arrays[windows.calendar_input] = times[..., None]
    coming = forecasting.spelt(times[:, windows.window :], windows.calendar, time.zone)
    return arrays, {time.name: coming.astype(str) if coming.dtype.kind == "M" else coming}


def _pad(lists: dict[str, list[Any]], ahead: set[str], horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each example's number of rows, and whether it had lists that end before the horizon. Those get nulls."""
    lengths, is_padded = [], []
    for number, example in enumerate(zip(*lists.values(), strict=True)):
        sizes = [len(steps) if isinstance(steps, list) else 0 for steps in example]
        longest = max(sizes)
        for name, steps, size in zip(lists, example, sizes, strict=True):
            if not size or not (size == longest or (size == longest - horizon and name not in ahead)):
                found = f", and has {size:,} where another column has {longest:,}" if size else ""
                raise Refusal(f"Example {number} needs a list with a value of {name!r} for each time step{found}.")
            lists[name][number] = steps + [None] * (longest - size)
        lengths.append(longest)
        is_padded.append(min(sizes) < longest)
    return np.array(lengths), np.array(is_padded)


def _values(column: TableColumn, examples: list[list[Any]], lengths: np.ndarray) -> np.ndarray:
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return records.converted(column, [cell for steps in examples for cell in steps], owners)


def _in_order(values: Arrays, times: np.ndarray | None, lengths: np.ndarray, is_padded: np.ndarray) -> Series:
    owners = np.repeat(np.arange(len(lengths)), lengths)
    series = Series.sorted_by([owners], times)
    if times is None:
        return series
    if np.isnan(times).any():
        raise Refusal(f"Example {owners[np.isnan(times).argmax()]} has a row with no time. Fill it in, or drop it.")
    if (moved := is_padded[owners] & (series.order != np.arange(len(owners)))).any():
        raise Refusal(f"Example {owners[moved.argmax()]} has lists of two lengths, so they must be oldest first.")
    conflicts = series.conflicts(lambda: np.array([hash(repr(row)) for row in zip(*values.values(), strict=True)]))
    if len(conflicts := conflicts[~series.is_in_a_repeated_hour(conflicts, None)]):
        raise Refusal(f"Example {owners[conflicts[0]]} has two rows for one time. Send one series in each example.")
    return series.without(series.repeats())


def _around_the_ends(series: Series, ends: np.ndarray, windows: Windows) -> Series:
    window, horizon, held = windows.window, windows.horizon, ends - series.starts[:-1]
    if (short := held < window).any():
        found = f"has {counted(int(held[short.argmax()]), 'step')} up to its last label"
        raise Refusal(f"Example {short.argmax()} {found}, but the model reads {window:,}. Send a longer history.")
    if series.after_a_gap is not None and (gaps := series.after_a_gap[ends[:, None] - np.arange(1, window)]).any():
        raise Refusal(f"Example {gaps.any(axis=1).argmax()} lacks too many times among its last {window:,} steps.")
    last = future.around(series, ends, window, horizon)
    if windows.future_inputs and not (is_whole := future.steps_with_rows(last, window).all(axis=1)).all():
        raise Refusal(
            f"Example {is_whole.argmin()} needs a row for each of the {counted(horizon, 'step')} after its last "
            "label, with the columns of future_keys and with null for the others."
        )
    return last
