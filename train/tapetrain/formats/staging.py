"""Make every column readable at random: in memory if it is small, else in place, else rewritten in scratch space."""

import math
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

from tapetrain.base import console
from tapetrain.base.errors import InputError, JobError
from tapetrain.base.hardware import host_cores, host_memory_bytes
from tapetrain.formats.columns import StoredColumn
from tapetrain.formats.inflating import InflatedMember, spacing_for
from tapetrain.formats.members import StoredRows
from tapetrain.formats.npy import NpyMember
from tapetrain.formats.pieces import Piece
from tapetrain.storage.local import Scratch
from tapetrain.storage.spans import in_threads

MEMORY_BYTES = 256_000_000
MEMORY_SHARE_FOR_SHORT_ROWS = 0.25
_SHORT_ROW_BYTES = 2**15  # From a file, such rows are bound by their system calls, which threads do not speed up.
_MOST_THREADS = 4  # Each holds its own buffers.


@dataclass(frozen=True)
class Plan:
    in_memory: list[StoredColumn]
    inflated_in_place: list[Piece]
    rewritten: list[Piece]

    @classmethod
    def of(cls, columns: list[StoredColumn], read_by_row: Collection[StoredColumn]) -> "Plan":
        """Decide where each column is read from. A deflated array stays in place, unless it is read row by row."""
        held, plan = _fitting_in_memory(columns, MEMORY_BYTES), cls([], [], [])
        for column in columns:
            if column in held:
                plan.in_memory.append(column)
                continue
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


def stage(plan: Plan, scratch_dir: str | None, channels: Iterable[Path]) -> None:
    folder = checked_folder(scratch_dir, plan.scratch_bytes, channels) if plan.rewritten else None
    try:
        _load(plan.in_memory, scratch_dir)
        if folder:
            _rewrite_all(plan.rewritten, folder)
    except OSError as error:
        where = scratch_dir or tempfile.gettempdir()
        raise JobError(f"Cannot write to {where}: {error.strerror}. Set scratch_dir to another folder.") from None
    _index_all(plan.inflated_in_place)


def hold_short_rows(columns: list[StoredColumn], scratch_dir: str | None) -> None:
    """Hold staged columns of short rows in memory, as far as they fit in a share of the host's."""
    local = [column for column in columns if column.in_files and not column.slow]
    short = [column for column in local if math.prod(column.largest) * column.dtype.itemsize < _SHORT_ROW_BYTES]
    _load(_fitting_in_memory(short, MEMORY_SHARE_FOR_SHORT_ROWS * host_memory_bytes()), scratch_dir)


def _load(columns: list[StoredColumn], scratch_dir: str | None) -> None:
    with console.progress("Loading", sum(column.nbytes for column in columns)) as progress:
        for column in columns:
            column.load(scratch_dir)
            progress.advance(column.nbytes)


def free_bytes(scratch_dir: str | None) -> int:
    """The free scratch space: 0 if the folder cannot be written, as in a read-only container."""
    try:
        return shutil.disk_usage(_writable(scratch_dir)).free
    except InputError:
        return 0


def checked_folder(scratch_dir: str | None, needed: int, channels: Iterable[Path]) -> Path:
    folder = Path(scratch_dir or tempfile.gettempdir())
    for channel in channels:
        if folder.resolve().is_relative_to(channel.resolve()):
            raise InputError(f"The scratch folder {folder} is inside the channel {channel}. Set scratch_dir elsewhere.")
    free = shutil.disk_usage(_writable(scratch_dir)).free
    if free < needed:
        raise InputError(
            f"Deflated and Fortran-order arrays need {needed:,} bytes ({console.size(needed)}) of scratch space, but "
            f"{folder} has {console.size(free)} free. Set scratch_dir, or save in C order and set shuffle=blocks."
        )
    return folder


def _writable(scratch_dir: str | None) -> Path:
    folder = Path(scratch_dir or tempfile.gettempdir())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Set scratch_dir to another folder.") from None
    return folder


def _rewrite_all(pieces: list[Piece], folder: Path) -> None:
    *starts, total = accumulate((piece.nbytes for piece in pieces), initial=0)
    console.say(f"Rewriting {console.size(total)} of deflated or Fortran-order arrays into scratch space.")
    scratch = Scratch(folder, total)

    def rewrite(piece: Piece, start: int) -> Iterator[int]:
        offset = start
        for chunk in piece.scan(str(folder)):
            scratch.write(offset, chunk.tobytes())
            offset += chunk.nbytes
            yield chunk.nbytes
        piece.source, piece.copied = StoredRows(scratch, start), True

    _run_all("Staging", total, [partial(rewrite, piece, start) for piece, start in zip(pieces, starts, strict=True)])


def _index_all(pieces: list[Piece]) -> None:
    deflated = [(piece, piece.member) for piece in pieces if isinstance(piece.member, NpyMember)]
    inflated = {member: InflatedMember(member) for _, member in deflated}  # Two keys may name columns of one member.
    for piece, member in deflated:
        piece.source = StoredRows(inflated[member], member.header_size)
    spacing = spacing_for(sum(member.size for member in inflated))
    # A member that is a single example is always inflated from its start.
    with_rows = {member: None for piece, member in deflated if piece.rows > 1}
    if with_rows:
        total = sum(member.size for member in with_rows)
        _run_all("Indexing", total, [partial(inflated[member].index, spacing) for member in with_rows])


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
