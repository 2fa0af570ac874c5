"""Make columns fast to read at random: in memory if they are small, else in place, else rewritten in scratch space."""

import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.hardware import host_cores, host_memory_bytes
from tapetrain.formats.columns import Staged, StoredColumn
from tapetrain.formats.inflating import InflatedMember, spacing_for
from tapetrain.formats.members import StoredRows
from tapetrain.formats.npy import NpyMember
from tapetrain.formats.pieces import Piece
from tapetrain.storage import scratch
from tapetrain.storage.spans import in_threads

MEMORY_BYTES = 256_000_000
MEMORY_SHARE_FOR_SHORT_ROWS = 0.25
_SHORT_ROW_BYTES = 2**15  # Each row that is read from a file has a fixed cost, which weighs most on short ones.
_MOST_THREADS = 4  # Each holds its own buffers.


@dataclass(frozen=True)
class Plan:
    in_memory: list[StoredColumn]
    streamed: list[StoredColumn]
    inflated_in_place: list[Piece]
    rewritten: list[Piece]

    @classmethod
    def of(cls, columns: list[StoredColumn], read_by_row: Collection[StoredColumn]) -> "Plan":
        """Decide where each column is read from. A deflated array stays in place, unless it is read row by row."""
        held = _fitting_in_memory(columns, MEMORY_BYTES)
        plan = cls(held, [column for column in columns if column not in held], [], [])
        for column in plan.streamed:
            for piece in (piece for piece in column.own_pieces if piece.source is None):
                stays = isinstance(piece.member, NpyMember) and not piece.member.fortran and column not in read_by_row
                (plan.inflated_in_place if stays else plan.rewritten).append(piece)
        return plan

    @property
    def scratch_bytes(self) -> int:
        # A member that is both deflated and in Fortran order is inflated first, and transposed from there.
        members = (piece.member for piece in self.rewritten if isinstance(piece.member, NpyMember))
        twice = sorted(member.data_size for member in members if member.deflated and member.fortran)
        return sum(piece.nbytes for piece in self.rewritten) + sum(twice[-_MOST_THREADS:])


def _fitting_in_memory(columns: Iterable[StoredColumn], most_bytes: float) -> list[StoredColumn]:
    """Choose the columns to hold in memory, smallest first, so that labels fit even where inputs do not."""
    ordered = sorted(columns, key=lambda column: column.nbytes)
    totals = accumulate(column.nbytes for column in ordered)
    return [column for column, total in zip(ordered, totals, strict=True) if total <= most_bytes]


def stage(plan: Plan, channels: Iterable[Path] = ()) -> Staged:
    """Carry the plan out, and give a new column for each of its columns."""
    if plan.rewritten:
        _check_scratch_space(plan.scratch_bytes, channels)
    with scratch.blaming_the_folder():
        staged = _loaded(plan.in_memory)
        pieces = _rewritten(plan.rewritten) if plan.rewritten else {}
    pieces |= _indexed(plan.inflated_in_place)
    for column in plan.streamed:
        staged[column] = column.with_pieces([pieces.get(piece, piece) for piece in column.pieces])
    return staged


def hold_short_rows(columns: list[StoredColumn]) -> Staged:
    """Hold staged columns of short rows in memory, as far as they fit in a share of the host's."""
    local = [column for column in columns if column.in_files and not column.slow]
    short = [column for column in local if math.prod(column.largest) * column.dtype.itemsize < _SHORT_ROW_BYTES]
    return _loaded(_fitting_in_memory(short, MEMORY_SHARE_FOR_SHORT_ROWS * host_memory_bytes()))


def _loaded(columns: list[StoredColumn]) -> Staged:
    loaded = {}
    with console.progress("Loading", sum(column.nbytes for column in columns)) as progress:
        for column in columns:
            loaded[column] = column.loaded()
            progress.advance(column.nbytes)
    return loaded


def _check_scratch_space(needed: int, channels: Iterable[Path]) -> None:
    folder = scratch.folder()
    for channel in channels:
        if folder.resolve().is_relative_to(channel.resolve()):
            raise InputError(f"The scratch folder {folder} is inside the channel {channel}. Set scratch_dir elsewhere.")
    scratch.make_folder()
    if (free := scratch.free_bytes()) < needed:
        raise InputError(
            f"Deflated and Fortran-order arrays need {needed:,} bytes ({console.size(needed)}) of scratch space, but "
            f"{folder} has {console.size(free)} free. Set scratch_dir, or save in C order and set shuffle=blocks."
        )


def _rewritten(pieces: list[Piece]) -> dict[Piece, Piece]:
    *offsets, total = accumulate((piece.nbytes for piece in pieces), initial=0)
    starts = dict(zip(pieces, offsets, strict=True))
    console.say(f"Rewriting {console.size(total)} of deflated or Fortran-order arrays into scratch space.")
    file = scratch.ScratchFile(total)

    def rewrite(piece: Piece, offset: int) -> Iterator[int]:
        for chunk in piece.scan():
            file.write(offset, chunk.tobytes())
            offset += chunk.nbytes
            yield chunk.nbytes

    _run_all("Staging", total, [partial(rewrite, piece, start) for piece, start in starts.items()])
    return {piece: replace(piece, source=StoredRows(file, start), is_a_copy=True) for piece, start in starts.items()}


def _indexed(pieces: list[Piece]) -> dict[Piece, Piece]:
    deflated = [(piece, piece.member) for piece in pieces if isinstance(piece.member, NpyMember)]
    inflated = {member: InflatedMember(member) for _, member in deflated}  # Two keys may name columns of one member.
    spacing = spacing_for(sum(member.size for member in inflated))
    # A member that is a single example is always inflated from its start.
    with_rows = {member: None for piece, member in deflated if piece.rows > 1}
    if with_rows:
        total = sum(member.size for member in with_rows)
        _run_all("Indexing", total, [partial(inflated[member].index, spacing) for member in with_rows])
    return {piece: replace(piece, source=StoredRows(inflated[it], it.header_size)) for piece, it in deflated}


def _run_all(label: str, total: int, tasks: list[Callable[[], Iterator[int]]]) -> None:
    """Run tasks in threads, under one progress bar. Each task yields the number of bytes that it has done."""
    abandoned = threading.Event()

    def run(task: Callable[[], Iterator[int]]) -> None:
        for done in task():
            if abandoned.is_set():  # A stop must not wait for a huge member.
                return
            progress.advance(done)

    with console.progress(label, total) as progress:
        try:
            in_threads(run, tasks, min(host_cores(), _MOST_THREADS))
        finally:
            abandoned.set()
