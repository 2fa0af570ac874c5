"""Convert the chosen columns of tables into arrays in scratch space, in one pass and in flat memory."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from isal import isal_zlib
from pydantic import BaseModel

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.hardware import host_cores
from tapetrain.base.peers import ALONE, Peers
from tapetrain.base.schema import CODE, TableColumn
from tapetrain.formats.members import Member, MemberElsewhere, Rows, StoredRows
from tapetrain.formats.pictures.files import Paths, array_of
from tapetrain.formats.sources import Array, Source
from tapetrain.formats.tables.cells import values_of
from tapetrain.formats.tables.store import ConvertedMember, NumberRows, Spool, TextRows
from tapetrain.formats.tables.table import Cells, Table, match_names
from tapetrain.formats.tables.text import BadCell
from tapetrain.storage import scratch
from tapetrain.storage.spans import MOST_THREADS, ahead

T = TypeVar("T")
_MOST_CODES = 10_000


@dataclass(frozen=True)
class Bundle:
    """Columns of one type that become one array."""

    key: str
    columns: tuple[TableColumn, ...]
    is_input: bool = False  # Any other bundle is one column, and has no axis for columns.
    needed: bool = False  # Whether a row with a missing value here is left out,
    filler: float | str | None = None  # unless this can stand in, and the row has another needed value.
    refusal: str = ""  # If a missing value is an error: what to do about it.
    is_read_often: bool = False  # If so, its pictures are kept in scratch space once they are decoded.

    @property
    def is_text(self) -> bool:
        return self.columns[0].dtype == "string"


class Seen(BaseModel):
    """What the conversion saw of one column of one file."""

    missing: int = 0
    values: list[str] = []  # Up to two different ones.
    longest: int = 1
    span: list[float] = []  # The least and the greatest value, if there is any.
    codes: list[str] = []  # The first categories that are whole numbers.
    exact_type: str | None = None  # A NumPy type that holds every value exactly. Empty if there is none.


class Converted(BaseModel):
    """What one file came to. Hosts tell each other this."""

    rows: int = 0
    left_out: int = 0
    seen: dict[str, list[Seen]]  # By key.
    checksums: dict[str, tuple[int, int]]


class Conversion:
    """The converted files of one split."""

    def __init__(self, sources: Sequence[Source], bundles: Sequence[Bundle], peers: Peers = ALONE) -> None:
        self._sources, self._bundles = sources, {bundle.key: bundle for bundle in bundles}
        names = list(dict.fromkeys(column.name for bundle in bundles for column in bundle.columns))
        spellings = [held_names(source, names) for source in sources]
        own: list[Any] = [None] * len(sources)
        self._first_rows, self._peers, done = [], peers, 0
        with scratch.blaming_the_folder():
            self._writers = {bundle.key: _Writer(bundle) for bundle in bundles}
            with console.progress("Reading tables", 0, "rows") as progress:
                for number, source in enumerate(sources):
                    self._first_rows.append(done)
                    if source.table:
                        own[number] = self._convert(source.table, spellings[number], progress).model_dump()
                        done += own[number]["rows"]
        told = zip(*peers.gather(own), strict=True)
        self.files = [Converted(**next(filter(None, versions))) for versions in told]
        self.rows, self.left_out = sum(file.rows for file in self.files), sum(file.left_out for file in self.files)

    def seen(self, key: str, place: int) -> list[Seen]:
        return [file.seen[key][place] for file in self.files if file.rows]

    def settled(self, bundle: Bundle) -> Bundle:
        """The bundle with what these files hold in its columns, where no earlier table has settled that."""
        converted, columns = [column.name for column in self._bundles[bundle.key].columns], []
        for column in bundle.columns:
            seen = self.seen(bundle.key, converted.index(column.name))
            ends = [end for file in seen for end in file.span]
            span = column.span or ((min(ends), max(ends)) if ends else None)
            codes = column.vocabulary or tuple(dict.fromkeys(code for file in seen for code in file.codes))
            missing = sum(file.missing for file in seen) / max(self.rows, 1)
            columns.append(replace(column, span=span, vocabulary=codes, missing=missing))
        return replace(bundle, columns=tuple(columns))

    def sources(self, bundles: Sequence[Bundle]) -> list[Source]:
        """The files as sources of arrays. `bundles` may have fewer columns than were converted."""
        arrays = {bundle.key: list(self._arrays(self.settled(bundle))) for bundle in bundles}
        return [
            replace(source, arrays={key: of_files[number] for key, of_files in arrays.items()})
            for number, source in enumerate(self._sources)
        ]

    def _arrays(self, bundle: Bundle) -> Iterator[Array]:
        if not (shape := bundle.columns[0].pixels):
            yield from (Array(bundle.key, (member,)) for member in self._members(bundle))
            return
        key, column, of_paths = bundle.key, bundle.columns[0], list(self._members(bundle))
        paths = [
            Paths(member.stored, member.dtype, member.shape[0], source.path, source.table.folder)
            if source.table and isinstance(member, ConvertedMember)
            else None
            for source, member in zip(self._sources, of_paths, strict=True)
        ]
        told = zip(*self._peers.gather([own.checksum() if own and own.count else 0 for own in paths]), strict=True)
        for member, own, checksums in zip(of_paths, paths, told, strict=True):
            checksum = f"{member.fingerprint()} {max(checksums)}"
            if None in shape and None in paths:
                raise InputError("Sharded hosts need pictures of one size. Set image_size.")
            if own:
                yield array_of(member.path, key, column, own, checksum, bundle.is_read_often)
            else:
                sizes, dtype = (member.shape[0], *(size or 0 for size in shape)), np.dtype(np.uint8)
                yield Array(
                    key, (MemberElsewhere(member.path, key, sizes, dtype, picture=column, told_fingerprint=checksum),)
                )

    def _members(self, bundle: Bundle) -> Iterator[Member]:
        key, converted = bundle.key, [column.name for column in self._bundles[bundle.key].columns]
        places = [converted.index(column.name) for column in bundle.columns]
        dtype = _dtype(bundle, [seen for place in places for seen in self.seen(key, place)])
        for source, file, first_row in zip(self._sources, self.files, self._first_rows, strict=True):
            shape = (file.rows, len(places)) if bundle.is_input else (file.rows,)
            content = ([column.name for column in bundle.columns], file.rows, file.checksums[key])
            checksum = hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
            if source.table:
                stored = self._writers[key].rows_from(first_row, places, dtype)
                yield ConvertedMember(
                    source.path, key, shape, dtype, columns=bundle.columns, stored=stored, checksum=checksum
                )
            else:
                yield MemberElsewhere(source.path, key, shape, dtype, columns=bundle.columns, told_fingerprint=checksum)

    def _convert(self, table: Table, spellings: dict[str, str], progress: console.Progress) -> Converted:
        bundles, done = list(self._bundles.values()), 0
        seen = {bundle.key: [Seen() for _ in bundle.columns] for bundle in bundles}
        file = Converted(seen=seen, checksums=dict.fromkeys(self._bundles, (0, 0)))
        columns = list(dict.fromkeys(column for bundle in bundles for column in bundle.columns))

        def converted(cells: Cells, first_row: int) -> dict[TableColumn, Any]:
            spelt = ((column, spellings[column.name]) for column in columns)
            return {column: checked_values(table, column, name, cells[name], first_row) for column, name in spelt}

        names = list(dict.fromkeys(spellings.values()))
        with closing(_converted_ahead(table, names, converted)) as batches:
            for cells, first_row, values in batches:
                types = {name: cells[spelling].type for name, spelling in spellings.items()}
                self._add(file, table, values, types, first_row)
                done += len(values[columns[0]])
                progress.advance(len(values[columns[0]]))
        file.left_out = done - file.rows
        return file

    def _add(
        self,
        file: Converted,
        table: Table,
        values: dict[TableColumn, Any],
        types: dict[str, pa.DataType],
        first_row: int,
    ) -> None:
        kept = np.ones(len(next(iter(values.values()))), bool)
        if gaps := {
            bundle.key: _is_missing(values[bundle.columns[0]]) for bundle in self._bundles.values() if bundle.needed
        }:
            unfilled = [missing for key, missing in gaps.items() if self._bundles[key].filler is None]
            kept = ~np.any([np.all(list(gaps.values()), axis=0), *unfilled], axis=0)
        if not kept.any():
            return
        for key, bundle in self._bundles.items():
            some = [values[column] for column in bundle.columns]
            some = some if kept.all() else [_filtered(column, kept) for column in some]
            for place, (column, seen) in enumerate(zip(bundle.columns, file.seen[key], strict=True)):
                missing = _is_missing(some[place])
                if bundle.refusal and missing.any():
                    where = table.where(first_row + int(np.flatnonzero(kept)[missing.argmax()]))
                    raise InputError(f"{where} has no value for {column.name!r}. {bundle.refusal}")
                seen.missing += int(np.count_nonzero(missing))
                _note(seen, column, some[place])
                if bundle.filler is not None and missing.any():
                    some[place] = _filled(some[place], missing, bundle.filler, seen)
                if not bundle.is_input and seen.exact_type != "":
                    exact = _exact_type(column, some[place], types[column.name])
                    seen.exact_type = exact if seen.exact_type in (None, exact) else ""
            file.checksums[key] = self._writers[key].add(some, file.checksums[key])
        file.rows += int(kept.sum())


def held_names(source: Source, names: Sequence[str]) -> dict[str, str]:
    """The table's own spelling of each name."""
    spellings = match_names(names, source.arrays)
    if missing := [name for name in names if name not in spellings]:
        has_header = not source.table or source.table.has_header
        no_header = "" if has_header else " It has no header, so its columns are numbered."
        raise InputError(
            f"{source.path} has no column {console.some(missing)}. It has {console.some(source.arrays, 30)}.{no_header}"
        )
    return spellings


def mark_for(column: TableColumn, table: Table, name: str) -> str | None:
    """The decimal mark that a file suggests. Once a column is settled, only the file's separator has a say."""
    if column.type == "number" and column.span is None:
        return table.decimal_mark(name)
    return "." if table.separator == "," else None


def checked_values(table: Table, column: TableColumn, spelling: str, cells: pa.Array, first_row: int) -> Any:
    try:
        return values_of(column, cells, mark_for(column, table, spelling))
    except BadCell as bad:
        where, cell = table.where(first_row + bad.row), str(cells[bad.row].as_py())[:80]
        raise InputError(f"{where} has {cell!r} in the column {column.name!r}, {bad.fault}.") from None


def _converted_ahead(
    table: Table, names: list[str], convert: Callable[[Cells, int], T]
) -> Generator[tuple[Cells, int, T], None, None]:
    """Give each batch in order, with its first row and its values. Other threads convert while this one reads."""

    def numbered(batches: Iterable[Cells]) -> Iterator[tuple[Cells, int]]:
        first_row = 0
        for cells in batches:
            yield cells, first_row
            first_row += len(cells[names[0]])

    with closing(table.batches(names)) as batches:
        threads = min(host_cores(), MOST_THREADS)
        yield from ahead(lambda given: (*given, convert(*given)), numbered(batches), threads)


def _is_missing(values: Any) -> np.ndarray:
    return np.isnan(values) if isinstance(values, np.ndarray) else pc.binary_length(values).to_numpy() == 0


def _filtered(values: Any, kept: np.ndarray) -> Any:
    return values[kept] if isinstance(values, np.ndarray) else values.filter(kept)


def _filled(values: Any, missing: np.ndarray, filler: float | str, seen: Seen) -> Any:
    if isinstance(values, np.ndarray):
        return np.where(missing, filler, values)
    seen.longest = max(seen.longest, len(str(filler).encode()))
    return pc.if_else(missing, filler, values)


def _note(seen: Seen, column: TableColumn, values: Any) -> None:
    is_text = not isinstance(values, np.ndarray)
    if is_text:
        seen.longest = max(seen.longest, pc.max(pc.binary_length(values)).as_py())
    elif not np.isnan(least := np.fmin.reduce(values)):
        seen.span = [min([float(least), *seen.span]), max([float(np.fmax.reduce(values)), *seen.span])]
    if is_text and column.type not in ("id", "image") and column.missing is None and len(seen.codes) < _MOST_CODES:
        is_digit = pc.ascii_is_decimal(pc.utf8_slice_codeunits(values, 0, 1))
        distinct = values.filter(is_digit).unique()
        codes = distinct.filter(pc.match_substring_regex(distinct, CODE)).to_pylist()
        seen.codes = list(dict.fromkeys([*seen.codes, *codes]))[:_MOST_CODES]
    if len(seen.values) < 2:
        distinct = values.unique()[:2].to_pylist() if is_text else np.unique(values)[:2].tolist()
        seen.values = list(dict.fromkeys([*seen.values, *map(str, distinct)]))[:2]


def _exact_type(column: TableColumn, values: Any, stored: pa.DataType) -> str:
    """Labels that are all whole are integers, even if pandas made floats of them. Ids keep their type."""
    if column.type == "number":
        return "int64" if ((values == np.rint(values)) & (np.abs(values) <= 2**53)).all() else ""
    if column.type != "id" or _is_missing(values).any():
        return ""
    if pa.types.is_date(stored) or (pa.types.is_timestamp(stored) and not stored.tz):
        return f"datetime64[{getattr(stored, 'unit', 'D')}]"
    if pa.types.is_integer(stored):
        return "uint64" if stored == pa.uint64() else "int64"
    with suppress(pa.ArrowInvalid):
        if values.cast(pa.int64()).cast(pa.string()).equals(values) and not pa.types.is_large_string(stored):
            return "int64"
    return ""


def _dtype(bundle: Bundle, seen: list[Seen]) -> np.dtype:
    column, exact = bundle.columns[0], {file.exact_type for file in seen}
    if column.dtype == "bool" and exact == {"int64"} and not any(file.missing for file in seen):
        return np.dtype(bool)
    if len(exact) == 1 and (exact_type := exact.pop()):
        return np.dtype(exact_type)
    if bundle.is_text:
        return np.dtype(("U" if column.type == "id" else "S", max((file.longest for file in seen), default=1)))
    if column.type == "date" and not bundle.is_input:
        return np.dtype("datetime64[us]")
    return _stored_dtype(column)


def _stored_dtype(column: TableColumn) -> np.dtype:
    return np.dtype(np.float32 if column.dtype == "float32" else np.float64)


class _Writer:
    """Appends one bundle's rows to scratch space."""

    def __init__(self, bundle: Bundle) -> None:
        self._width, self._dtype = len(bundle.columns), _stored_dtype(bundle.columns[0])
        self._rows = Spool()
        self._heap = Spool() if bundle.is_text else None

    def add(self, columns: list[Any], checksums: tuple[int, int]) -> tuple[int, int]:
        """Write rows, and give the file's checksums with them. Those do not depend on how many rows come at a time."""
        if self._heap is None:
            matrix = np.ascontiguousarray(np.stack(columns).T)
            self._rows.append(matrix)
            return isal_zlib.crc32(matrix.data.cast("B"), checksums[0]), 0
        count = len(columns[0])
        by_row = np.arange(count * self._width).reshape(self._width, count).T.ravel()
        cells = pa.concat_arrays([column.cast(pa.large_string()) for column in columns]).take(by_row)
        _, offsets, content = cells.buffers()
        borders = np.frombuffer(offsets, np.int64, len(cells) + 1)
        content = np.frombuffer(content or b"", np.uint8, borders[-1])
        self._rows.append(
            self._heap.size + borders[np.arange(count)[:, None] * self._width + np.arange(self._width + 1)]
        )
        self._heap.append(content)
        return isal_zlib.crc32(content.data, checksums[0]), isal_zlib.crc32(np.diff(borders).tobytes(), checksums[1])

    def rows_from(self, first_row: int, places: list[int], dtype: np.dtype) -> Rows:
        if self._heap is not None:
            return TextRows(StoredRows(self._rows, first_row * (self._width + 1) * 8), self._heap, self._width, places)
        stored = StoredRows(self._rows, first_row * self._width * self._dtype.itemsize)
        as_stored = len(places) == self._width and dtype == self._dtype
        return stored if as_stored else NumberRows(stored, self._dtype, self._width, places)
