"""Write predictions that arrive a few rows at a time, as .npz, CSV or Parquet."""

import math
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.folders import replacing
from tapetrain.formats.members import CHUNK_BYTES
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.csv_text import CsvText, column_names
from tapetrain.storage import scratch

_OTHER_FORMATS = {
    *("tsv", "txt", "json", "jsonl", "ndjson", "yaml", "yml", "xml", "html", "md", "xls", "xlsx", "ods"),
    *("npy", "feather", "arrow", "orc", "avro", "h5", "hdf5", "nc", "mat", "zarr", "db", "sqlite"),
    *("pkl", "pickle", "joblib", "pt", "safetensors", "tfrecord", "tfrecords", "gz", "bz2", "xz", "zst", "tar", "tgz"),
}


def format_of(path: Path) -> str:
    """Which format to write. A name with no known suffix, such as a device's, gets an .npz."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"--output {path} names a format that predict does not write. End it in .npz, .csv or .parquet."
        )
    return {"csv": "csv", "parquet": "parquet", "pq": "parquet"}.get(suffix, "npz")


class GrowingArray:
    """Collects one array's rows in a temporary file, because a zip is written one member at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._runs: list[tuple[int, tuple[int, ...]]] = []  # How many examples in a row have which shape.

    def add(self, rows: np.ndarray) -> None:
        self._dtype = rows.dtype
        self._file.write(rows.tobytes())
        before = self._runs.pop()[0] if self._runs and self._runs[-1][1] == rows.shape[1:] else 0
        self._runs.append((before + len(rows), rows.shape[1:]))

    def describe(self, name: str) -> str:
        if len(self._runs) > 1:
            return f"{self._dtype}, one member per example: {name}/0 to {name}/{sum(n for n, _ in self._runs) - 1}"
        return f"{(self._runs[0][0], *self._runs[0][1])} {self._dtype}"

    def copy_to(self, archive: zipfile.ZipFile, name: str) -> None:
        self._file.seek(0)
        if len(self._runs) == 1:
            self._copy_member(archive, name, (self._runs[0][0], *self._runs[0][1]))
        else:
            # No output's name has a slash, so these collide with none.
            for number, shape in enumerate(shape for count, shape in self._runs for _ in range(count)):
                self._copy_member(archive, f"{name}/{number}", shape)

    def _copy_member(self, archive: zipfile.ZipFile, name: str, shape: tuple[int, ...]) -> None:
        size = math.prod(shape) * self._dtype.itemsize
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            for done in range(0, size, CHUNK_BYTES):
                member.write(self._file.read(min(CHUNK_BYTES, size - done)))


def write_npz(path: Path, answers: Iterable[Arrays]) -> dict[str, str]:
    """Write the rows as an .npz, and return a description of each member."""
    with _opened(path) as file, ExitStack() as files:
        target: Any = file
        folder = path.resolve().parent
        if _is_stream(path):
            # Without seek and tell, which /dev/null answers wrongly, zipfile writes from front to back.
            target, folder = SimpleNamespace(write=file.write, flush=file.flush), scratch.folder()
        arrays: dict[str, GrowingArray] = defaultdict(
            lambda: GrowingArray(files.enter_context(tempfile.TemporaryFile(dir=folder)))
        )
        for answer in answers:
            for name, rows in answer.items():
                arrays[name].add(rows)
        with zipfile.ZipFile(target, "w") as archive:
            for name, array in arrays.items():
                array.copy_to(archive, name)
    return {name: array.describe(name) for name, array in arrays.items()}


def write_csv(path: Path, answers: Iterable[Arrays], last_axes: dict[str, tuple]) -> dict[str, str]:
    """Write the rows as CSV, and return a description of the columns."""
    text = CsvText()
    with _opened(path) as file:
        for number, (names, answer) in enumerate(_with_column_names(answers, last_axes)):
            if not number:
                file.writelines(text.lines({"header": np.array([names])}))
            file.writelines(text.lines(answer))
    if text.guarded:
        console.warn(
            f"A ' now stands before {console.counted(text.guarded, 'text')} that a spreadsheet would run as a formula. "
            "Parquet and .npz keep text exactly."
        )
    return {"columns": console.some(names)}


def write_parquet(
    path: Path, answers: Iterable[Arrays], last_axes: dict[str, tuple], zones: dict[str, str]
) -> dict[str, str]:
    """Write the columns that a CSV would have, and return a description of them. Those in `zones` hold times."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _opened(path) as file, ExitStack() as writers:
        for number, columns in enumerate(as_columns(answers, last_axes)):
            names, table = list(columns), pa.table(columns)
            for name, zone in zones.items():
                table = table.set_column(names.index(name), name, table[name].cast(pa.timestamp("us", zone)))
            if not number:
                writer = writers.enter_context(pq.ParquetWriter(file, table.schema))
            writer.write_table(table)
    return {"columns": console.some(names)}


def as_columns(answers: Iterable[Arrays], last_axes: dict[str, tuple]) -> Iterator[Arrays]:
    """The same rows, with an array for each column that a CSV would have."""
    for names, answer in _with_column_names(answers, last_axes):
        columns = [column for rows in answer.values() for column in rows.reshape(len(rows), -1).T]
        yield dict(zip(names, map(np.ascontiguousarray, columns), strict=True))


def _with_column_names(answers: Iterable[Arrays], last_axes: dict[str, tuple]) -> Iterator[tuple[list[str], Arrays]]:
    first_shapes = None
    for answer in answers:
        shapes = {name: rows.shape[1:] for name, rows in answer.items()}
        if first_shapes is None:
            first_shapes, names = shapes, column_names(shapes, last_axes)
        if shapes != first_shapes:
            raise InputError("The outputs differ in size between examples, so they fit no table. Write an .npz.")
        yield names, answer


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Open the output. A file appears only if the block ends without an error. A symlink is followed."""
    with nullcontext(path) if _is_stream(path) else replacing(path.resolve()) as target, target.open("wb") as file:
        yield file


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()
