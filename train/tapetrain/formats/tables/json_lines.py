"""JSON Lines files, perhaps compressed: an object on each line. A key that a line lacks is a missing value."""

import json
import re
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from tapetrain.base.errors import InputError
from tapetrain.formats.compression import decompressed
from tapetrain.formats.tables.cells import of_json
from tapetrain.formats.tables.numbers import LIKE_A_NUMBER
from tapetrain.formats.tables.table import EmptyTable, Table, rows_at_once
from tapetrain.formats.tables.text import NO_NUMBER, BadCell
from tapetrain.storage.file import File


class JsonLinesTable(Table):
    def __init__(self, file: File) -> None:
        self._file = file
        # All lines are read for this, since Spark leaves a key out where its value is null.
        self._keys = list({key: None for _, record in self._records() for key in record})
        if not self._keys:
            raise EmptyTable(f"{file.path} is empty. Save at least one row, or move it away.")
        super().__init__(file.path, self._keys, file)

    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        records = self._records()
        while some := list(islice(records, rows_at_once(len(self._keys)))):
            yield [self._column(self._keys[place], some) for place in places]

    def where(self, row: int) -> str:
        return f"Line {next(islice(self._records(), row, None))[0]:,} of {self.path}"

    def _column(self, key: str, records: list[tuple[int, dict[str, Any]]]) -> pa.Array:
        cells = [record.get(key) for _, record in records]
        words = {cell.strip() for cell in cells if isinstance(cell, str)} - NO_NUMBER
        try:
            return of_json(cells, are_numbers=all(re.match(LIKE_A_NUMBER, word) for word in words))
        except BadCell as bad:
            raise InputError(
                f"Line {records[bad.row][0]:,} of {self.path} has a list or an object in the column {key!r}. "
                "Give each part a column, or name this one in ignore_keys."
            ) from None

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with decompressed(self._file, self._file.size) as stream:
            for number, line in enumerate(stream, 1):
                try:
                    record = json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    record = line
                if isinstance(record, dict):
                    yield number, record
                elif line.strip():
                    raise InputError(f"Line {number:,} of {self._file.path} is no JSON object. Mend or delete it.")
