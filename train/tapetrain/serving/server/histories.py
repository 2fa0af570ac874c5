"""Cut the histories in a request to the windows that a model takes, as `predict` cuts a file's series."""

from itertools import chain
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
    if time and not (manifest.dates_its_replies or records.names_column(given, time.name)):
        time = None
    values, lengths, is_padded = _columns(given, by_column, manifest, time)
    series = _in_order(values, time, lengths, is_padded)
    if group := manifest.ties.get("group"):
        _refuse_several_groups(given, by_column, group.name)
    windows.refuse_a_shorter_step(series, "the request")
    series = series.on(windows.calendar, windows.most_repeated)
    labels = [values[key] for key in map(manifest.keys.get, manifest.heads) if key in values]
    last = _around_the_ends(series, _ends(series, labels, windows), windows)
    arrays = _inputs(values, last.rows(np.arange(last.starts[-1])).reshape(len(lengths), -1), manifest)
    if not (time and manifest.dates_its_replies and windows.calendar and last.times is not None):
        return arrays, {}
    times = last.times.reshape(len(lengths), -1)
    if windows.calendar_input:
        arrays[windows.calendar_input] = times[..., None]
    coming = forecasting.spelt(times[:, windows.window :], windows.calendar, time.zone)
    return arrays, {time.name: coming.astype(str) if coming.dtype.kind == "M" else coming}


def _columns(
    given: Any, by_column: bool, manifest: Manifest, time: TableColumn | None
) -> tuple[Arrays, np.ndarray, np.ndarray]:
    """Give each column's values for all examples end to end, and what `_pad` gives."""
    horizon = manifest.windows.horizon if manifest.windows else 0
    # A label that is no input still tells where the future begins.
    labels = manifest.layout.labels if manifest.layout and manifest.dates_its_replies else ()
    columns = {column.name: column for column in labels if records.names_column(given, column.name)}
    columns |= {column.name: column for described in manifest.read_inputs.values() for column in described.columns}
    columns |= {time.name: time} if time else {}
    served = {name: name for name in columns} | served_names(manifest.inputs)
    lists = records.of_columns(given, served) if by_column else records.of_records(given, served)
    ahead = {name for name, column in columns.items() if column.is_known_ahead or column is time}
    lengths, is_padded = _pad(lists, ahead, horizon)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    values = {
        name: records.converted(it, list(chain.from_iterable(lists[name])), owners) for name, it in columns.items()
    }
    return values, lengths, is_padded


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


def _in_order(values: Arrays, time: TableColumn | None, lengths: np.ndarray, is_padded: np.ndarray) -> Series:
    owners = np.repeat(np.arange(len(lengths)), lengths)
    if not time:
        return Series.sorted_by([owners], None)
    series = Series.sorted_by([owners], times := values[time.name].astype(np.float64))
    if np.isnan(times).any():
        raise Refusal(f"Example {owners[np.isnan(times).argmax()]} has a row with no time. Fill it in, or drop it.")
    if (moved := is_padded[owners] & (series.order != np.arange(len(owners)))).any():
        raise Refusal(f"Example {owners[moved.argmax()]} has lists of two lengths, so they must be oldest first.")
    conflicts = series.conflicts(lambda: np.array([hash(repr(row)) for row in zip(*values.values(), strict=True)]))
    if len(conflicts := conflicts[~series.is_in_a_repeated_hour(conflicts, time.zone)]):
        raise Refusal(f"Example {owners[conflicts[0]]} has two rows for one time. Send one series in each example.")
    return series.without(series.repeats())


def _refuse_several_groups(given: Any, by_column: bool, name: str) -> None:
    """The group is no input, so a request may leave it out, or give it once for each example."""
    try:
        groups = (records.of_columns if by_column else records.of_records)(given, {name: name})[name]
    except Refusal:
        return
    for number, cells in enumerate(groups):
        if isinstance(cells, list) and len(set(map(str, cells)) - {"None", ""}) > 1:
            raise Refusal(f"Example {number} has several values of {name!r}. Send one series in each example.")


def _ends(series: Series, labels: list[np.ndarray], windows: Windows) -> np.ndarray:
    """For each example, the place where its future begins."""
    stops = series.starts[1:]
    if not (labels and windows.horizon):
        return np.maximum(stops - windows.horizon, series.starts[:-1]) if windows.future_inputs else stops
    ends = future.ends_of_the_past(series, np.all(list(map(is_empty, labels)), axis=0))
    # With no times and no row to spare, an empty label is only a missing value.
    return np.where(series.lengths == windows.window, stops, ends) if series.times is None else ends


def _inputs(values: Arrays, rows: np.ndarray, manifest: Manifest) -> Arrays:
    arrays = {}
    for key, described in manifest.read_inputs.items():
        arrays[key] = np.stack([values[it.name][rows[:, : described.shape[0]]] for it in described.columns], axis=-1)
        if not described.missing and described.dtype != "string" and np.isnan(arrays[key]).any():
            example, _, place = np.argwhere(np.isnan(arrays[key]))[0]
            raise Refusal(f"Example {example} has null for {described.columns[place].name!r}, {records.TAKES_NO_GAP}.")
    forecasting.refuse_unknown_future(arrays, manifest)
    return arrays


def _around_the_ends(series: Series, ends: np.ndarray, windows: Windows) -> Series:
    """As `future.around`, but an example that `predict` would leave out is refused."""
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
