"""CSV and TSV files, perhaps compressed. Arrow's reader gives every cell as text, and `cells.py` says what it means."""

import codecs
import csv
import io
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tapetrain.base.errors import InputError, first_line
from tapetrain.base.schema import TableLayout
from tapetrain.formats.compression import decompressed
from tapetrain.formats.tables.csv_layout import decimal_marks, find_layout, has_stray_quotes, reader_of, text_in
from tapetrain.formats.tables.table import MAX_CELL_BYTES, EmptyTable, Table, rows_at_once
from tapetrain.storage.file import File

_HEAD_BYTES = 2**19
_BLOCK_BYTES_PER_COLUMN, _LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2**16, 2**20, 2**22
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_TOTALS = pa.array(["Total", "total"])


class CsvTable(Table):
    def __init__(self, file: File, expected: TableLayout | None = None, keeps_empty_rows: bool = False) -> None:
        """With `keeps_empty_rows`, a row of nothing but separators is a row of missing values."""
        self._file, self._keeps_empty_rows = file, keeps_empty_rows
        text, is_whole = self._head()
        body = text.removeprefix("\ufeff")
        if (layout := find_layout(body, is_whole, expected)) is None:
            raise EmptyTable(f"{file.path} is empty. Save a header and at least one row, or move it away.")
        super().__init__(file.path, layout.names, file)
        self.separator, self.has_header, self._layout = layout.separator, layout.has_header, layout
        self._prose = expected if layout.is_prose else None
        self._quotes = not has_stray_quotes(body, layout.separator)
        above = "".join(islice(io.StringIO(body, newline=""), layout.lines_before))
        self._start = len(text.encode()) - len(body.encode()) + len(above.encode())
        self._has_rows = not is_whole or bool(body[len(above) :].strip(" \r\n"))

    def decimal_mark(self, name: str) -> str | None:
        return self._decimal_marks.get(name, ".")

    @cached_property
    def _decimal_marks(self) -> dict[str, str | None]:
        text, is_whole = self._head()
        return dict(zip(self.names, decimal_marks(text, is_whole, self._layout), strict=False))

    def laid_out_as(self, layout: TableLayout, keeps_empty_rows: bool = False) -> Table:
        stored = replace(
            layout,
            columns=tuple(name for name in layout.columns if name not in self._constants),
            inputs=tuple(name for name in layout.inputs if name not in self._constants),
        )
        table = CsvTable(self._file, stored, keeps_empty_rows)
        table.add_constants(self._constants)
        return table

    def _head(self) -> tuple[str, bool]:
        """The start of the file, and whether that is all of it."""
        with decompressed(self._file) as stream:
            head = stream.read(_HEAD_BYTES)
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{self._file.path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
        is_whole = len(head) < _HEAD_BYTES
        try:
            text = codecs.getincrementaldecoder("utf-8")().decode(head, final=is_whole)
        except UnicodeDecodeError:
            raise self._not_utf_8() from None
        if "\0" in text:
            raise self._not_utf_8()
        return text, is_whole

    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        last, rows, totals = None, 0, False
        for batch, has_quotes in self._batches():
            batch = batch if self._keeps_empty_rows else _without_blank_rows(batch)
            if len(batch):
                if has_quotes:
                    self._check_quotes(batch, rows)
                last, rows = batch, rows + len(batch)
                totals = totals or bool(pc.is_in(batch.column(0)[:-1], _TOTALS).true_count)
                yield [batch.column(place) for place in places]
        if last:
            self._check_last_row([column[-1].as_py() for column in last.columns], rows - 1, totals)

    def _batches(self) -> Iterator[tuple[pa.RecordBatch, bool]]:
        """Give each batch, and whether the file has had a quote so far."""
        if not self._has_rows:
            return
        if self._prose:
            texts = self._texts(self._prose)
            while some := list(islice(texts, rows_at_once(1))):
                yield pa.record_batch({"0": some}), True
            return
        width = len(self._layout.names)
        numbers = [str(place) for place in range(width)]
        block_bytes = min(max(width * _BLOCK_BYTES_PER_COLUMN, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        options = {
            "read_options": arrow_csv.ReadOptions(column_names=numbers, block_size=block_bytes, use_threads=False),
            "parse_options": arrow_csv.ParseOptions(
                delimiter=self.separator,
                quote_char='"' if self._quotes else False,
                newlines_in_values=True,
                ignore_empty_lines=not self._keeps_empty_lines,
                invalid_row_handler=self._skip_if_blank,
            ),
            "convert_options": arrow_csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
        }
        with decompressed(self._file, prefetch=self._file.size) as stream:
            stream.read(self._start)
            try:
                with _reading(feed := _Feed(stream, self._keeps_empty_lines), options) as reader:
                    yield from ((batch, feed.has_quotes) for batch in reader)
            except pa.ArrowInvalid as error:
                raise self._explained(error) from None

    def _texts(self, expected: TableLayout) -> Iterator[str]:
        """Each row's text. Arrow cannot read rows of several widths."""
        with self._reader() as reader:
            empty_lines = 0  # They count only if more follows.
            try:
                for cells in reader:
                    if cells:
                        yield from [""] * empty_lines + [text_in(cells, expected)]
                    empty_lines = 0 if cells else empty_lines + self._keeps_empty_lines
            except csv.Error as error:
                raise self._explained(error) from None

    @property
    def _keeps_empty_lines(self) -> bool:
        return self._keeps_empty_rows and len(self._layout.names) == 1

    def _check_quotes(self, batch: pa.RecordBatch, first_row: int) -> None:
        """Refuse a cell that holds whole rows, because a quote in it was meant as text."""
        for column in filter(_has_line_breaks, batch.columns):
            breaks, separators = (pc.count_substring(column, mark).to_numpy() for mark in ("\n", self.separator))
            holds_rows = (breaks > 0) & (separators >= breaks * (batch.num_columns - 1))
            if not holds_rows.any():
                continue
            # Commas and semicolons are common in real text, so there the quotes must also be out of order.
            is_unusual = self.separator in "\t|" and batch.num_columns > 1
            if where := self.where(first_row + int(holds_rows.argmax())) if is_unusual else self._misquoted_line:
                raise InputError(f"{where} opens a quote that swallows the next rows. Close it, or write it twice.")

    @cached_property
    def _misquoted_line(self) -> str | None:
        """Where the first row begins in which text follows a closing quote."""
        with self._reader(strict=True) as reader:
            line = 0
            while True:
                try:
                    if next(reader, None) is None:
                        return None
                except csv.Error:
                    if reader.line_num > line + 1:
                        return f"Line {self._layout.lines_before + line + 1:,} of {self.path}"
                line = reader.line_num

    @contextmanager
    def _reader(self, strict: bool = False) -> Iterator[Any]:
        """Python's reader of the rows, which knows their lines' numbers as Arrow does not. Only errors need those."""
        with decompressed(self._file, prefetch=self._file.size) as stream:
            stream.read(self._start)
            lines = io.TextIOWrapper(stream, "utf-8", "replace", newline="")
            yield reader_of(lines, self.separator, self._quotes, strict)

    def where(self, row: int) -> str:
        line = next((line for line, _ in islice(self._numbered_rows(), row, None)), None)
        return f"Line {line:,} of {self.path}" if line else super().where(row)

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        with self._reader() as reader, suppress(csv.Error):
            line, width = 0, len(self._layout.names)
            for cells in reader:
                is_kept = len(cells) == width and (self._keeps_empty_rows or width == 1)
                if is_kept or self._keeps_empty_lines or any(cell.strip() for cell in cells):
                    yield self._layout.lines_before + line + 1, cells or [""]
                line = reader.line_num

    def _skip_if_blank(self, row: Any) -> str:
        return "error" if row.text.replace(self.separator, "").strip().strip("\x1a") else "skip"

    def _check_last_row(self, cells: list[str], row: int, totals_above: bool) -> None:
        if _TOTAL.fullmatch(cells[0].strip()) and len(cells) > 1 and not totals_above:
            raise InputError(f"{self.where(row)} starts with {cells[0]!r}, so it is no example. Delete that line.")
        if cells[-1].endswith(("\n", "\r")) and cells[-1].count(self.separator) >= len(cells) - 1:
            raise InputError(f"{self.where(row)} opens a quote that is never closed. Close it, or write it twice.")

    def _explained(self, error: Exception) -> InputError:
        if "UTF8" in str(error):
            return self._not_utf_8()
        width, separator, line = len(self._layout.names), self.separator, self._layout.lines_before
        for line, cells in self._numbered_rows():
            if len(cells) != width and not self._prose:
                return InputError(
                    f"Line {line:,} of {self.path} has {len(cells):,} cells, but the table has {width:,} columns: "
                    f"{separator.join(cells)[:80]!r}. Mend or delete that line. A cell that holds {separator!r} or a "
                    "quote needs quotes around it."
                )
        return InputError(
            f"{self.path} cannot be read after line {line:,}: a quote is never closed, or a cell is over the limit of "
            f"{MAX_CELL_BYTES:,} bytes ({first_line(error)[:120]})."
        )

    def _not_utf_8(self) -> InputError:
        return InputError(
            f'{self._file.path} is not text in the encoding UTF-8. Save it again as "CSV UTF-8" in a spreadsheet, '
            'or with encoding="utf-8" in pandas.'
        )


def _has_line_breaks(column: pa.Array) -> bool:
    return bool((np.frombuffer(column.buffers()[2] or b"", np.uint8) == ord("\n")).any())


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Drop rows of nothing but separators. In a table of one column, such a row is a missing value."""
    blank = None
    for column in batch.columns if batch.num_columns > 1 else ():
        empty = pc.equal(pc.utf8_trim_whitespace(column), "")
        blank = empty if blank is None else pc.and_(blank, empty)
        if not blank.true_count:
            return batch
    return batch if blank is None else batch.filter(pc.invert(blank))


class _Feed:
    """A stream for Arrow, which reads ahead on a thread of its own. Once ended, it leaves the file alone."""

    closed = has_quotes = False

    def __init__(self, stream: Any, trims_the_end: bool) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._trims_the_end, self._line_breaks = trims_the_end, b""

    def read(self, count: int) -> bytes:
        with self._lock:
            content = self._stream.read(count - len(self._line_breaks)) if self._stream else b""
        self.has_quotes |= b'"' in content
        if not (self._trims_the_end and content):
            return content
        content = self._line_breaks + content
        kept = content.rstrip(b"\r\n") if len(content) < count else content.rstrip(b"\r\n") or content
        self._line_breaks = content[len(kept) :]  # They count only if more follows.
        return kept + b"\n" if len(content) < count else kept

    def close(self) -> None:
        with self._lock:
            self._stream = None


@contextmanager
def _reading(feed: _Feed, options: dict[str, Any]) -> Iterator[Any]:
    reader = ()
    try:
        yield (reader := arrow_csv.open_csv(feed, **options))
    finally:
        feed.close()
        with suppress(Exception):  # Arrow's thread must have ended before Python does.
            for _ in reader:
                pass
