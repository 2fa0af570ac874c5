"""Decide each column's type from its first values. It is done on text, so every format of a table gives the same."""

import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from tapetrain.base.errors import InputError
from tapetrain.base.schema import HAN_AND_KANA, MISSING, UNSPACED, TableColumn
from tapetrain.formats.pictures import is_a_picture
from tapetrain.formats.sources import Source
from tapetrain.formats.tables import dates
from tapetrain.formats.tables.cells import as_numbers
from tapetrain.formats.tables.converting import held_names
from tapetrain.formats.tables.numbers import LIKE_A_NUMBER
from tapetrain.formats.tables.table import Cells, Table
from tapetrain.formats.tables.text import BadCell, as_text, with_nulls

_MOST_ROWS, _MOST_CELLS = 10_000, 2_000_000
_FEW = 20  # With fewer values than this in the first rows, a column is read on.
_NEARLY_ALL = 0.8
_MAY_BE_CLASSES = ("None", "none", "nil")
_INDEX = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|index|rownames|row ?_?(number|num|no)", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(.*[^a-z])?(id|uuid|guid|key))|.*[a-z](Id|ID)|(?i:id[^a-z].*|(customer|user|row|order)id)")


class Typed(BaseModel):
    column: TableColumn
    missing: float = 0  # The share, in the first rows.
    is_stated: bool = False  # Whether its type was given. As a label, even NA is then a class.
    useless: str = ""  # Why it is no input by default.
    is_bool: bool = False  # As true and false.
    is_typed_bool: bool = False  # In the file itself.
    is_quantity: bool = False  # Numbers with fractions or with many values, unlike those of classes.
    twins: list[str] = []  # Two words that differ only in case.
    as_label: TableColumn | None = None  # How it is read as a label, if that differs.
    counts_time: bool = False  # Whole numbers that may be a series' time, such as years.
    doubtful_word: str | None = None  # Such as None, beside a few whole numbers: a class, or a missing value.


def find_types(
    sources: Sequence[Source], names: Sequence[str], given: Mapping[str, str], is_literal: bool
) -> dict[str, Typed]:
    """`given` has the setting column_types. With `is_literal`, 20240530 is a number, and 13:08 or 很好吃 is a word."""
    samples, stored, rows, marks = _first_rows(sources, names)
    if not rows:
        raise InputError(f"{sources[0].path} names its columns, but has no row. Save at least one.")
    present = {name: with_nulls(text).drop_null() for name, text in samples.items()}
    shares = {name: 1 - len(present[name]) / rows for name in names}
    if rows == _row_limit(names):
        later = _sparse_values(sources, [name for name in names if len(present[name]) < _FEW])
        samples, present = samples | later, present | later
    found = {}
    for name in names:
        if given.get(name) == "image" or (not (name in given or is_literal) and are_paths(present[name])):
            found[name] = Typed(column=TableColumn(name, "image", "string"), missing=shares[name])
            continue
        typed = _typed(name, samples[name], present[name], stored.get(name, pa.null()), given.get(name), is_literal)
        if typed.column.type == "date":
            typed.column = TableColumn(name, "date", "float64", _date_format(sources, name, present[name], given))
        if not is_literal:
            typed = _with_spelling(typed, samples[name], present[name], given.get(name))
        if typed.column.type == "number":
            typed.column = replace(typed.column, decimal_mark=marks[name].decimal, groups_thousands=marks[name].groups)
            typed.column = replace(typed.column, is_percent=bool(pc.ends_with(present[name], "%").true_count))
        is_exact = any(source.table and source.table.has_exact_labels for source in sources)
        found[name] = typed.model_copy(update={"missing": shares[name], "is_stated": name in given or is_exact})
    return found


def are_paths(values: pa.Array) -> bool:
    """Whether nearly all values name picture files. A job fetches nothing from the web, so a URL is none."""
    paths = [text for text in values[:100].to_pylist() if is_a_picture(text) and not re.match("https?://", text)]
    return len(paths) > _NEARLY_ALL * len(values[:100])


class _Marks(NamedTuple):
    decimal: str | None = None
    groups: bool = False  # Whether the other mark groups thousands.


def _how_telling(marks: _Marks) -> int:
    return marks.groups + bool(marks.decimal)


def _marks_in(table: Table, name: str, cells: pa.Array) -> _Marks:
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        return _Marks(".")
    text, mark = as_text(cells), table.decimal_mark(name) or "."
    other = "," if mark == "." else "."
    groups = (
        pc.match_substring(text, other).true_count
        and pc.match_substring_regex(text, f"[0-9][{other}][0-9]{{3}}").true_count
    )
    is_shown = groups or mark == "," or pc.match_substring(text, mark).true_count
    return _Marks(mark if is_shown else None, bool(groups))


def _with_spelling(typed: Typed, sample: pa.Array, present: pa.Array, given: str | None) -> Typed:
    """Know times of day, dates such as 20240530, and labels such as 01 by how they are spelt."""
    column, distinct = typed.column, present.unique().to_pylist()
    may_be_a_date = given in (None, "date") and bool(distinct)
    if may_be_a_date and all(map(dates.is_a_time_of_day, distinct)):
        return Typed(column=TableColumn(column.name, "date", "float64", dates.TIME_OF_DAY), as_label=column)
    if given or column.type != "number" or typed.is_bool or not distinct:
        return typed
    has_eight_digits = len(distinct) > 1 and all(re.fullmatch(r"[0-9]{8}(\.0)?", text) for text in distinct)
    if has_eight_digits and not np.isnan(dates.of_digits(np.array(distinct, np.float64))).any():
        return Typed(column=TableColumn(column.name, "date", "float64", dates.COMPACT), as_label=column)
    if not typed.is_quantity and all(text.isdecimal() for text in distinct):
        if any(len(text) > 1 and text.startswith("0") for text in distinct):
            typed.as_label = TableColumn(column.name, "category", "string")
        typed.doubtful_word = next((word for word in sample.unique().to_pylist() if word in _MAY_BE_CLASSES), None)
    return typed


def _row_limit(names: Sequence[str]) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // len(names))


def batches_of(sources: Sequence[Source], names: Sequence[str]) -> Generator[tuple[Table, Cells], None, None]:
    for source in sources:
        spellings = held_names(source, names)
        if source.table:
            with closing(source.table.batches(list(spellings.values()))) as batches:
                for cells in batches:
                    yield source.table, {name: cells[spelling] for name, spelling in spellings.items()}


def _first_rows(
    sources: Sequence[Source], names: Sequence[str]
) -> tuple[Cells, dict[str, pa.DataType], int, dict[str, _Marks]]:
    """Give the cells as text, each column's stored type, the number of rows, and each column's marks."""
    marks = dict.fromkeys(names, _Marks())
    parts: dict[str, list[pa.Array]] = {name: [pa.array([], pa.string())] for name in names}
    stored, rows, limit = dict[str, pa.DataType](), 0, _row_limit(names)
    with closing(batches_of(sources, names)) as batches:
        for table, cells in batches:
            for name in names:
                parts[name].append(_text(table, name, cells[name][: limit - rows]))
                stored.setdefault(name, cells[name].type)
                marks[name] = max(marks[name], _marks_in(table, name, cells[name][: limit - rows]), key=_how_telling)
            rows = min(rows + len(cells[names[0]]), limit)
            if rows == limit:
                break
    return {name: pa.concat_arrays(arrays) for name, arrays in parts.items()}, stored, rows, marks


def first_values(sources: Sequence[Source], names: Sequence[str]) -> Cells:
    """The first rows of these columns as text, with nulls for missing values."""
    return {name: with_nulls(text) for name, text in _first_rows(sources, names)[0].items()}


def _sparse_values(sources: Sequence[Source], names: list[str]) -> Cells:
    """Read on until each of these sparse columns has shown a few values."""
    found = {name: pa.array([], pa.string()) for name in names}
    with closing(batches_of(sources if names else (), names)) as batches:
        for table, cells in batches:
            for name in (name for name in names if len(found[name]) < _FEW):
                more = with_nulls(_text(table, name, cells[name])).drop_null()
                found[name] = pa.concat_arrays([found[name], more])[:_FEW]
            if all(len(values) == _FEW for values in found.values()):
                break
    return found


def _text(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Spell cells as text. Numbers get a decimal point, since files may differ in that."""
    try:
        text = as_text(cells)
    except BadCell as bad:
        cell = str(cells[bad.row].as_py())[:80]
        raise InputError(f"{table.path} has {cell!r} in the column {name!r}, {bad.fault}.") from None
    if table.decimal_mark(name) != ",":
        return text
    with_point = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    return pc.if_else(pc.match_substring_regex(pc.utf8_trim_whitespace(text), LIKE_A_NUMBER), with_point, text)


def _typed(
    name: str, sample: pa.Array, present: pa.Array, stored: pa.DataType, given: str | None, is_literal: bool
) -> Typed:
    is_bool = bool(len(present)) and pc.match_substring_regex(present, "(?i)^(true|false)$").false_count == 0
    type = given or ("number" if is_bool else _type_of(sample, present, stored, is_literal))
    if type == "number":
        typed = _numbers(name, present)
        typed.is_bool, typed.is_typed_bool = is_bool, pa.types.is_boolean(stored)
    elif type in ("category", "text"):
        typed = Typed(column=TableColumn(name, type, "string"))  # type: ignore[arg-type]
        words = present.unique().to_pylist()
        by_case = {word.casefold(): word for word in words}
        twins = (
            [word, by_case[word.casefold()]] for word in words if len(word) > 1 and by_case[word.casefold()] != word
        )
        typed.twins = next(twins, [])
        all_differ = len(words) == len(present) > 1
        if all_differ and (ID_NAME.fullmatch(name) or (type == "category" and 2 * len(present) > len(sample) >= _FEW)):
            typed.useless = "a unique id"
    else:
        typed = Typed(column=TableColumn(name, "date", "float64"))
    if type != "date" and (_INDEX.fullmatch(name) and (name.startswith("__") or len(present.unique()) == len(present))):
        typed.useless = "row numbers"
    if given:
        typed.useless = ""
    if not len(present) and type == "number":
        typed.useless = "empty"
    return typed


def _type_of(sample: pa.Array, present: pa.Array, stored: pa.DataType, is_literal: bool) -> str:
    if pa.types.is_timestamp(stored) or pa.types.is_date(stored):
        return "date"
    if pa.types.is_dictionary(stored) and not pa.types.is_temporal(stored.value_type):  # A Categorical of pandas.
        return "category"
    if not len(present):  # Only words such as none, which may be categories.
        return "category" if len(set(pc.utf8_trim_whitespace(sample).to_pylist()) - MISSING) > 1 else "number"
    counted = present.value_counts()
    values, counts = counted.field("values"), counted.field("counts").to_numpy()
    numbers = pc.match_substring_regex(values, f"{LIKE_A_NUMBER}|^[-+]?(?i:inf|infinity)$").to_numpy(False)
    if _are_nearly_all(numbers, counts):
        # Codes such as 01234 are no quantities.
        are_codes = pc.match_substring_regex(values, "^0[0-9]{2,}$").true_count and pc.utf8_is_digit(values).true_count
        return "category" if are_codes and not pc.match_substring_regex(values, "[.,]").true_count else "number"
    texts = values.to_pylist()
    if _are_nearly_all(np.array(list(map(dates.looks_like_a_date, texts))), counts):
        return "date"
    spaced = np.average([len(text.split()) for text in texts], weights=counts)
    words = spaced if is_literal else max(spaced, np.average(list(map(_unspaced_words, texts)), weights=counts))
    # Names of places and products run to a few words in an unspaced script, so many of those are still categories.
    most_categories = min(len(present) / 2, 200) if spaced >= 2.5 else len(present) / 2
    is_varied = len(texts) > most_categories or (words >= 6 and len(texts) > _FEW)
    return "text" if words >= 2.5 and is_varied else "category"


def _unspaced_words(text: str) -> float:
    """About how many words it has in scripts that put no spaces between them. Digits count against, as in a code."""
    letters, of_short_words, digits = (len(re.findall(f"[{kind}]", text)) for kind in (UNSPACED, HAN_AND_KANA, "0-9"))
    return (letters + of_short_words - digits) / 4  # Two characters to a word in Chinese, and four in Thai.


def _are_nearly_all(chosen: np.ndarray, counts: np.ndarray) -> bool:
    """Whether nearly all cells are among the chosen values, or the rest are a few words such as "unknown"."""
    return counts[chosen].sum() >= _NEARLY_ALL * counts.sum() or (chosen.sum() > _FEW and (~chosen).sum() <= 3)


def _numbers(name: str, present: pa.Array) -> Typed:
    values = np.zeros(0)
    with suppress(BadCell):  # The conversion will name its line.
        values = as_numbers(present, TableColumn(name, "number", "float64"))
    if not len(values := values[np.isfinite(values)]):
        return Typed(column=TableColumn(name, "number", "float32"))
    # float32 has seven digits. They must not all go to an offset, as in timestamps and meter readings.
    low, high = np.quantile(values, [0.1, 0.9])
    size = max(abs(low), abs(high))
    needs_float64 = np.abs(values).max() > 2**24 or 0 < high - low < size / 1024
    whole, distinct = bool((values == np.rint(values)).all()), len(np.unique(values))
    typed = Typed(column=TableColumn(name, "number", "float64" if needs_float64 else "float32"))
    typed.is_quantity = not whole or distinct > _FEW
    if whole and len(present.unique()) == len(values) > 1:
        counts_rows = len(values) >= _FEW and "year" not in name.lower()
        is_gapless = (np.diff(values) == 1).all() or (values.min() in (0, 1) and np.ptp(values) == len(values) - 1)
        if counts_rows and is_gapless:
            typed.useless = "row numbers"
        elif ID_NAME.fullmatch(name) or (np.abs(values).max() > 2**53 and np.ptp(values) > size / 2):
            typed.useless = "a unique id"
    return typed


def _date_format(sources: Sequence[Source], name: str, present: pa.Array, given: Mapping[str, str]) -> str | None:
    if "%" in given.get(name, ""):
        return given[name]
    texts = present.unique().to_pylist()
    if texts and all(re.fullmatch(r"\d{4}", text) for text in texts):
        return "%Y"
    if not (doubtful := next(filter(dates.needs_an_order, texts), None)):
        return None
    later = (_text(table, name, cells[name]).unique().to_pylist() for table, cells in batches_of(sources, [name]))
    if order := dates.order_shown_by(text.strip() for text in chain(texts, chain.from_iterable(later))):
        return order
    raise InputError(
        f"The column {name!r} of {sources[0].path} has dates such as {doubtful!r}, and none shows whether the day or "
        f'the month comes first. Write them like 2024-03-01, or set column_types to {{"{name}": "{dates.DAY_FIRST}"}} '
        f'or to {{"{name}": "{dates.MONTH_FIRST}"}}.'
    )
