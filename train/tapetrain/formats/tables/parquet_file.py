"""Read a Parquet file in bounded memory, however wide it is, and from S3 in a few large requests."""

import operator
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tapetrain.base.errors import InputError, first_line
from tapetrain.formats.tables.pandas_metadata import PandasMetadata
from tapetrain.formats.tables.table import Table, rows_at_once
from tapetrain.storage import scratch
from tapetrain.storage.file import File

MEMORY_BYTES = 2**28  # For the columns that are read side by side.
_PAGE_BYTES, _PAGES_HELD = 2**20, 3  # A column's reader holds its dictionary, and a page before and after unpacking.
_BUFFER_BYTES, _LARGE_BUFFER_BYTES = 2**18, 2**23
_TIMES = {"coerce_int96_timestamp_unit": "us"}  # In nanoseconds, the year 9999 would wrap round to 1816.


class _Part(NamedTuple):
    """Row groups that are read together, and their columns in bands that each fit in memory."""

    groups: list[int]
    bands: list[list[str]]
    fetched_whole: bool  # Whether a band's chunks are fetched before they are decoded, which joins their requests.


class ParquetTable(Table):
    def __init__(self, file: File, reads_metadata: bool = True) -> None:
        self._file, schema = file, _footer(file).schema_arrow
        self._stored_names = schema.names
        self._pandas = PandasMetadata(schema.pandas_metadata if reads_metadata else None)
        self._ranges = [name for name in self._pandas.ranges if name not in schema.names]
        super().__init__(file.path, [*self._stored_names, *self._ranges], file)

    def without_metadata(self) -> Table:
        table = ParquetTable(self._file, reads_metadata=False)
        table.add_constants(self._constants)
        return table

    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        every_name = [*self._stored_names, *self._ranges]
        names, done = [every_name[place] for place in places], 0
        stored = [name for name in names if name not in self._ranges] or self._stored_names[:1]
        for arrays in self._stored(stored):
            columns = {name: self._pandas.restored(name, cells) for name, cells in zip(stored, arrays, strict=True)}
            for name in self._ranges:
                start, step = self._pandas.ranges[name]
                columns[name] = pa.array(start + step * np.arange(done, done + len(arrays[0])))
            done += len(arrays[0])
            yield [columns[name] for name in names]

    def _stored(self, names: list[str]) -> Iterator[list[pa.Array]]:
        metadata, rows = _footer(self._file).metadata, rows_at_once(len(names))
        for part in _parts(metadata, names, self._file.slow):
            bands = [self._batches(metadata, part, band, rows) for band in part.bands]
            with ExitStack() as stack:
                # All bands but the last wait in scratch space, from where their rows come back in step with it.
                waiting = [stack.enter_context(_spilled(band)) for band in bands[:-1]]
                for batches in zip(*waiting, bands[-1], strict=True):
                    yield [column for batch in batches for column in batch.columns]

    def _batches(self, metadata: pq.FileMetaData, part: _Part, names: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        # With a buffer, memory does not depend on the size of a row group.
        buffer = 0 if part.fetched_whole else _LARGE_BUFFER_BYTES if self._file.slow else _BUFFER_BYTES
        with _blaming_the_file(self._file), self._file.open() as stream:
            options = {"pre_buffer": part.fetched_whole, "buffer_size": buffer, "page_checksum_verification": True}
            parquet = pq.ParquetFile(stream, metadata=metadata, **options, **_TIMES)
            for batch in parquet.iter_batches(rows, part.groups, names, use_threads=False):
                yield batch.select(names)


def _footer(file: File) -> pq.ParquetFile:
    with _blaming_the_file(file), file.open() as stream:
        return pq.ParquetFile(stream, **_TIMES)


def _parts(metadata: pq.FileMetaData, names: list[str], is_remote: bool) -> Iterator[_Part]:
    """Small row groups are joined, so that they share their requests."""
    joined: list[int] = []
    fetched = 0
    for group in range(metadata.num_row_groups):
        stored, unpacked = _sizes(metadata.row_group(group), names)
        fetched_whole = is_remote and max(stored) <= MEMORY_BYTES
        buffers = stored if fetched_whole else [_LARGE_BUFFER_BYTES if is_remote else 0] * len(names)
        pages = [_PAGES_HELD * min(size, _PAGE_BYTES) for size in unpacked]
        bands = _bands(names, list(map(operator.add, buffers, pages)))
        can_join = len(bands) == 1 and fetched_whole == is_remote
        if joined and not (can_join and fetched + sum(buffers) <= MEMORY_BYTES // 4):
            yield _Part(joined, [names], is_remote)
            joined, fetched = [], 0
        if can_join:
            joined.append(group)
            fetched += sum(buffers)
        else:
            yield _Part([group], bands, fetched_whole)
    if joined:
        yield _Part(joined, [names], is_remote)


def _sizes(group: pq.RowGroupMetaData, names: list[str]) -> tuple[list[int], list[int]]:
    """The size of each column's chunk in a row group: as it is stored, and unpacked."""
    chunks = {chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))}
    found = [chunks.get(name) for name in names]  # A nested column has none by its name, and is refused later.
    stored = [chunk.total_compressed_size if chunk else 0 for chunk in found]
    return stored, [chunk.total_uncompressed_size if chunk else 0 for chunk in found]


def _bands(names: list[str], costs: list[int]) -> list[list[str]]:
    bands: list[list[str]] = [[]]
    used = 0
    for name, cost in zip(names, costs, strict=True):
        if bands[-1] and used + cost > MEMORY_BYTES:
            bands.append([])
            used = 0
        bands[-1].append(name)
        used += cost
    return bands


@contextmanager
def _spilled(batches: Iterator[pa.RecordBatch]) -> Iterator[Iterator[pa.RecordBatch]]:
    with scratch.blaming_the_folder(), tempfile.TemporaryFile(dir=scratch.folder()) as file:
        if (first := next(batches, None)) is None:
            yield iter(())
            return
        with pa.ipc.new_stream(file, first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
        file.seek(0)
        yield iter(pa.ipc.open_stream(file))


@contextmanager
def _blaming_the_file(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{file.path} is no Parquet file, or is damaged ({first_line(error)}). Copy or save it again."
        ) from None
