"""Turn series with a row per time step into examples: sliding windows, and the labels that go with them."""

from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.peers import ALONE, Peers
from tapetrain.data import future
from tapetrain.data.calendar import Calendar
from tapetrain.data.examples import Cut, Examples
from tapetrain.data.ordering import find_series
from tapetrain.data.per_row import PerRow
from tapetrain.data.series import Series, holds_dates, read_missing, read_unlabelled, zone_of
from tapetrain.formats.columns import Column
from tapetrain.formats.pieces import MAX_EXAMPLE_BYTES
from tapetrain.formats.tables.dates import of_digits
from tapetrain.formats.windows import Runs, WindowedColumn

_LEAST_STEP = 0.75  # As a share of the usual one. February, and a day on which the clocks change, are longer.


@dataclass(frozen=True)
class Windows:
    window: int
    stride: int = 1
    horizon: int = 0
    group_key: str | None = None
    time_key: str | None = None
    calendar: Calendar | None = None  # Of the training data.
    most_repeated: int = 0  # Up to so many missing steps are filled with the row before them.
    future_inputs: tuple[str, ...] = ()  # The inputs that are known in advance, and span the horizon too.
    calendar_input: str | None = None  # The input that holds the times of the window and the horizon.

    @classmethod
    def of(cls, examples: Examples) -> "Windows | None":
        """How these examples were cut."""
        if (cut := examples.cut) is None:
            return None
        group, time = (column.key if column else None for column in (examples.groups, examples.times))
        horizon, series = cut.span - cut.window, cut.series
        known = examples.known_ahead
        dated = next((name for name in known if isinstance(examples.inputs[name], future.CalendarColumn)), None)
        windows = cls(cut.window, cut.runs.stride, horizon, group, time, series.calendar, series.most_repeated)
        return replace(windows, future_inputs=tuple(name for name in known if name != dated), calendar_input=dated)

    def __str__(self) -> str:
        return f"window={self.window}, stride={self.stride}, horizon={self.horizon}"

    def cut(self, rows: Examples, peers: Peers = ALONE, needs_labels: bool = True, literally: bool = False) -> Examples:
        """Cut each series into windows, but none across a gap. `literally` is as for `find_series`."""
        series = self._series(rows, peers, literally)
        span = self.window + (self.horizon if rows.labels or self.future_inputs else 0)
        counts = self._counts(rows, series.lengths, span)
        runs = Runs(series.starts[:-1][counts > 0], counts[counts > 0], self.stride, series.order)
        if self.horizon and span == self.window:
            runs = _with_the_last_windows(runs, series.starts[1:][counts > 0] - span)
        per_row = PerRow(sum(file.rows for file in rows.files), peers)
        unlabelled = read_missing(list(rows.labels.values()), per_row) if needs_labels else None
        # NaN in the inputs is a gap too, if the labels have one and the model takes no NaN.
        refused = None if unlabelled is None or rows.takes_nan else read_missing(list(rows.inputs.values()), per_row)
        runs = self._between_gaps(rows, Cut(series, runs, self.window, span), unlabelled, refused)
        return self._examples(rows, Cut(series, runs, self.window, span))

    def cut_last(self, rows: Examples) -> Examples:
        """Cut only the window that ends at each series' last label. The rows after that one are its future."""
        series = self._series(rows, ALONE)
        unlabelled = read_unlabelled(list(rows.labels.values()), PerRow(sum(file.rows for file in rows.files)))
        ends = future.ends_of_the_past(series, unlabelled)
        firsts = ends[self._counts(rows, ends - series.starts[:-1], self.window) > 0] - self.window
        runs = Runs(firsts, np.ones_like(firsts), self.stride, series.order)
        ends = self._between_gaps(rows, Cut(series, runs, self.window, self.window), None, None).firsts + self.window
        last = future.around(series, ends, self.window, self.horizon)
        runs = Runs(last.starts[:-1], np.ones_like(ends), self.stride, last.order)
        cut = Cut(last, runs, self.window, self.window + self.horizon)
        self._check_future(rows, series, ends, future.steps_with_rows(last, self.window))
        return self._examples(replace(rows, labels={}), cut)

    def _check_future(self, rows: Examples, series: Series, ends: np.ndarray, has_a_row: np.ndarray) -> None:
        if self.future_inputs and (without := np.count_nonzero(~has_a_row.any(axis=1))):
            columns = [rows.inputs[name] for name in self.future_inputs]
            known = [it.name for column in columns for it in column.table_columns] or [it.key for it in columns]
            raise InputError(
                f"The model reads {console.some(known)} over its horizon, but {rows.files[0].path} has no row for "
                f"those steps in {without:,} of {len(ends):,} series. After the last label, add up to "
                f"{console.counted(self.horizon, 'row')} with those values and an empty label."
            )
        last_rows = series.starts[series.series_of(ends - 1) + 1]
        filling = np.zeros(0) if series.repeated is None else np.flatnonzero(series.repeated)
        later = last_rows - ends - (np.searchsorted(filling, last_rows) - np.searchsorted(filling, ends))
        if unused := int(later.sum() - has_a_row.sum()):
            console.warn(
                f"Left out {console.counted(unused, 'row')} of {rows.files[0].path}: the model forecasts only "
                f"{console.counted(self.horizon, 'step')} past the last label. For more, train with a longer horizon."
            )

    def _series(self, rows: Examples, peers: Peers, literally: bool = False) -> Series:
        for column in rows.columns:
            self._check(column, len(rows.files))
        if self.time_key and not (rows.times or literally):
            raise InputError(
                f"{rows.files[0].path} has no {self.time_key!r}, by which the model's rows are put in order. "
                "Add the times under that name."
            )
        series = find_series(rows, peers, literally)
        if not rows.times or series.times is None:
            return series
        times, of_dates = series.times, holds_dates(rows.times)
        # A table's column has been read as dates already, if it holds such numbers as 20240329.
        may_be_digits = not (of_dates or rows.times.table_columns or literally)
        if may_be_digits and (not self.calendar or self.calendar.of_dates) and not np.isnan(of_digits(times)).any():
            times, of_dates = of_digits(times), True
        calendar = self.calendar or Calendar.of(times, series.starts, of_dates, zone_of(rows.times))
        series = replace(series, times=times)
        if not literally:
            self.refuse_a_shorter_step(series, str(rows.files[0].path))
        return series.on(calendar, self.most_repeated)

    def refuse_a_shorter_step(self, series: Series, where: str) -> None:
        """Refuse a series in which most rows follow each other well within one of the training data's steps."""
        if not (self.calendar and self.calendar.is_regular) or series.times is None:
            return
        moves = np.diff(series.times)
        moves[series.starts[1:-1] - 1] = np.inf
        short = np.flatnonzero(moves < _LEAST_STEP * self.calendar.step)
        counts = np.bincount(series.series_of(short), minlength=len(series.lengths))
        if ((2 * counts >= series.lengths) & (series.lengths >= self.window)).any():
            spelt = (lambda step: timedelta(seconds=step)) if self.calendar.of_dates else "{:g}".format
            raise InputError(
                f"The model was trained on steps of {spelt(self.calendar.step)}, but {where} has a series with steps "
                f"of {spelt(np.median(moves[short]))}. Add up or average its rows to the model's step."
            )

    def _between_gaps(
        self, rows: Examples, cut: Cut, unlabelled: np.ndarray | None, refused: np.ndarray | None
    ) -> Runs:
        """Leave out the windows that touch a gap. The two arrays have a flag for each row."""
        series, runs, labels_from = cut.series, cut.runs, self.window - (not self.horizon)
        if series.after_a_gap is None and unlabelled is None:
            return runs
        firsts, every_place = runs.places(np.arange(runs.borders[-1])), np.arange(series.starts[-1])

        def any_within(flags: np.ndarray | None, start: int, stop: int) -> np.ndarray:
            if flags is None:
                return np.zeros(len(firsts), bool)
            before = np.concatenate([[0], np.cumsum(flags)])
            return before[firsts + stop] > before[firsts + start]

        def by_place(flags: np.ndarray | None) -> np.ndarray | None:
            return None if flags is None else flags[series.rows(every_place)]

        touches = any_within(series.after_a_gap, 1, cut.span)
        touches |= any_within(by_place(refused), 0, self.window)
        touches |= any_within(by_place(unlabelled), labels_from, cut.span)
        touches |= any_within(series.repeated, labels_from, cut.span)
        cause, cure = "missing labels", ""
        if series.repeated is not None:  # Some times are missing.
            cause = "missing times" if unlabelled is None else "missing labels or times"
            cure = " To take the rows as they come, set time_key=[]."
        if touches.all():
            raise InputError(f"With {self}, every window of {rows.files[0].path} touches {cause}. Shorten it.{cure}")
        if touches.any():
            left_out = f"{touches.sum():,} of {console.counted(len(firsts), 'window')}"
            console.warn(f"Left out {left_out} in {rows.files[0].path}: they touch {cause}.")
        firsts = firsts[~touches]
        breaks = (np.diff(firsts) != self.stride) | (np.diff(series.series_of(firsts)) > 0)
        begins = np.flatnonzero(np.append(True, breaks))
        return Runs(firsts[begins], np.diff(begins, append=len(firsts)), self.stride, series.order)

    def doubts_about(self, series: Examples) -> list[str]:
        """Warnings for inputs that look like many series side by side, or like windows."""
        return [
            f"Each row of {column.origin} has the shape {column.shape}, and window takes it for one time step. "
            "If each row is a series, save each as a file of its own, or as rows with a group_key."
            for column in series.inputs.values()
            if len(column.shape) == 2 and column.largest[0] >= self.window
        ]

    def _counts(self, rows: Examples, lengths: np.ndarray, span: int) -> np.ndarray:
        """How many windows each series gives."""
        short = np.flatnonzero(lengths < span)
        if len(short):
            longest = short[lengths[short].argmax()]
            name = f"the longest such group of {rows.groups.origin}" if rows.groups else rows.files[longest].path
            cause = f"With {self}, an example needs {span:,} rows, but {name} has {lengths[longest]:,}"
            if len(short) == len(lengths):
                raise InputError(
                    f"{cause}. A series has one row per time step. Give a longer one, or train with a shorter window."
                )
            noun = "group" if rows.groups else "file"
            console.warn(f"{cause}. So {console.counted(len(short), noun)} will give no example.")
        return np.maximum((lengths - span) // self.stride + 1, 0)

    def _check(self, column: Column, files: int) -> None:
        if column.ragged or len(column.stored.pieces) != files:
            raise InputError(
                f"window needs arrays with one row per time step, all of one shape, but {column.origin} holds "
                "examples that were saved one by one or that differ in shape. Save each series as a file of its own."
            )
        size = max(self.window, self.horizon) * column.stored.pieces[0].row_bytes
        if size > MAX_EXAMPLE_BYTES:
            raise InputError(
                f"A window of {column.origin} would be {console.size(size)}; the limit is "
                f"{console.size(MAX_EXAMPLE_BYTES)}. Shorten window."
            )

    def _examples(self, rows: Examples, cut: Cut) -> Examples:
        def from_row(column: Column, offset: int, length: int | None) -> Column:
            return WindowedColumn(column.stored, cut.runs, offset, length)

        label_row = self.window - 1 + (cut.span > self.window)
        label_length = self.horizon if self.horizon > 1 else None
        per_position = rows.weights and rows.weights.shape not in ((), (1,))
        # A window counts for the file in which its series begins.
        file_starts = np.cumsum([0, *(file.rows for file in rows.files)])
        first_rows = cut.series.rows(cut.series.starts[cut.series.series_of(cut.runs.firsts)])
        files = np.searchsorted(file_starts, first_rows, side="right") - 1
        counts = np.bincount(files, cut.runs.counts, len(rows.files)).astype(np.int64).tolist()
        inputs = {
            name: from_row(column, 0, cut.span if name in self.future_inputs else self.window)
            for name, column in rows.inputs.items()
        }
        if (name := self.calendar_input) and rows.times:
            inputs[name] = future.CalendarColumn(rows.times.stored, cut, self.horizon, name)
        return replace(
            rows,
            cut=cut,
            inputs=inputs,
            labels={name: from_row(column, label_row, label_length) for name, column in rows.labels.items()},
            weights=rows.weights and from_row(rows.weights, label_row, label_length if per_position else None),
            groups=rows.groups and cut.at_the_end(rows.groups),
            times=rows.times and cut.at_the_end(rows.times),
            files=tuple(file._replace(rows=count) for file, count in zip(rows.files, counts, strict=True)),
        )


def _with_the_last_windows(runs: Runs, lasts: np.ndarray) -> Runs:
    """Add each series' very last window where the stride passes over it, since that one forecasts the future."""
    passed = lasts[(lasts - runs.firsts) % runs.stride > 0]
    firsts, counts = np.append(runs.firsts, passed), np.append(runs.counts, np.ones_like(passed))
    order = np.argsort(firsts)
    return replace(runs, firsts=firsts[order], counts=counts[order])
