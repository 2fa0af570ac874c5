"""What each kind of table gives: the names of its columns, and their cells, some rows at a time."""

from __future__ import annotations

import hashlib
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.base.schema import TableLayout
from tapetrain.formats.members import Member
from tapetrain.storage.file import File, Place

if TYPE_CHECKING:
    import pyarrow as pa

MAX_COLUMNS = 5_000
MAX_CELL_BYTES = 100_000
CELLS_AT_ONCE = 2**20
_MOST_ROWS = 2**15  # Cells of text may be long.
Cells = dict[str, "pa.Array"]  # Some rows, by column.


def rows_at_once(columns: int) -> int:
    return min(CELLS_AT_ONCE // columns, _MOST_ROWS)


class EmptyTable(InputError):
    """A file with no column, such as a part that Spark wrote for no rows."""


class Table(ABC):
    has_header, separator = True, ","
    has_exact_labels = False  # Whether no word stands for a missing label.

    def __init__(self, path: Place, names: Iterable[object], file: File | None = None) -> None:
        self.path, self.file = path, file
        self.folder = _folder_of(path) if file else Path()  # That the paths of its pictures start from.
        self.names = [str(name).strip() or f"Unnamed: {place}" for place, name in enumerate(names)]
        self._constants: dict[str, str] = {}  # The columns that the file does not store.
        if not self.names:
            raise EmptyTable(f"{path} has no column. Save a table with some, or move it away.")
        if len(self.names) > MAX_COLUMNS:
            raise InputError(
                f"{path} has {len(self.names):,} columns; the limit is {MAX_COLUMNS:,}. "
                "Save wider rows of numbers as one array, with np.savez."
            )
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename or drop one.")

    @abstractmethod
    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        """Give the columns at these places, a bounded number of rows at a time."""

    def decimal_mark(self, name: str) -> str | None:
        """The mark that this column seems to have in this file. None if nothing shows it."""
        return "."

    def laid_out_as(self, layout: TableLayout, keeps_empty_rows: bool = False) -> Table:
        """The table with the training data's names, if it has no header."""
        return self

    def without_metadata(self) -> Table:
        """The table with its columns as they are stored."""
        return self

    def where(self, row: int) -> str:
        """Say where a row is, as its user would look for it."""
        return f"Row {row:,} of {self.path}"

    def batches(self, names: Sequence[str]) -> Generator[Cells, None, None]:
        import pyarrow as pa

        stored = [name for name in names if name not in self._constants]
        places = {name: place for place, name in enumerate(self.names)}
        with closing(self.read([places[name] for name in stored] or [0])) as batches:
            for arrays in batches:
                if rows := len(arrays[0]):
                    constants = {name: pa.repeat(value, rows) for name, value in self._constants.items()}
                    yield dict(zip(stored, arrays, strict=False)) | constants

    def add_constants(self, values: Mapping[str, str]) -> None:
        """Add columns that have one value throughout, unless the file stores them."""
        self._constants |= {name: value for name, value in values.items() if name not in self.names}
        self.names += [name for name in self._constants if name not in self.names]

    def members(self, folders: Sequence[str] = ()) -> list[Member]:
        """List the columns. A folder such as country=NZ is one too: Spark and pandas leave it out of the file."""
        pairs = (folder.partition("=") for folder in folders)
        values = {name: unquote(value) for name, equals, value in pairs if name and equals}
        self.add_constants({name: "" if it == "__HIVE_DEFAULT_PARTITION__" else it for name, it in values.items()})
        return [ColumnHeader(self.path, name, in_table=True, table=self) for name in self.names]

    @cached_property
    def fingerprint(self) -> str:
        """Tell files apart before they are read. A run's identity is made of the converted values instead."""
        if (file := self.file) is None:
            return ""
        offsets = list(range(0, file.size, max(file.size // 64, 2**16)))
        lengths = [min(file.size - offset, 2**16) for offset in offsets]
        file.read_ranges(offsets, lengths, samples := np.empty(sum(lengths), np.uint8))
        return f"{file.size}:{hashlib.sha256(samples.data).hexdigest()}"


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ColumnHeader(Member):
    """A column of which only the name is known yet."""

    table: Table

    def fingerprint(self) -> str:
        return self.table.fingerprint


def _folder_of(path: Place) -> Place:
    return path.parent if isinstance(path, Path) else path.rpartition("/")[0]


def match_names(wanted: Iterable[str], held: Iterable[str]) -> dict[str, str]:
    """Give the spelling in `held` of each wanted name that it has. It may differ in case, if only one does."""
    wanted, exact, alike = list(wanted), set(held), dict[str, list[str]]()
    for name in exact.difference(wanted):
        alike.setdefault(_folded(name), []).append(name)
    found = {name: [name] if name in exact else alike.get(_folded(name), []) for name in wanted}
    return {name: spellings[0] for name, spellings in found.items() if len(spellings) == 1}


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
