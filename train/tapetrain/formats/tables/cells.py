"""What cells mean: from an Arrow array of any type to numbers, dates or text, for files and for requests."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapetrain.base.schema import CODE, MISSING, WHOLE_WITH_A_POINT, TableColumn
from tapetrain.base.zones import from_local
from tapetrain.formats.tables import dates, numbers
from tapetrain.formats.tables.table import MAX_CELL_BYTES
from tapetrain.formats.tables.text import EMPTY, BadCell, as_floats, as_text, plain, with_nulls

_MISSING = pa.array(sorted(MISSING))
_THREE_DECIMALS = re.compile(r"-?[0-9]+\.[0-9]{3}")


def values_of(column: TableColumn, cells: pa.Array, file_mark: str | None = ".") -> np.ndarray | pa.Array:
    """Give numbers and dates as floats, with NaN for missing. Give the other types as text, empty for missing."""
    if column.type == "date":
        return _as_seconds(plain(cells), column)
    if column.type != "number":
        return _as_words(cells, column)
    with np.errstate(over="ignore"):
        values = as_numbers(cells, column, file_mark).astype("float32" if column.dtype == "float32" else "float64")
    if (infinite := np.isinf(values)).any():
        raise BadCell(int(infinite.argmax()), "which is infinite or too large. Replace it, or leave the cell empty")
    if column.is_percent and column.span:
        _refuse_bare_percentages(values, cells, column.span)
    return values


def _refuse_bare_percentages(values: np.ndarray, cells: pa.Array, span: tuple[float, float]) -> None:
    """Refuse a number such as 40 that is nearer to the training values as 40% than as it stands."""
    as_it_stands, as_percent = (np.abs(it - np.clip(it, *span)) for it in (values, values / 100))
    has_sign = pc.match_substring(as_text(cells), "%").fill_null(False).to_numpy(zero_copy_only=False)
    if (is_bare := (as_percent < as_it_stands) & ~has_sign).any():
        raise BadCell(int(is_bare.argmax()), "which has no % sign, unlike the training data. Write 12% or 0.12, not 12")


def as_numbers(cells: pa.Array, column: TableColumn, file_mark: str | None = ".") -> np.ndarray:
    cells = plain(cells)
    if pa.types.is_decimal(cells.type):
        return as_floats(cells.cast(pa.string()))  # Through its digits, it is rounded as a CSV's cell is.
    if _holds_numbers(cells) or pa.types.is_boolean(cells.type):
        return as_floats(cells)
    return numbers.of_text(as_text(cells), column, file_mark)


def of_json(cells: list[Any], are_numbers: bool) -> pa.Array:
    """Spell JSON's values as text. Among numbers, 1.125 gets another digit, so that it is never read as 1125."""
    if nested := [row for row, cell in enumerate(cells) if isinstance(cell, list | dict)]:
        raise BadCell(nested[0], "which is no single value")

    def spelt(cell: Any) -> bytes:
        text = "" if cell is None else str(cell)
        is_ambiguous = are_numbers and isinstance(cell, float) and _THREE_DECIMALS.fullmatch(text)
        return (text + "0" if is_ambiguous else text).encode(errors="replace")

    return pa.array(list(map(spelt, cells)), pa.string())


def _holds_numbers(cells: pa.Array) -> bool:
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)


def _as_words(cells: pa.Array, column: TableColumn) -> pa.Array:
    """An id or a path stays exactly as it is. serving/cleaning.py does the rest alike, inside the SavedModel."""
    text = as_text(cells)
    if (pc.max(lengths := pc.binary_length(text)).as_py() or 0) > MAX_CELL_BYTES:
        row = pc.index(pc.greater(lengths, MAX_CELL_BYTES), True).as_py()
        raise BadCell(row, f"which is over the limit of {MAX_CELL_BYTES:,} bytes for a cell. Shorten it")
    if column.type in ("id", "image"):
        return text
    text = pc.utf8_trim_whitespace(text)
    if pc.string_is_ascii(text).false_count:  # An accent can be stored in two ways, and so can a space.
        text = _respelt(text, lambda cell: unicodedata.normalize("NFC", cell).replace("\u00a0", " "))
    if column.type == "category":
        if pc.ends_with(text, ".0").true_count:
            text = pc.replace_substring_regex(text, WHOLE_WITH_A_POINT, r"\1")
        text = pc.if_else(pc.is_in(text, _MISSING), EMPTY, text)
    if codes := column.codes:
        text = _respelt(text, lambda cell: codes.get(match[1], cell) if (match := re.match(CODE, cell)) else cell)
    return text


def _respelt(text: pa.Array, respell: Callable[[str], str]) -> pa.Array:
    encoded = text.dictionary_encode()
    return pa.array(list(map(respell, encoded.dictionary.to_pylist())), pa.string()).take(encoded.indices)


def _as_seconds(cells: pa.Array, column: TableColumn) -> np.ndarray:
    """Give dates as the seconds since 1970, to a microsecond, and times of day as those since midnight."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return _seconds(cells, column.zone)
    text, format = with_nulls(as_text(cells)), column.date_format
    if format in (None, dates.DAY_FIRST, dates.MONTH_FIRST, dates.COMPACT):
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                text[:8].cast(pa.timestamp("us", zone))  # A cast that fails is slow, so a few are tried first.
                return _seconds(text.cast(pa.timestamp("us", zone)), column.zone)
        with suppress(pa.ArrowInvalid):
            text[:8].cast(pa.float64())
            if not np.isinf(seconds := dates.of_numbers(as_floats(text), column)).any():
                return seconds
    encoded = text.dictionary_encode()
    spellings = encoded.dictionary.to_pylist()
    # Until training has settled a column, its own cells may show whether the day comes first.
    reader = dates.DateReader(column, None if column.span else dates.order_shown_by(spellings))
    found = []
    for number, spelling in enumerate(spellings):
        found.append(reader.seconds(spelling))
        if found[-1] is None:
            raise BadCell(pc.index(encoded.indices, number).as_py(), reader.fault(spelling))
    return as_floats(pa.array(found, pa.float64()).take(encoded.indices))


def _seconds(moments: pa.Array, usual_zone: str | None) -> np.ndarray:
    zone = getattr(moments.type, "tz", None)
    seconds = as_floats(moments.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())) / 10**6
    return seconds if zone else from_local(seconds, usual_zone)
