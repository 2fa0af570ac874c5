"""A piece: consecutive examples of one shape, and the place that they are read from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapetrain.base import slices
from tapetrain.base.console import size
from tapetrain.base.errors import InputError
from tapetrain.base.peers import ALONE, Peers
from tapetrain.formats import members
from tapetrain.formats.members import Member, MemberElsewhere, Rows
from tapetrain.formats.scanned import Scanned
from tapetrain.formats.sources import Array

MAX_EXAMPLE_BYTES = 10**9
_MOST_READ_AT_ONCE = 2**25
_SHORTEST_TAKEN_IN_RUNS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Piece:
    member: Member
    rows: int
    shape: tuple[int, ...]
    dtype: np.dtype
    first_row: int | None = 0  # Within the member; None if the member is one example.
    source: np.ndarray | Rows | None = None  # None if the member can only be scanned.
    columns: slices.Index | None = None  # The columns that the key names, as in data[:, -1].
    whole_shape: tuple[int, ...] = ()  # An example's shape before `columns` are chosen.
    is_a_copy: bool = False  # Whether the source is a verified copy of just these examples, in scratch space.

    @property
    def copied(self) -> bool:
        """Whether the source holds just these examples, and not the member's own rows."""
        return self.is_a_copy or isinstance(self.source, np.ndarray)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def is_here(self) -> bool:
        return not isinstance(self.member, MemberElsewhere)

    @property
    def slow(self) -> bool:
        return not isinstance(self.source, np.ndarray | None) and self.source.slow

    @property
    def is_the_members_bytes(self) -> bool:
        return not (self.copied or self.columns) and self.member.rows() is not None

    def scan(self) -> Iterator[np.ndarray]:
        """Give all rows in order. What comes from the member is verified on the way."""
        if self.copied:
            yield from self.scan_rows(range(self.rows))
        elif self.first_row is None:
            yield self._chosen(self.member.whole()[None])
        else:
            yield from map(self._chosen, self.member.scan())

    def scan_rows(self, rows: range) -> Iterator[np.ndarray]:
        step = max((_MOST_READ_AT_ONCE if self.slow else members.CHUNK_BYTES) // self.row_bytes, 1)
        for start in rows[::step]:
            yield self.take(np.arange(start, min(start + step, rows.stop)))

    def take(self, rows: np.ndarray, run: int | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """Read rows, perhaps into `out`. With `run`, read that many consecutive rows from each of `rows` on."""
        leading = (len(rows), run) if run else (len(rows),)
        if isinstance(self.source, np.ndarray):
            values = take_from(self.source, rows, run, out)
            return values if values is out else values.reshape(*leading, *self.shape)
        if self.source is None:  # Each such read scans the member, so a job stages it first.
            wanted, places = np.unique(rows[:, None] + np.arange(run or 1), return_inverse=True)
            return Scanned(self.scan(), range(self.rows)).take(wanted)[places.reshape(leading)]
        if out is None or out.dtype != self.dtype:
            out = np.empty((*leading, *self.shape), self.dtype)
        if self.copied or not self.columns:
            self.source.read(rows, self.row_bytes, out, run or 1)
            return out
        # Whole rows are read, a bounded number at a time: they may be far wider than the columns that are kept.
        whole_bytes = math.prod(self.whole_shape) * self.dtype.itemsize
        step = max(_MOST_READ_AT_ONCE // (whole_bytes * (run or 1)), 1)
        for start in range(0, len(rows), step):
            some, kept = rows[start : start + step], out[start : start + step]
            whole = np.empty((len(some) * (run or 1), *self.whole_shape), self.dtype)
            self.source.read(some, whole_bytes, whole, run or 1)
            kept[...] = whole[self.columns].reshape(kept.shape)
        return out

    def _chosen(self, rows: np.ndarray) -> np.ndarray:
        return (rows[self.columns] if self.columns else rows).reshape(-1, *self.shape)


def take_from(array: np.ndarray, rows: np.ndarray, run: int | None, out: np.ndarray | None = None) -> np.ndarray:
    """Gather rows, or `run` rows from each on, with Python's lock released. They go into `out` if it has their type."""
    # `take` would first copy an array that is not contiguous, and is slow on runs of very short rows.
    if not array.flags.c_contiguous or (run and array[0].nbytes < _SHORTEST_TAKEN_IN_RUNS):
        return np.moveaxis(sliding_window_view(array, run, axis=0), -1, 1)[rows] if run else array[rows]
    indices = rows[:, None] + np.arange(run) if run else rows
    if out is None or out.dtype != array.dtype or out.shape != (*indices.shape, *array.shape[1:]):
        return array.take(indices, axis=0)
    return array.take(indices, axis=0, out=out, mode="clip")  # In its default mode, it fills a copy first.


def pieces_of(array: Array, peers: Peers = ALONE) -> list[Piece]:
    """Split an array into runs of examples of one shape. Only an object array is read for this."""
    for member in array.members:
        if member.fault:
            raise InputError(f"{member} cannot be read: {member.fault}. Save the file again with np.savez.")
    first = array.members[0]
    if numbers := array.numbers:
        for expected, (number, member) in enumerate(zip(numbers, array.members, strict=True), min(numbers[0], 1)):
            if number != expected:
                raise InputError(
                    f"{member} stands where number {expected} should. Number the examples from 0 or 1, with no gaps."
                )
        pieces = [_one_example(member) for member in array.members]
    elif not first.shape:
        kind = "one pickled object, such as a dict" if first.dtype.hasobject else "a single value"
        raise InputError(f"{first} is {kind}. Save an array with one row per example.")
    elif first.dtype.hasobject:
        pieces = _of_objects(first, peers)
    else:
        pieces = [Piece(first, first.shape[0], first.shape[1:], first.dtype, 0, first.rows())]
    return [_checked(piece) for piece in pieces if piece.rows]


def _one_example(member: Member) -> Piece:
    source = member.rows()
    source = source[None] if isinstance(source, np.ndarray) else source
    return Piece(member, 1, member.shape, member.dtype, None, source)


def _of_objects(member: Member, peers: Peers) -> list[Piece]:
    """Read an object array. No header says what it holds, so the host that has it tells the others."""
    own = None
    if not isinstance(member, MemberElsewhere):
        values = member.objects()
        runs = [value[None] for value in values] if isinstance(values, list) else [values]
        own = [Piece(member, len(run), run.shape[1:], run.dtype, row, run) for row, run in enumerate(runs)]
    told = peers.gather(own and [(piece.rows, piece.shape, piece.dtype.str, piece.first_row) for piece in own])
    theirs = next(pieces for pieces in told if pieces is not None)
    return own or [Piece(member, rows, tuple(shape), np.dtype(dtype), row) for rows, shape, dtype, row in theirs]


def _checked(piece: Piece) -> Piece:
    where = piece.member if piece.rows > 1 or not piece.first_row else f"Row {piece.first_row} of {piece.member}"
    if piece.dtype.kind not in "biufSUM":
        raise InputError(f"{where} has the type {piece.dtype}. Save real numbers, bools or text, one array per key.")
    if not piece.row_bytes:
        raise InputError(f"{where} has an empty example, of shape {piece.shape}. Leave it out.")
    if piece.row_bytes > MAX_EXAMPLE_BYTES:
        raise InputError(
            f"{where} has examples of {size(piece.row_bytes)}; the limit is {size(MAX_EXAMPLE_BYTES)}. "
            "The first axis must count the examples."
        )
    return piece


def with_columns(piece: Piece, key: str) -> Piece:
    """Keep only the columns that the key names, if it names any."""
    if not (index := slices.index_of(key)):
        return piece
    stored = (piece.rows, *piece.shape)
    if piece.first_row is None:
        raise InputError(f"The key {key!r} names columns of numbered members. Save them as one array.")
    try:
        rows, *shape = np.empty((0, *piece.shape))[index].shape
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(f"The key {key!r} does not fit {piece.member}, of shape {stored}: {error}.") from None
    axes = sum(part is not None and part is not Ellipsis for part in index)
    if rows or not all(shape) or (index[0] is Ellipsis and axes == len(stored)):
        raise InputError(f"The key {key!r} must keep every row and some columns of {piece.member}, of shape {stored}.")
    source = piece.source[index] if isinstance(piece.source, np.ndarray) else piece.source
    return replace(piece, shape=tuple(shape), source=source, columns=index, whole_shape=piece.shape)
