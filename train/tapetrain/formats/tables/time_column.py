"""What more there is to know of a column that may be a series' time: its zone, or that its whole numbers are times."""

import re
import zoneinfo
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapetrain.base import zones
from tapetrain.base.schema import TableColumn
from tapetrain.formats.sources import Source
from tapetrain.formats.tables.cells import values_of
from tapetrain.formats.tables.column_types import batches_of
from tapetrain.formats.tables.table import Cells
from tapetrain.formats.tables.text import BadCell, as_text, plain

_OFFSET = r":\d\d(?:\.\d+)? ?(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?$"
# Many zones change their clocks on the same days. These are tried first, since people know their names.
_USUAL_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
)
_NAME = re.compile(r"(.*[^a-z])?(date|time|datetime|timestamp|day|week|month|year|period|step|t|ts|ds)([^a-z].*)?")
_FORMATS_BY_DIGITS = {6: "%Y%m", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def with_zone(sources: Sequence[Source], column: TableColumn) -> TableColumn:
    """Add the zone of the column's type, or else one whose clocks agree with every offset that its cells show."""
    offsets: dict[float, float] = {}  # By moment.
    with closing(batches_of(sources, [column.name])) as batches, suppress(BadCell):  # The conversion will name it.
        for _, cells in batches:
            values = plain(cells[column.name])
            if pa.types.is_temporal(values.type):
                return replace(column, zone=getattr(values.type, "tz", None))
            text = pc.utf8_trim_whitespace(as_text(values)).unique()
            if not len(text := text.filter(pc.match_substring_regex(text, _OFFSET))):
                break
            moments, parts = np.asarray(values_of(column, text)), pc.extract_regex(text, _OFFSET)
            for row in np.unique(moments // 86_400, return_index=True)[1]:
                sign, hours, minutes = parts[row].as_py().values()
                offsets[moments[row]] = int(sign + "1") * (3600 * int(hours) + 60 * int(minutes or 0))
    return replace(column, zone=_zone_with(offsets)) if offsets else column


def _zone_with(offsets: dict[float, float]) -> str:
    first, *others = set(offsets.values())
    if not others:
        return f"{'-' if first < 0 else '+'}{abs(first) // 3600:02}:{abs(first) // 60 % 60:02}"
    for name in (*_USUAL_ZONES, *sorted(zoneinfo.available_timezones())):
        zone = zones.named(name)
        if all(zones.offset_at(moment, zone) == offset for moment, offset in offsets.items()):
            return name
    return "UTC"


def first_cells(sources: Sequence[Source], names: Sequence[str]) -> Cells:
    with closing(batches_of(sources, names)) as batches:
        return next(batches)[1]


def as_date(column: TableColumn, cells: pa.Array) -> TableColumn:
    """Make a column of numbers one of dates if they are such as 202403, or seconds or smaller units since 1970."""
    if (numbers := _whole_numbers(column, cells)) is None:
        return column
    ends = [str(end) for end in (numbers.min(), numbers.max())]
    if (format := _FORMATS_BY_DIGITS.get(len(ends[0]))) and ends[0] >= "19" and ends[1] < "21":
        with suppress(ValueError):
            if all(datetime.strptime(text, format).strftime(format) == text for text in numbers.astype(str)):
                return TableColumn(column.name, "date", "float64", format)
    is_since_1970 = any(numbers.min() / unit > 3e8 and numbers.max() / unit < 3e9 for unit in (1, 1e3, 1e6, 1e9))
    return TableColumn(column.name, "date", "float64") if is_since_1970 else column


def counts_time(column: TableColumn, cells: pa.Array, groups: pa.Array | None) -> bool:
    """Whether a column of whole numbers is the time, by its name and by how its values follow each other."""
    if (numbers := _whole_numbers(column, cells)) is None or len(steps := np.diff(np.unique(numbers))) < 2:
        return False
    series = np.zeros(len(numbers)) if groups is None else as_text(groups).dictionary_encode().indices.to_numpy()
    if np.unique([series, numbers], axis=1).shape[1] < 0.9 * len(numbers):
        return False
    order = np.argsort(series, kind="stable")
    moves = np.diff(numbers[order])[np.diff(series[order]) == 0]
    has_the_name = bool(_NAME.fullmatch(re.sub("(?<=[a-z])(?=[A-Z])", "_", column.name).lower()))
    is_even = np.mean(steps == steps.min()) > 0.6
    if as_date(column, cells).type == "date":
        return has_the_name or bool(is_even)
    # A day of the year runs one way too, but starts again.
    starts_again = len(moves) and 0.8 < max(np.mean(moves > 0), np.mean(moves < 0)) < 1
    return has_the_name and bool(is_even) and not starts_again


def runs_backwards(cells: pa.Array) -> bool:
    """Whether a column's values begin with a year, as 2024 and 2024Q1 do, and fall from row to row."""
    text = as_text(cells)
    if pc.match_substring_regex(text, r"^(19|20)[0-9]{2}($|[- ]?[A-Za-z])").false_count:
        return False
    moves = np.sign(np.diff(pc.rank(text, tiebreaker="dense").to_numpy().astype(np.int64)))
    return bool(moves.any() and moves.sum() < -0.5 * np.count_nonzero(moves))


def _whole_numbers(column: TableColumn, cells: pa.Array) -> np.ndarray | None:
    with suppress(BadCell):
        numbers = np.asarray(values_of(replace(column, dtype="float64"), cells))
        if (numbers == np.rint(numbers)).all() and np.abs(numbers).max() < 2**63:
            return numbers.astype(np.int64)
    return None
