"""Give the files of one table the same columns, though some lack a header or a column."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.schema import TableLayout
from tapetrain.formats.sources import Source
from tapetrain.formats.tables.table import match_names


def laid_out(source: Source, layout: TableLayout, keeps_empty_rows: bool = False) -> Source:
    """Read a file as the training data was read. Rows with no header then get its names."""
    if source.table and source.table.has_header and all(name.isdecimal() for name in source.arrays):
        layout = replace(layout, has_header=True)  # As pandas saves a frame whose columns have no names.
    source = source.with_table(lambda table: table.laid_out_as(layout, keeps_empty_rows))
    if (
        source.table
        and not source.table.has_header
        and not set(source.arrays) <= set(layout.columns) | set(layout.inputs)
    ):
        raise InputError(f"{source.path} has no header, and {len(source.arrays):,} columns. {layout.advice()}")
    return source


def with_one_header(sources: list[Source], keys: Collection[str], known: TableLayout | None) -> list[Source]:
    """`keys` are the names in the settings. Numbers there declare that the first row is no header."""
    first, table = sources[0], sources[0].table
    if known and table and not (table.has_header and match_names(known.inputs, first.arrays)):
        return [laid_out(source, known) for source in sources]
    numbers = [str(place) for place in range(len(first.arrays))]
    is_numbered = bool(keys) and all(key in numbers and key not in first.arrays for key in keys)
    if is_numbered or (table and not table.has_header):
        layout = TableLayout(tuple(numbers if is_numbered else first.arrays), (), has_header=False)
        return [laid_out(source, replace(layout, separator=source.separator)) for source in sources]
    layout = TableLayout(tuple(first.arrays), tuple(first.arrays), separator=first.separator)
    return [laid_out(it, layout) if it.table and not it.table.has_header else it for it in sources]


def with_all_columns(sources: list[Source], ignored: Collection[str]) -> tuple[list[Source], list[str]]:
    """Give each file the columns that only others have, with missing values. Also return those columns."""
    names = list(sources[0].arrays)
    for source in sources[1:]:
        held = set(match_names(names, source.arrays).values())
        names += [name for name in source.arrays if name not in held]
    lacking = [_lacking(source, names) for source in sources]
    skipped = set(match_names(ignored, names).values())
    if all(set(of_source) - skipped for of_source in lacking):  # A column may have been renamed.
        other = next(source for source in sources if not _lacking(source, sorted(set(lacking[0]) - skipped)[:1]))
        raise InputError(
            f"{sources[0].path} has no column {some(lacking[0])}, and {other.path} has no column "
            f"{some(_lacking(other, names))}. Name the columns alike, or put these in ignore_keys."
        )
    filled = [_with_empty(source, absent) for source, absent in zip(sources, lacking, strict=True)]
    return filled, list(dict.fromkeys(name for of_source in lacking for name in of_source))


def _lacking(source: Source, names: Sequence[str]) -> list[str]:
    held = match_names(names, source.arrays)
    return [name for name in names if name not in held]


def _with_empty(source: Source, names: list[str]) -> Source:
    if source.table and names:
        source.table.add_constants(dict.fromkeys(names, ""))
    # Until it is converted, a table's column is only a name.
    return replace(source, arrays=source.arrays | dict.fromkeys(names, next(iter(source.arrays.values()))))
