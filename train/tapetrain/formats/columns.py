"""A column: one key's examples over all shards, as if they were a single array."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from isal import isal_zlib

from tapetrain.base import slices
from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.base.inputs import Shape
from tapetrain.base.peers import ALONE, Peers
from tapetrain.base.schema import TableColumn
from tapetrain.formats.array_objects import ObjectRows
from tapetrain.formats.local_rows import LocalRows
from tapetrain.formats.members import MemberInFile
from tapetrain.formats.pieces import Piece, pieces_of, take_from, with_columns
from tapetrain.formats.sources import Array, Source
from tapetrain.storage.spans import MOST_THREADS, in_threads

Checksum = tuple[int, int, int]  # The number of a piece, and the CRC and the size of a part of it.


@dataclass
class Share:
    """One of `count` consecutive parts of a column, for hosts that divide a scan among them."""

    index: int = 0
    count: int = 1
    checksums: list[Checksum] = field(default_factory=list)  # Of the pieces that were read only in part.

    def rows_of(self, start: int, rows: int, total: int, divisible: bool) -> range:
        """Which of the `rows` from `start` on belong to the share, counted from `start`."""
        low, high = (total * edge // self.count - start for edge in (self.index, self.index + 1))
        if divisible:
            return range(max(low, 0), min(high, rows))
        return range(rows if low <= rows // 2 < high else 0)


class Column(ABC):
    key: str
    origin: str  # Names the column in messages.
    shape: Shape  # One example's shape, with None where sizes vary.
    largest: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def stored(self) -> "StoredColumn":
        """The column that holds the values."""

    def staged(self, staged: "Staged") -> "Column":
        """The same examples, read from the column that staging made of the stored one."""
        return staged.get(self.stored, self)

    @abstractmethod
    def take(
        self, rows: np.ndarray, fill: object = 0, dtype: np.dtype | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Read examples. Where their shapes differ, the smaller ones are padded with `fill`.

        They may be put in `out`, an array of just their shape and type. That saves the time that fresh memory costs.
        """

    @abstractmethod
    def scan_share(self, share: Share) -> Iterator[tuple[int, np.ndarray]]:
        """Give the examples in order, a few at a time with the row of the first. Other hosts' files are left out."""

    @abstractmethod
    def shapes(self, rows: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def is_here(self, rows: np.ndarray) -> np.ndarray:
        """Whether each example is in one of this host's files."""

    @abstractmethod
    def locate(self, row: int, step: int = 0) -> str:
        """Say where an example is stored; or, if it is a window, that step of it."""

    @abstractmethod
    def origin_by_shape(self) -> dict[tuple[int, ...], str]:
        """Every shape of an example, in the order of the rows, with where it first occurs."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the examples on this host."""

    @property
    def ragged(self) -> bool:
        return None in self.shape

    @property
    def slow(self) -> bool:
        return self.stored.slow

    @property
    def table_columns(self) -> tuple[TableColumn, ...]:
        """The columns of a table that it was converted from, if any."""
        return self.stored.pieces[0].member.columns

    @property
    def picture(self) -> TableColumn | None:
        return self.stored.pieces[0].member.picture

    @property
    def fed_dtype(self) -> np.dtype:
        """The type that a model gets. A table keeps float64 only for the columns that need it."""
        if self.table_columns and len(self.stored.shape) == 1:
            return self.dtype
        return np.dtype(np.float32) if self.dtype.kind == "f" else self.dtype

    def scan(self) -> Iterator[np.ndarray]:
        return (chunk for _, chunk in self.scan_share(Share()))


class StoredColumn(Column):
    """A column whose examples are stored as they are: each is a row of an array, or a numbered member."""

    def __init__(self, key: str, pieces: list[Piece], whole: np.ndarray | None = None) -> None:
        """`whole` holds all the examples, if the pieces are its parts."""
        if {piece.shape for piece in pieces} == {(), (1,)}:  # Labels saved flat here, and as a column there.
            pieces = [replace(piece, shape=()) for piece in pieces]
        self.key, self.pieces, self._whole = key, pieces, whole
        first = pieces[0]
        self.origin = self._name(first)
        for piece in pieces:
            kinds = {piece.dtype.kind, first.dtype.kind}
            if len(piece.shape) != len(first.shape) or (len(kinds) > 1 and kinds & {"S", "U"}):
                raise InputError(
                    f"Examples disagree: {first.member} has {first.shape} of {first.dtype}, but {piece.member} "
                    f"has {piece.shape} of {piece.dtype}. Save them with one rank and one kind of value."
                )
        self.starts = np.cumsum([0, *(piece.rows for piece in pieces)])
        self.own_pieces = [piece for piece in pieces if piece.is_here]
        self._here = np.array([piece.is_here for piece in pieces])
        self._shapes = np.array([piece.shape for piece in pieces], np.int64).reshape(len(pieces), -1)
        self.largest = tuple(self._shapes.max(axis=0).tolist())
        self.shape = tuple(
            most if least == most else None for least, most in zip(self._shapes.min(axis=0), self.largest, strict=True)
        )
        self.dtype = np.result_type(*{piece.dtype.newbyteorder("=") for piece in pieces})

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def stored(self) -> "StoredColumn":
        return self

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.own_pieces)

    @property
    def in_memory(self) -> bool:
        return all(isinstance(piece.source, np.ndarray) for piece in self.own_pieces)

    @property
    def in_files(self) -> bool:
        """Whether a shuffled example takes a system call."""
        return not self.in_memory and not all(isinstance(piece.source, ObjectRows) for piece in self.own_pieces)

    @property
    def slow(self) -> bool:
        return any(piece.slow for piece in self.own_pieces)

    @property
    def ragged_within_files(self) -> bool:
        """Whether some examples were saved one by one, as numbered members or in an object array."""
        return any(piece.first_row != 0 or piece.member.dtype.hasobject for piece in self.pieces)

    def origin_by_shape(self) -> dict[tuple[int, ...], str]:
        first = {piece.shape: piece for piece in reversed(self.pieces)}
        return {shape: self._name(first[shape]) for shape in dict.fromkeys(piece.shape for piece in self.pieces)}

    def mixed_types(self) -> tuple[str, str] | None:
        """Name one array of floats and one of integers, if there are both."""
        by_kind = {piece.dtype.kind == "f": piece.member for piece in self.pieces if piece.rows > 1}
        return (str(by_kind[True]), str(by_kind[False])) if len(by_kind) > 1 else None

    def with_pieces(self, pieces: list[Piece]) -> "StoredColumn":
        return self if pieces == self.pieces else StoredColumn(self.key, pieces)

    def loaded(self) -> "StoredColumn":
        """A copy in memory. It is one array where it can be, so that a batch is one gather."""
        whole = None if self.ragged or not self._here.all() else np.empty((len(self), *self.largest), self.dtype)

        def load_piece(number: int) -> Piece:
            piece, start, done = self.pieces[number], self.starts[number], 0
            if not piece.is_here:
                return piece
            held = np.empty((piece.rows, *piece.shape), self.dtype) if whole is None else whole[start:][: piece.rows]
            for chunk in piece.scan():
                held[done : done + len(chunk)] = chunk
                done += len(chunk)
            return replace(piece, source=held, dtype=self.dtype)

        first = self.pieces[0].member
        threads = MOST_THREADS if isinstance(first, MemberInFile) and first.file.slow else 1
        return StoredColumn(self.key, in_threads(load_piece, range(len(self.pieces)), threads), whole)

    def scan_share(self, share: Share) -> Iterator[tuple[int, np.ndarray]]:
        for number in np.flatnonzero(self._here).tolist():
            piece, start = self.pieces[number], int(self.starts[number])
            # A checksum cannot be put together from some of the columns. Staging has verified all but stored members.
            rows = share.rows_of(start, piece.rows, len(self), divisible=not piece.columns)
            whole, start, crc = len(rows) == piece.rows, start + rows.start, 0
            for chunk in piece.scan() if whole else piece.scan_rows(rows):
                if not whole and piece.is_the_members_bytes:
                    crc = isal_zlib.crc32(chunk.reshape(-1).view(np.uint8).data, crc)
                yield start, chunk
                start += len(chunk)
            if rows and not whole and piece.is_the_members_bytes:
                share.checksums.append((number, crc, len(rows) * piece.row_bytes))

    def verify(self, checksums: list[Checksum]) -> None:
        """Verify the members that hosts read in parts, from all shares' checksums in order."""
        by_piece = defaultdict(list)
        for number, crc, size in checksums:
            by_piece[number].append((crc, size))
        for number, parts in by_piece.items():
            piece = self.pieces[number]
            if sum(size for _, size in parts) == piece.nbytes:  # It is less if some host has the member deflated.
                piece.member.verify_parts(parts)

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return self._shapes[self._piece_of(rows)]

    def is_here(self, rows: np.ndarray) -> np.ndarray:
        return self._here[self._piece_of(rows)]

    def take(
        self, rows: np.ndarray, fill: object = 0, dtype: np.dtype | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        return self.take_runs(rows, None, fill, dtype, out)

    def take_runs(
        self, rows: np.ndarray, run: int | None, fill: object, dtype: np.dtype | None, out: np.ndarray | None
    ) -> np.ndarray:
        """Read as `take` does. With `run`, each example is that many consecutive rows of one piece."""
        dtype = dtype or self.dtype
        if self._whole is not None:
            return take_from(self._whole, rows, run, out).astype(dtype, copy=False)
        if len(self.pieces) == 1:
            return self.pieces[0].take(rows, run, out).astype(dtype, copy=False)
        owners = self._piece_of(rows)
        shape = self._shapes[owners].max(axis=0) if self.ragged else self.largest
        is_local = self._local_rows and len(rows) and self._here[owners].all()
        stored_dtype = self.pieces[0].dtype
        # A fill need not fit in the stored type, and a run of shorter rows has gaps between them.
        together = self._local_rows if is_local and not (self.ragged and (run or dtype != stored_dtype)) else None
        read_dtype = stored_dtype if together else dtype
        if out is None or out.dtype != read_dtype:
            out = np.empty((len(rows), *([run] if run else ()), *shape), read_dtype)
        if self.ragged:
            out[...] = fill
        if together:
            together.read(owners, rows - self.starts[owners], run or 1, out)
            return out.astype(dtype, copy=False)

        def read_piece(places: np.ndarray) -> None:
            owner = owners[places[0]]
            put(out, places, self.pieces[owner].take(rows[places] - self.starts[owner], run))

        groups = places_by_value(owners)
        slow = any(self.pieces[owners[places[0]]].slow for places in groups)
        in_threads(read_piece, groups, MOST_THREADS if slow else 1)
        return out

    def locate(self, row: int, step: int = 0) -> str:
        owner = int(self._piece_of(np.array(row)))
        piece = self.pieces[owner]
        if file := piece.member.file_of(int(row - self.starts[owner])):
            return str(file)
        if piece.first_row is None:
            return self._name(piece)
        return f"Row {piece.first_row + row - self.starts[owner]} of {self._name(piece)}"

    @cached_property
    def _local_rows(self) -> LocalRows | None:
        return LocalRows.of(self.pieces)

    def _name(self, piece: Piece) -> str:
        return f"{self.key!r} in {piece.member.path}" if piece.columns else str(piece.member)

    def _piece_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1


Staged = dict[StoredColumn, StoredColumn]  # For each column, the one that is faster to read.


def open_columns(
    chosen: Iterable[tuple[Source, dict[str, Array]]], peers: Peers = ALONE
) -> tuple[dict[str, StoredColumn], list[int], str]:
    """Join each key's arrays over the sources. Give the columns, each source's number of rows, and the fingerprint."""
    pieces: dict[str, list[Piece]] = defaultdict(list)
    rows_by_source, digest = [], hashlib.sha256()
    for source, arrays in chosen:
        lengths = {}
        for key, array in arrays.items():
            sliced = slices.split_key(key)[0] + array.columns if array.columns else key
            found = [with_columns(piece, sliced) for piece in pieces_of(array, peers)]
            pieces[key] += found
            keys = (member.key for member in array.members)
            numbered = f" (the numbered members {some(keys, 3)})" if array.numbers else ""
            lengths[f"{array.key!r}{numbered}"] = rows = sum(piece.rows for piece in found)
            fingerprint = " ".join(member.fingerprint() for member in array.members)
            digest.update(f"{fingerprint}{slices.index_of(key) or ''};".encode())
        rows_by_source.append(rows)
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{key} has {count:,}" for key, count in lengths.items())
            raise InputError(
                f"In {source.path}, the arrays differ in length: {listed}. Each needs one row per example; "
                "input_keys, label_keys and weight_key choose others, and weight_key=[] none."
            )
    columns = {key: StoredColumn(key, found) for key, found in pieces.items() if found}
    return columns, rows_by_source, digest.hexdigest()[:16]


def overlap(one: Column, other: Column) -> bool:
    """Whether two columns share some stored values."""
    first, second = (column.stored.pieces[0] for column in (one, other))
    if first.member.columns and second.member.columns:
        names = {column.name for column in one.table_columns}
        return any(column.name in names for column in other.table_columns)
    if first.member != second.member or not (first.columns and second.columns):
        return first.member == second.member
    used = np.zeros((1, *first.whole_shape), bool)
    used[first.columns] = True
    return bool(used[second.columns].any())


def check_widths(*columns: Column) -> None:
    """Refuse a key that counts from the end if its tables differ in width: it would name different columns."""
    key = columns[0].key
    members = [piece.member for column in columns for piece in column.stored.pieces if piece.dtype.kind == "f"]
    tables = {member.shape[1]: member for member in members if len(member.shape) == 2}
    if len(tables) > 1 and "-" in slices.split_key(key)[1]:
        one, other, *_ = (f"{member} has {width} columns" for width, member in tables.items())
        raise InputError(f"Archives disagree: {one}, but {other}, so {key!r} differs in meaning. Save them alike.")


def places_by_value(values: np.ndarray) -> list[np.ndarray]:
    """For each distinct value, where it occurs. The values are 0 or more."""
    order = np.argsort(values, kind="stable")
    borders = [*np.flatnonzero(np.diff(values[order], prepend=-1)), len(values)]
    return [order[low:high] for low, high in pairwise(borders)]


def consecutive(numbers: np.ndarray) -> list[np.ndarray]:
    """Split rising numbers into runs that have no gap."""
    return np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if len(numbers) else []


def put(out: np.ndarray, places: np.ndarray | slice, examples: np.ndarray) -> None:
    """Copy examples into these rows of `out`. One that is smaller than a row goes into its first corner."""
    corner: tuple = (places, *map(slice, examples.shape[1:]))
    out[corner] = examples
