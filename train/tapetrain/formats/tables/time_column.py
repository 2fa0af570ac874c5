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
from tapetrain.formats.tables.dates import are_since_1970, is_named_like_a_time, start_of_period
from tapetrain.formats.tables.table import Cells
from tapetrain.formats.tables.text import BadCell, as_text, plain

_OFFSET = r":\d\d(?:\.\d+)? ?(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?$"
# Many zones change their clocks on the same days. These are tried first, since people know their names.
_USUAL_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
)
_WITH_A_YEAR = r"^(?:.*[^0-9.]|.*[A-Za-z]\.)?(?P<year>(?:19|20)[0-9]{2})(?:\.0|[^0-9.].*)?$"
_YEAR_NAME = re.compile(r"((fiscal|financial|calendar|iso).?)?(year|yr|fy)", re.IGNORECASE)
_PART_NAME = re.compile(r"((fiscal|financial|calendar|iso).?)?(quarter|qtr|month|week).*", re.IGNORECASE)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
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
    """Make a column one of dates if it holds such as 202403 or Q1 2024, or seconds or smaller units since 1970."""
    if (numbers := _whole_numbers(column, cells)) is None:
        return column
    if column.type == "category":
        return TableColumn(column.name, "date", "float64")
    ends = [str(end) for end in (numbers.min(), numbers.max())]
    if (format := _FORMATS_BY_DIGITS.get(len(ends[0]))) and ends[0] >= "19" and ends[1] < "21":
        with suppress(ValueError):
            if all(datetime.strptime(text, format).strftime(format) == text for text in numbers.astype(str)):
                return TableColumn(column.name, "date", "float64", format)
    return TableColumn(column.name, "date", "float64") if are_since_1970(numbers) else column


def counts_time(column: TableColumn, cells: pa.Array, groups: pa.Array | None) -> bool:
    """Whether a column of whole numbers or periods is the time, by its name and by how its values follow each other."""
    if (numbers := _whole_numbers(column, cells)) is None or len(steps := np.diff(np.unique(numbers))) < 2:
        return False
    series = _series(groups, len(numbers))
    if np.unique([series, numbers], axis=1).shape[1] < 0.9 * len(numbers):
        return False
    moves = _moves(numbers, series)
    has_the_name = is_named_like_a_time(column.name)
    is_even = np.mean(steps == steps.min()) > 0.6
    if as_date(column, cells).type == "date":
        return has_the_name or bool(is_even) or column.type == "category"
    # A day of the year runs one way too, but starts again.
    starts_again = len(moves) and 0.8 < max(np.mean(moves > 0), np.mean(moves < 0)) < 1
    return has_the_name and bool(is_even) and not starts_again


def out_of_order(cells: Cells, groups: pa.Array | None) -> str | None:
    """The column that shows a series' rows not to run forwards: one of years, or of the months within those years."""
    for name, values in cells.items():
        found = pc.extract_regex(as_text(values), _WITH_A_YEAR)
        if found.null_count or not len(found):
            continue
        series = _series(groups, len(values))
        moves = np.sign(_moves(found.field("year").cast(pa.int64()).to_numpy(), series))
        # Numbers near 2000 may be anything, so under another name they must mostly fall.
        if moves.sum() < -0.5 * np.count_nonzero(moves) or (_YEAR_NAME.fullmatch(name) and (moves < 0).any()):
            return name
        for part in filter(_PART_NAME.fullmatch, cells if _YEAR_NAME.fullmatch(name) else ()):
            if (places := _places_in_a_year(cells[part])) is not None:
                # A year goes round its months once, though it may begin in July.
                turns = (_moves(places, series) % (places.max() + 1))[moves == 0].sum() / (places.max() + 1)
                if turns > np.count_nonzero(moves) + len(np.unique(series)):
                    return part
    return None


def _places_in_a_year(cells: pa.Array) -> np.ndarray | None:
    """Rank months, weeks or quarters, which may be such as 3, Q3 or March."""
    texts = [(text or "").strip().lower() for text in as_text(cells).to_pylist()]
    with suppress(ValueError):
        numbers = [_MONTHS.index(text[:3]) if text.isalpha() else float(text.lstrip("mqw")) for text in texts]
        return np.unique(numbers, return_inverse=True)[1]
    return None


def _series(groups: pa.Array | None, rows: int) -> np.ndarray:
    if groups is None:
        return np.zeros(rows)
    return as_text(groups).dictionary_encode(null_encoding="encode").indices.to_numpy()


def _moves(numbers: np.ndarray, series: np.ndarray) -> np.ndarray:
    """The changes from each row to the next one of its series."""
    order = np.argsort(series, kind="stable")
    return np.diff(numbers[order])[np.diff(series[order]) == 0]


def _whole_numbers(column: TableColumn, cells: pa.Array) -> np.ndarray | None:
    """Periods give their seconds since 1970."""
    with suppress(BadCell):
        if column.type == "category":
            if not all(start_of_period((text or "").strip()) for text in as_text(cells).unique().to_pylist()):
                return None
            column = replace(column, type="date")
        numbers = np.asarray(values_of(replace(column, dtype="float64"), cells))
        if (numbers == np.rint(numbers)).all() and np.abs(numbers).max() < 2**63:
            return numbers.astype(np.int64)
    return None
