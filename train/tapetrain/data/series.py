"""The rows of some series in the order of their times, and the reading of those times."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.base.zones import to_local
from tapetrain.data.calendar import Calendar
from tapetrain.data.per_row import PerRow, hashes_of_ids
from tapetrain.formats.columns import Column, Share

_HOUR = 3600


@dataclass(frozen=True, eq=False)
class Series:
    """All series of a split. A place counts their rows end to end, each series in the order of time."""

    starts: np.ndarray  # Each one's first place, and then the number of rows.
    order: np.ndarray | None = None  # The row at each place. None if the rows were saved in that order.
    times: np.ndarray | None = None  # By place.
    calendar: Calendar | None = None
    most_repeated: int = 0  # Up to so many missing steps are filled with the row before them.
    repeated: np.ndarray | None = None  # By place: whether it fills such a step.
    after_a_gap: np.ndarray | None = None  # By place: whether more steps than that are missing before it.

    @classmethod
    def sorted_by(cls, keys: list[np.ndarray], times: np.ndarray | None) -> "Series":
        """Each array has a value for each row. Rows with equal `keys` are one series."""
        order = np.lexsort([*([] if times is None else [times]), *reversed(keys)])
        changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        starts = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(order)]])
        return cls(starts, order, None if times is None else times[order])

    def repeats(self) -> np.ndarray:
        """The places that have the time of the one before."""
        assert self.times is not None
        return np.setdiff1d(np.flatnonzero(np.diff(self.times) == 0) + 1, self.starts)

    def conflicts(self, contents: Callable[[], np.ndarray]) -> np.ndarray:
        """The repeats that are no copies. `contents` gives a hash of each row."""
        if not len(places := self.repeats()):
            return places
        return places[contents()[self.rows(places)] != contents()[self.rows(places - 1)]]

    def is_in_a_repeated_hour(self, places: np.ndarray, zone: str | None) -> np.ndarray:
        """Whether these repeats can come from clocks that were put back, as they are early on a Sunday."""
        assert self.times is not None
        times = to_local(self.times[places], zone).astype(np.int64).astype("M8[s]")
        in_the_season = np.isin(times.astype("M8[M]").astype(int) % 12 + 1, (3, 4, 9, 10, 11))
        on_the_night = np.is_busday(times.astype("M8[D]"), "Sun") & (times.astype(int) % (24 * _HOUR) < 4 * _HOUR)
        before = self.times[places] - self.times[np.maximum(places - 2, 0)]
        return in_the_season & on_the_night & (before > 0) & (before <= _HOUR)

    def without(self, places: np.ndarray) -> "Series":
        assert self.order is not None and self.times is not None
        starts = self.starts - np.searchsorted(places, self.starts)
        return Series(starts, np.delete(self.order, places), np.delete(self.times, places))

    def on(self, calendar: Calendar | None, most_repeated: int) -> "Series":
        """Mark the steps that the calendar has and the rows lack, so that no window splices two stretches."""
        if calendar is None or self.times is None:
            return self
        missing = np.append(calendar.missing_after(self.times), 0)
        missing[self.starts[1:] - 1] = 0
        series = replace(self, calendar=calendar, most_repeated=most_repeated)
        if not missing.any():
            return series
        copies = 1 + np.where(missing <= most_repeated, missing, 0)
        places = np.concatenate([[0], np.cumsum(copies)])
        repeated, after_a_gap = np.ones(places[-1], bool), np.zeros(places[-1], bool)
        repeated[places[:-1]], after_a_gap[places[1:][missing > most_repeated]] = False, True
        order = np.repeat(self.rows(np.arange(len(copies))), copies) if repeated.any() else self.order
        filled = replace(series, starts=places[self.starts], order=order, times=np.repeat(self.times, copies))
        return replace(filled, repeated=repeated, after_a_gap=after_a_gap)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    def rows(self, places: np.ndarray) -> np.ndarray:
        return places if self.order is None else self.order[places]

    def series_of(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, places, side="right") - 1


def read_groups(column: Column, per_row: PerRow) -> np.ndarray:
    """A hash of each row's group."""
    chunks = column.scan_share(Share())
    return per_row.collected(((start, hashes_of_ids(chunk.reshape(-1))) for start, chunk in chunks), np.uint64)


def holds_dates(column: Column) -> bool:
    return column.dtype.kind in "MSU" or any(part.type == "date" for part in column.table_columns)


def zone_of(column: Column) -> str | None:
    return column.table_columns[0].zone if column.table_columns else None


def is_empty(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else np.isin(values, ["" if values.dtype.kind != "S" else b""])


def read_unlabelled(labels: list[Column], per_row: PerRow) -> np.ndarray | None:
    """Whether each row lacks all of its labels. None if one of them cannot be missing, or if no row has any."""
    if not labels or any(column.dtype.kind not in "fS" for column in labels):
        return None
    unlabelled = np.ones(per_row.rows, bool)
    for column in labels:
        for start, chunk in column.scan_share(Share()):
            unlabelled[start : start + len(chunk)] &= is_empty(chunk).reshape(len(chunk), -1).all(axis=1)
    return unlabelled if unlabelled.any() and not unlabelled.all() else None


def read_missing(columns: list[Column], per_row: PerRow) -> np.ndarray | None:
    """Whether each row has NaN in one of these columns. None if no row has. Slow storage is not searched."""
    missing = None
    for column in (column for column in columns if column.dtype.kind == "f" and not column.slow):
        chunks = column.scan_share(Share())
        flags = ((start, np.isnan(chunk).reshape(len(chunk), -1).any(axis=1)) for start, chunk in chunks)
        if (found := per_row.collected(flags, np.uint8)).any():
            missing = found > 0 if missing is None else missing | (found > 0)
    return missing


def read_times(column: Column, per_row: PerRow) -> np.ndarray:
    """Each row's time: a number as it is, and a date in seconds since 1970."""
    chunks = column.scan_share(Share())
    return per_row.collected(((start, _times(column, start, chunk.reshape(-1))) for start, chunk in chunks), np.float64)


def _times(column: Column, start: int, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        times = values.astype(np.float64)
    else:
        try:
            dates = values if values.dtype.kind == "M" else values.astype(str).astype("M8[us]")
        except ValueError as error:
            raise InputError(f"{column.origin} is the time_key, and needs dates such as 2024-03-01: {error}.") from None
        times = (dates - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")
    if not (known := np.isfinite(times)).all():
        raise InputError(f"{column.locate(start + int(known.argmin()))} has no time. Fill it in, or drop the row.")
    return times
