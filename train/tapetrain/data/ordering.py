"""Find the series in rows of data, by group_key or by their files, and give each one row for each of its times."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.peers import Peers
from tapetrain.data.calendar import Calendar
from tapetrain.data.examples import Examples
from tapetrain.data.per_row import PerRow, hashes_of, mixed
from tapetrain.data.series import Series, holds_dates, read_groups, read_times, zone_of
from tapetrain.formats.columns import Share

_MOST_SHARED_TIMES = 0.2  # Files that share more of their times are not meant as parts of one series.
_MOST_SKIPS = 0.4  # A weekend is a skip after a fifth of the rows, and one of two parts has one after half.


def find_series(rows: Examples, peers: Peers, literally: bool) -> Series:
    """With `literally`, files are never joined unless by group_key, and a row that repeats a time stays."""
    file_rows = [file.rows for file in rows.files]
    borders, per_row = np.cumsum([0, *file_rows]), PerRow(sum(file_rows), peers)
    if not (rows.groups or rows.times):
        return Series(borders)
    times = read_times(rows.times, per_row) if rows.times else None
    files = np.repeat(np.arange(len(file_rows), dtype=np.int32), file_rows)
    # A series cannot go on from one host's files to another's.
    keys = [files] if not rows.groups or peers.count > 1 else []
    keys += [_numbered(read_groups(rows.groups, per_row))] if rows.groups else []
    series = Series.sorted_by(keys, times)
    if times is not None and not literally:
        contents = cache(lambda: _contents(rows, per_row))
        if not rows.groups and len(file_rows) > 1:
            series = _joined(rows, series, Series.sorted_by([np.zeros_like(files)], times), contents, peers)
        series = _without_repeats(rows, series, contents)
    is_as_saved = series.starts[-1] == borders[-1] and (np.diff(series.rows(np.arange(borders[-1]))) == 1).all()
    return replace(series, order=None) if is_as_saved and np.isin(borders, series.starts).all() else series


def _numbered(groups: np.ndarray) -> np.ndarray:
    """Number the groups in the order in which they first appear."""
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    return firsts[numbers]


def _contents(rows: Examples, per_row: PerRow) -> np.ndarray:
    """A hash of each row's values."""
    hashes = per_row.zeros(np.uint64)
    for key, column in enumerate(rows.columns):
        for start, chunk in column.scan_share(Share()):
            hashes[start : start + len(chunk)] += mixed(hashes_of(chunk), key)
    return per_row.added_up(hashes)


def _joined(rows: Examples, by_file: Series, whole: Series, contents: Callable[[], np.ndarray], peers: Peers) -> Series:
    """The `whole` series if the files are its parts, or else a series for each file."""
    assert by_file.times is not None and whole.times is not None
    own, common = (Calendar.of(it.times, it.starts, False) for it in (by_file, whole) if it.times is not None)
    outside_the_longest = by_file.starts[-1] - by_file.lengths.max()
    if len(whole.conflicts(contents)) - len(by_file.conflicts(contents)) > _MOST_SHARED_TIMES * outside_the_longest:
        # Files that skip many of each other's times are parts of several series. As one, they will be refused.
        return whole if common and np.mean(common.missing_after(by_file.times) > 0) > _MOST_SKIPS else by_file
    firsts, lasts = by_file.times[by_file.starts[:-1]], by_file.times[by_file.starts[1:] - 1]
    interleave = (np.sort(firsts)[1:] < np.sort(lasts)[:-1]).any()
    if interleave and own and own.is_regular and not (common and common.is_regular):
        return by_file  # Such as sensors, each of which reports on a minute of its own.
    if interleave and peers.count > 1:
        raise InputError(
            f"{rows.files[0].path} and the other files are parts of one series, whose windows would need rows from "
            "several hosts. Give every host all files, with sharded=false."
        )
    return by_file if peers.count > 1 else whole


def _without_repeats(rows: Examples, series: Series, contents: Callable[[], np.ndarray]) -> Series:
    """Leave out copies of a row, and the hour that a clock shows twice. Any other repeated time is refused."""
    assert rows.times and series.times is not None
    if not len(repeats := series.repeats()):
        return series
    conflicts = series.conflicts(contents)
    if holds_dates(rows.times):
        conflicts = conflicts[~series.is_in_a_repeated_hour(conflicts, zone_of(rows.times))]
    where = rows.times.locate(int(series.rows(conflicts if len(conflicts) else repeats)[0]))
    if len(conflicts):
        cure = "Give each series a value of its own in" if rows.groups else "If they are of several series, set"
        raise InputError(
            f"{where} has the time of another row, but other values ({console.counted(len(conflicts), 'such row')} in "
            f"all). A series has one row per time step. {cure} group_key; or add such rows up, or keep one. To take "
            "the rows in their order, whatever their times, set time_key=[]."
        )
    console.warn(
        f"Left out {console.counted(len(repeats), 'row')} with the time of an earlier one, as a copy of it or from "
        f"the hour that a change of the clocks repeats. {where} is the first."
    )
    return series.without(repeats)
