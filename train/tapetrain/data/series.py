"""Find the series in rows of data, by their files or by group_key, and put each in the order of time_key."""

from dataclasses import dataclass, replace

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.base.peers import ALONE, Peers
from tapetrain.data.calendar import Calendar
from tapetrain.data.per_row import PerRow, hashes_of_ids
from tapetrain.formats.columns import Column, Share

_MOST_REPEATED_TIMES = 0.3  # A change of the clocks repeats a few.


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
    def find(cls, file_rows: list[int], groups: Column | None, times: Column | None, peers: Peers = ALONE) -> "Series":
        """Find the series. That of a group may go on from file to file, unless the hosts have different files."""
        borders, per_row = np.cumsum([0, *file_rows]), PerRow(sum(file_rows), peers)
        if not (groups or times):
            return cls(borders)
        when = read_times(times, per_row) if times else None
        files = np.repeat(np.arange(len(file_rows), dtype=np.int32), file_rows)
        keys = [files] if not groups or peers.count > 1 else []
        keys += [_numbered(read_groups(groups, per_row))] if groups else []
        order = np.lexsort([*([] if when is None else [when]), *reversed(keys)])
        changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        starts = np.concatenate([[0], np.flatnonzero(changes) + 1, borders[-1:]])
        if times and when is not None:
            when = when[order]
            _refuse_repeats(times, when, changes, bool(groups))
        is_sorted = np.isin(borders, starts).all() and (np.diff(order) == 1).all()
        return cls(starts, None if is_sorted else order, when)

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


def _numbered(groups: np.ndarray) -> np.ndarray:
    """Number the groups in the order in which they first appear."""
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    return firsts[numbers]


def _refuse_repeats(column: Column, times: np.ndarray, changes: np.ndarray, has_groups: bool) -> None:
    repeats = (np.diff(times) == 0) & ~changes
    if repeats.sum() > _MOST_REPEATED_TIMES * len(times):
        cure = "Give each series a value of its own in" if has_groups else "If they are of several series, set"
        raise InputError(
            f"{repeats.sum():,} rows of {column.origin} have the time of another row, but a series has one row per "
            f"time step. {cure} group_key. To keep the rows in their order, whatever their times, set time_key=[]."
        )


def read_groups(column: Column, per_row: PerRow) -> np.ndarray:
    """A hash of each row's group."""
    chunks = column.scan_share(Share())
    return per_row.collected(((start, hashes_of_ids(chunk.reshape(-1))) for start, chunk in chunks), np.uint64)


def holds_dates(column: Column) -> bool:
    return column.dtype.kind in "MSU" or any(part.type == "date" for part in column.table_columns)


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
