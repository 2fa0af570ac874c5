"""Find from a CSV's first lines how it is laid out: its separator, its header and its decimal marks."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.names import serving_name
from tapetrain.base.schema import TableLayout
from tapetrain.formats.pictures import is_a_picture
from tapetrain.formats.tables import dates
from tapetrain.formats.tables.numbers import LIKE_A_NUMBER
from tapetrain.formats.tables.table import match_names
from tapetrain.formats.tables.text import NO_NUMBER

_SEPARATORS = "\t;|,"  # The comma loses a tie, since it may be a decimal mark.
_MOST_ROWS, _MOST_CELLS, _MOST_TITLE_ROWS = 1000, 20_000, 20
_NUMBER = re.compile(LIKE_A_NUMBER)
_SPELT_VALUES = ("true", "false", "inf", "-inf", "infinity")
# Where a mark cannot be one that groups thousands.
_DECIMAL = r"\D?\s?(\d*M(\d\d?|\d{4,})|(0|\d{4,}|\d{1,3}([O ']\d{3})+)M\d+|\d{1,3}(O\d{3}){2,})([eE][-+]?\d+)?\s?\D?"
_SHOWS_MARK = {
    mark: re.compile(_DECIMAL.replace("M", f"[{mark}]").replace("O", f"\\{other}")) for mark, other in (".,", ",.")
}


class Layout(NamedTuple):
    separator: str
    names: list[str]
    has_header: bool
    lines_before: int  # The lines above the first row of data.
    is_prose: bool = False  # If so, each row is one text, which may hold the separator.


class _Row(NamedTuple):
    cells: list[str]
    lines_before: int
    last_line: int
    as_written: list[str]


def find_layout(head: str, is_whole: bool, expected: TableLayout | None = None) -> Layout | None:
    """`head` is the start of the file, or all of it. Give None if it has no row."""
    if expected and (layout := _as_in_training(head, is_whole, expected)):
        return layout
    by_separator = {separator: _rows(head, separator, is_whole) for separator in _SEPARATORS}
    separator = max(_SEPARATORS, key=lambda separator: _agreement(by_separator[separator]))
    if not _agreement(by_separator[separator]):
        separator = ";" if _is_one_column_with_commas(by_separator[";"]) else ","
    elif separator == "," and _is_one_column_with_commas(by_separator[";"]):
        separator = ";"
    if not (rows := by_separator[separator]):
        return None
    width = _usual_width(rows)
    full = [row for row in rows if len(row.cells) == width]
    first = next((place for place, row in enumerate(full) if not _is_a_title(row.cells)), 0)
    header, below = full[first], [row.cells for row in full[first + 1 :]]
    if _is_a_header(header.cells, below):
        return Layout(separator, header.cells, True, header.last_line)
    above = rows[: rows.index(full[0])]
    if above and len(above[-1].cells) == width - 1 > 1 and _is_a_header(above[-1].cells, []):
        # Either each row ends in a separator, or it starts with a name of its own, as R writes.
        names = ["", *above[-1].cells] if any(row.cells[-1] for row in full) else [*above[-1].cells, ""]
        return Layout(separator, names, True, above[-1].last_line)
    return Layout(separator, [str(place) for place in range(width)], False, rows[0].lines_before)


def _as_in_training(head: str, is_whole: bool, expected: TableLayout) -> Layout | None:
    """Find the training data's header. Without one, the number of cells tells which columns the rows hold."""
    separators = list(dict.fromkeys([expected.separator, *(mark for mark in _SEPARATORS if mark in head)]))
    wanted = [*expected.columns, *expected.inputs]
    for separator in separators if expected.has_header else ():
        for row in _rows(head, separator, most=_MOST_TITLE_ROWS):
            found = match_names(wanted, row.cells).keys() | {name for name in wanted if serving_name(name) in row.cells}
            words = [name for name in found if not _is_a_value(name)]
            # Names that are numbers could be a row's values, unless they are all there in their order.
            is_numbered = len(row.cells) > 2 and row.cells in expected.by_width.values() and not row.lines_before
            if found.issuperset(expected.inputs) and (words or is_numbered):
                return _with_header(head, separator, row)
            if words and not row.lines_before and not any(map(_is_a_value, row.cells)):
                return None  # A header that lacks some columns.
    if expected.texts and len(expected.inputs) == 1:
        rows = [row.as_written for row in _rows(head, expected.separator, is_whole)]
        if len(set(map(len, rows))) > 1 or any(_is_one_text(cells, expected) for cells in rows):
            return Layout(expected.separator, list(expected.texts), False, 0, is_prose=True)
    for separator in separators:
        first = next((cells for cells in reader_of(head, separator, quotes=True) if cells), [""])
        if names := expected.by_width.get(len(first)):
            if _names_its_pictures_differently(names, _rows(head, separator, is_whole), expected):
                return None
            for row in _rows(head, separator, is_whole) if expected.texts else ():
                if len(row.cells) == len(names) and (word := _false_label(names, row.cells, expected)):
                    raise InputError(
                        f"Line {row.lines_before + 1:,} has no header above it, and {word[:80]!r} where the label "
                        f"would be. If that is part of {some(expected.texts)}, put quotes around the text."
                    )
            return Layout(separator, names, False, 0)
    return None


def _names_its_pictures_differently(names: list[str], rows: list[_Row], expected: TableLayout) -> bool:
    """Whether the first row is a header after all, since pictures are named only below it."""
    places = [place for place, name in enumerate(names) if name in expected.pictures]
    named = [any(map(is_a_picture, row.cells[place : place + 1])) for place in places[:1] for row in rows[:2]]
    return named == [False, True]


def text_in(cells: list[str], expected: TableLayout) -> str:
    """The only input of a model of text, in a row with no header. No other row has a say."""
    if _is_one_text(cells, expected):
        return expected.separator.join(cells)
    return cells[expected.by_width[len(cells)].index(expected.texts[0])]


def _is_one_text(cells: list[str], expected: TableLayout) -> bool:
    """Whether the row's separators are the text's own punctuation, and set no label or id apart."""
    names = expected.by_width.get(len(cells))
    if not names or len(cells) == 1 or _false_label(names, cells, expected):
        return True
    others = [cell.strip() for name, cell in zip(names, cells, strict=True) if name not in expected.texts]
    # People put a space after a comma, and programs do not.
    return any(cell.startswith(" ") for cell in cells[1:]) and not any(map(_is_a_value, others))


def _false_label(names: list[str], cells: list[str], expected: TableLayout) -> str | None:
    """A cell in a label's place that is no class and no number."""
    labels = {column.name for column in expected.labels}.difference(expected.inputs)
    words = (cell.strip() for name, cell in zip(names, cells, strict=True) if name in labels)
    return next(
        (it for it in words if not (it in NO_NUMBER or it.lower() in expected.classes or _is_a_value(it))), None
    )


def _with_header(head: str, separator: str, header: _Row) -> Layout | None:
    """None unless the rows below have the header's width. Then only the whole layout can tell which cell is which."""
    below = [row for row in _rows(head, separator, most=_MOST_TITLE_ROWS) if row.last_line > header.last_line]
    is_regular = not below or len(below[0].cells) == len(header.cells)
    return Layout(separator, header.cells, True, header.last_line) if is_regular else None


def flat_rows(text: str) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of a CSV of numbers, which may be too wide for a table. The header may be empty."""
    lines = text.removeprefix("\ufeff").rstrip().splitlines()
    first = next(filter(str.strip, lines), "")
    separator = next(mark for mark in _SEPARATORS if mark in first or mark == ",")
    rows = [cells or [""] for cells in reader_of(lines, separator, quotes=True)]
    if separator in first:  # In a single column, an empty line is a missing value.
        rows = [cells for cells in rows if len(cells) > 1 or cells[0].strip()]
    words = (cell.strip() for cell in (rows[0] if rows else ()))
    if rows and not any(_is_a_value(cell) or cell in NO_NUMBER or cell.lower() in _SPELT_VALUES for cell in words):
        return [cell.strip() for cell in rows[0]], rows[1:]
    return [], rows


def reader_of(text: str | Iterable[str], separator: str, quotes: bool, strict: bool = False) -> Any:
    lines = io.StringIO(text, newline="") if isinstance(text, str) else text
    return csv.reader(
        lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE, strict=strict
    )


def has_stray_quotes(head: str, separator: str) -> bool:
    """Whether quotes are plain text here, as in a database's dump: every line is one row, unless they join lines."""
    if '"' not in head or separator not in "\t|":
        return False
    lines = [line for line in head.split("\n")[:-1] if line.strip()]
    widths = {line.count(separator) for line in lines}
    with suppress(csv.Error):
        return len(widths) == 1 and widths != {0} and len(list(reader_of(lines, separator, quotes=True))) < len(lines)
    return len(widths) == 1


def _rows(head: str, separator: str, is_whole: bool = True, most: int = _MOST_ROWS) -> list[_Row]:
    reader, rows, line = reader_of(head, separator, quotes=not has_stray_quotes(head, separator)), [], 0
    try:
        for cells in islice(reader, most):
            if any(trimmed := [cell.strip() for cell in cells]):
                rows.append(_Row(trimmed, line, reader.line_num, cells))
            line = reader.line_num
    except csv.Error:  # A huge cell. The reader of the whole file will name it.
        return rows
    return rows if is_whole else rows[:-1] or rows


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 3), width), default=1)


def _agreement(rows: list[_Row]) -> int:
    """How many rows have the usual number of cells, if that is more than one."""
    width = _usual_width(rows)
    return sum(len(row.cells) == width for row in rows) * (width > 1)


def _is_one_column_with_commas(rows: list[_Row]) -> bool:
    """Whether the lines are one name, and then numbers such as 1,5."""
    lines = [row.cells[0] for row in rows if len(row.cells) == 1]
    is_named = len(lines) == len(rows) > 1 and "," not in lines[0] and not _is_a_value(lines[0])
    return is_named and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in lines[1:])


def _is_a_title(cells: list[str]) -> bool:
    """Whether a row is mostly empty. A spreadsheet fills a title up with separators."""
    filled = [place for place, cell in enumerate(cells) if cell]
    is_gapless = len(filled) > 2 and filled[-1] - filled[0] == len(filled) - 1
    return len(cells) > 1 and (filled == [0] or (2 * len(filled) < len(cells) and not is_gapless))


def _is_a_value(cell: str) -> bool:
    return bool(_NUMBER.match(cell)) or dates.looks_like_a_date(cell)


def _is_a_header(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row has no number or date, or else has a word above a column of them."""
    if not any(map(_is_a_value, cells)) or (len(cells) > 2 and cells == list(map(str, range(len(cells))))):
        return True
    for cell, *column in zip(cells, *below[:20], strict=True):
        values = [value for value in column if value not in NO_NUMBER]
        if cell not in NO_NUMBER and not _is_a_value(cell) and values and all(map(_is_a_value, values)):
            return True
    return False


def decimal_marks(head: str, is_whole: bool, layout: Layout) -> list[str | None]:
    """Each column's own mark. One whose cells show none gets the mark of the others, if they agree."""
    rows = [row.cells for row in _rows(head, layout.separator, is_whole) if row.last_line > layout.lines_before]
    rows = [cells for cells in rows if len(cells) == len(layout.names)][: max(_MOST_CELLS // len(layout.names), 50)]
    own = [_mark_shown_by(column) for column in zip(*rows, strict=True)] or [None] * len(layout.names)
    shown = set(filter(None, own))
    usual = shown.pop() if len(shown) == 1 else "." if layout.separator == "," else None
    return [mark or usual for mark in own]


def _mark_shown_by(column: Iterable[str]) -> str | None:
    cells = {cell for cell in column if "." in cell or "," in cell}
    points, commas = (sum(bool(_SHOWS_MARK[mark].fullmatch(cell)) for cell in cells) for mark in ".,")
    return "," if commas > points else "." if points else None
