"""What lies past a window: the steps after a series' last label, and the times of a forecast's horizon."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tapetrain.data.examples import Cut
from tapetrain.data.series import Series
from tapetrain.formats.columns import Column, Share, Staged, StoredColumn
from tapetrain.formats.windows import Runs, WindowedColumn


def ends_of_the_past(series: Series, unlabelled: np.ndarray | None) -> np.ndarray:
    """For each series, the place after its last label. `unlabelled` has a flag for each row."""
    if unlabelled is None:
        return series.starts[1:]
    has_a_label = ~unlabelled[series.rows(np.arange(series.starts[-1]))]
    if series.repeated is not None:
        has_a_label &= ~series.repeated
    after_labels = np.append(0, np.flatnonzero(has_a_label) + 1)
    latest = after_labels[np.searchsorted(after_labels, series.starts[1:], side="right") - 1]
    return np.maximum(latest, series.starts[:-1])


def around(series: Series, ends: np.ndarray, window: int, horizon: int) -> Series:
    """A short series for each of these `ends`: the window before it, and the horizon from it on.

    A step of the horizon that has no row is marked as repeated. It has its own time, and the row before it.
    """
    last, stops = ends[:, None] - 1, series.starts[series.series_of(ends - 1) + 1, None]
    later = np.minimum(last + np.arange(horizon + 1), stops - 1)
    steps = np.tile(np.arange(horizon), (len(ends), 1))
    is_a_row = np.diff(later) > 0
    if series.calendar and series.times is not None and series.repeated is not None and series.after_a_gap is not None:
        missing = np.append(series.calendar.missing_after(series.times[later].ravel()), 0).reshape(later.shape)
        steps += np.cumsum(missing[:, :-1] * series.after_a_gap[later[:, 1:]], axis=1)
        is_a_row &= ~series.repeated[later[:, 1:]] & (steps < horizon)
    ahead = np.repeat(last, horizon, axis=1)
    ahead[is_a_row.nonzero()[0], steps[is_a_row]] = later[:, 1:][is_a_row]
    places = np.hstack([last + np.arange(1 - window, 1), np.maximum.accumulate(ahead, axis=1)])
    repeated = np.pad(ahead == last, [(0, 0), (window, 0)])
    times = None
    if series.calendar and series.times is not None:
        times = series.times[places]
        coming = series.calendar.after(times[:, window - 1], horizon)
        times = np.where(repeated, np.pad(coming, [(0, 0), (window, 0)]), times).ravel()
    starts = np.arange(len(ends) + 1) * (window + horizon)
    order = series.rows(places.ravel())
    return replace(series, starts=starts, order=order, times=times, repeated=repeated.ravel(), after_a_gap=None)


def steps_with_rows(series: Series, window: int) -> np.ndarray:
    """For series as `around` gives them: whether each step of each horizon has a row of its own."""
    assert series.repeated is not None
    return ~series.repeated.reshape(len(series.lengths), -1)[:, window:]


class CalendarColumn(WindowedColumn):
    """The times of each window and of its horizon. Those past the examples' own rows follow from the calendar."""

    def __init__(self, times: StoredColumn, cut: Cut, horizon: int, key: str) -> None:
        super().__init__(times, cut.runs, 0, cut.window + horizon)
        self._cut, self._horizon, self.key, self.dtype = cut, horizon, key, np.dtype(np.float64)
        self.shape = self.largest = (cut.window + horizon, 1)

    def on(self, runs: Runs) -> Column:
        return CalendarColumn(self.stored, self._cut._replace(runs=runs), self._horizon, self.key)

    def staged(self, staged: Staged) -> Column:
        return CalendarColumn(staged.get(self.stored, self.stored), self._cut, self._horizon, self.key)

    def take(
        self, rows: np.ndarray, fill: object = 0, dtype: np.dtype | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        series, span = self._cut.series, self._cut.span
        assert series.calendar and series.times is not None
        times = series.times[self.runs.places(rows)[:, None] + np.arange(span)]
        if span < self.largest[0]:
            times = np.hstack([times, series.calendar.after(times[:, -1], self._horizon)])
        return times[..., None].astype(dtype or self.dtype, copy=False)

    def scan_share(self, share: Share) -> Iterator[tuple[int, np.ndarray]]:
        return self._scan_in_order_of_time(share)
