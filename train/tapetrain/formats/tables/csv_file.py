"""CSV and TSV files, perhaps gzipped. Arrow's reader gives every cell as text, and `cells.py` says what it means."""

import codecs
import csv
import gzip
import io
import re
import threading
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tapetrain.base.errors import InputError, first_line
from tapetrain.formats.tables.csv_layout import find_layout
from tapetrain.formats.tables.table import MAX_CELL_BYTES, Table
from tapetrain.storage.file import File

_HEAD_BYTES = 2**19
_BLOCK_BYTES_PER_COLUMN, _LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2**16, 2**20, 2**22
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class CsvTable(Table):
    def __init__(self, file: File) -> None:
        self._file = file
        with self._opened() as stream:
            head = stream.read(_HEAD_BYTES)
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{file.path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
        is_whole = len(head) < _HEAD_BYTES
        try:
            text = codecs.getincrementaldecoder("utf-8")().decode(head, final=is_whole)
        except UnicodeDecodeError:
            raise self._not_utf_8() from None
        if "\0" in text:
            raise self._not_utf_8()
        body = text.removeprefix("\ufeff")
        if (layout := find_layout(body, is_whole)) is None:
            raise InputError(f"{file.path} is empty. Save a header and at least one row, or move it away.")
        super().__init__(file.path, layout.names, file)
        self.decimal_mark, self.has_header, self._layout = layout.decimal_mark, layout.has_header, layout
        above = "".join(islice(io.StringIO(body, newline=""), layout.lines_before))
        self._start = len(text.encode()) - len(body.encode()) + len(above.encode())
        self._has_rows = not is_whole or bool(body[len(above) :].strip())

    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        width = len(self._layout.names)
        numbers, last, rows, totals = [str(place) for place in range(width)], None, 0, 0
        block_bytes = min(max(width * _BLOCK_BYTES_PER_COLUMN, _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
        options = {
            "read_options": arrow_csv.ReadOptions(column_names=numbers, block_size=block_bytes, use_threads=False),
            "parse_options": arrow_csv.ParseOptions(
                delimiter=self._layout.separator, newlines_in_values=True, invalid_row_handler=self._skip_if_blank
            ),
            "convert_options": arrow_csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
        }
        if not self._has_rows:
            return
        with self._opened(prefetch=self._file.size) as stream:
            stream.read(self._start)
            try:
                with _reading(stream, options) as reader:
                    for batch in filter(len, map(_without_blank_rows, reader)):
                        last, rows = batch, rows + len(batch)
                        totals = totals or pc.any(pc.is_in(batch.column(0)[:-1], pa.array(["Total", "total"]))).as_py()
                        yield [batch.column(place) for place in places]
            except pa.ArrowInvalid as error:
                raise self._explained(error) from None
        if last:
            self._check_last_row([column[-1].as_py() for column in last.columns], rows - 1, bool(totals))

    def where(self, row: int) -> str:
        line = next((line for line, _ in islice(self._numbered_rows(), row, None)), None)
        return f"Line {line:,} of {self.path}" if line else super().where(row)

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Read the rows again with their lines' numbers, which Arrow does not give. Only an error needs them."""
        with self._opened(prefetch=self._file.size) as stream, suppress(csv.Error):
            stream.read(self._start)
            text = io.TextIOWrapper(stream, "utf-8", "replace", newline="")
            reader, line = csv.reader(text, delimiter=self._layout.separator), 0
            for cells in reader:
                if any(cell.strip() for cell in cells) or len(cells) == len(self._layout.names) == 1:
                    yield self._layout.lines_before + line + 1, cells
                line = reader.line_num

    def _skip_if_blank(self, row: Any) -> str:
        return "error" if row.text.replace(self._layout.separator, "").strip().strip("\x1a") else "skip"

    def _check_last_row(self, cells: list[str], row: int, totals_above: bool) -> None:
        if _TOTAL.fullmatch(cells[0].strip()) and len(cells) > 1 and not totals_above:
            raise InputError(f"{self.where(row)} starts with {cells[0]!r}, so it is no example. Delete that line.")
        if cells[-1].endswith(("\n", "\r")) and cells[-1].count(self._layout.separator) >= len(cells) - 1:
            raise InputError(f"{self.where(row)} opens a quote that is never closed. Close it, or write it twice.")

    def _explained(self, error: Exception) -> InputError:
        if "UTF8" in str(error):
            return self._not_utf_8()
        width, separator, line = len(self._layout.names), self._layout.separator, self._layout.lines_before
        for line, cells in self._numbered_rows():
            if len(cells) != width:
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

    @contextmanager
    def _opened(self, prefetch: int = 0) -> Iterator[Any]:
        is_gzipped = str(self._file.path).lower().endswith(".gz")
        with self._file.open(0, prefetch) as raw:
            try:
                with gzip.GzipFile(fileobj=raw) if is_gzipped else nullcontext(raw) as stream:
                    yield stream
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InputError(f"{self._file.path} is no whole gzip file ({error}). Copy or save it again.") from None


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

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream, self._lock = stream, threading.Lock()

    def read(self, count: int) -> bytes:
        with self._lock:
            return self._stream.read(count) if self._stream else b""

    def close(self) -> None:
        with self._lock:
            self._stream = None


@contextmanager
def _reading(stream: Any, options: dict[str, Any]) -> Iterator[Any]:
    feed, reader = _Feed(stream), ()
    try:
        yield (reader := arrow_csv.open_csv(feed, **options))
    finally:
        feed.close()
        with suppress(Exception):  # Arrow's thread must have ended before Python does.
            for _ in reader:
                pass
