"""The table of formats, and the search for a channel's sources."""

import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from tapetrain.base import console
from tapetrain.base.channels import Channel, DataFunction, GivenArrays, GivenTable
from tapetrain.base.errors import InputError
from tapetrain.base.names import INPUT_NAMES, LABEL_NAMES, natural_order, split_of_key
from tapetrain.base.user_code import UsersCode
from tapetrain.formats import dicts, npz
from tapetrain.formats.members import Member
from tapetrain.formats.sources import Name, Source, source_of
from tapetrain.formats.tables.table import ColumnHeader
from tapetrain.storage.file import File
from tapetrain.storage.local import LocalFile
from tapetrain.storage.spans import MOST_THREADS, in_threads


class Format(NamedTuple):
    list_members: Callable[[File], Sequence[Member]]
    by_folder: bool = False  # Whether each file is one array, and a folder of them is one source.
    is_table: bool = False


def _table(place: str) -> Format:
    """The format of a subclass of `Table`, which is imported only when such a file is met."""
    return Format(lambda file: pkgutil.resolve_name(f"tapetrain.formats.tables.{place}")(file).members(), is_table=True)


# By the end of a file's name.
FORMATS = {
    ".npz": Format(npz.list_members),
    ".npy": Format(npz.list_members, by_folder=True),
    **dict.fromkeys((".csv", ".tsv", ".csv.gz", ".tsv.gz"), _table("csv_file:CsvTable")),
    **dict.fromkeys((".parquet", ".pq"), _table("parquet_file:ParquetTable")),
}
DATA_FILES = ".npz, .npy, .csv, .tsv, .csv.gz or .parquet"
Listing = dict[Name, Callable[[], File]]  # Only files that are data get opened.
# Hidden files, macOS's leftovers, and a job's own checkpoints, since an output may lie inside the data's folder.
_NOT_DATA = re.compile(r"\..*|__MACOSX|checkpoint-[0-9]{8,}\.npz", re.DOTALL)


def find_sources(channel: Channel, may_be_empty: bool = False) -> list[Source]:
    """Read the headers of a channel's files, in natural name order."""
    if isinstance(channel, DataFunction):
        channel = channel.call(UsersCode())
    if isinstance(channel, GivenArrays):
        return [source_of(str(channel), (), dicts.list_members(channel))]
    if isinstance(channel, GivenTable):
        from tapetrain.formats.tables.typed import given_table

        return [source_of(str(channel), (), given_table(channel).members())]
    listing = _list_local(channel) if isinstance(channel, Path) else _list_s3(channel)
    if not isinstance(listing, dict):  # A file that is given by name needs no suffix.
        name: Name = (PurePath(channel).name,)
        return [source_of(channel, name, (format_of(name[-1]) or FORMATS[".npz"]).list_members(listing))]
    names = sorted(listing, key=lambda name: [natural_order(part) for part in name])
    formats = {name: format for name in names if (format := format_of(name[-1]))}
    if not all(format.is_table for format in formats.values()):  # Beside arrays, a CSV is more likely their notes.
        formats = {name: format for name, format in formats.items() if not format.is_table}
    groups: dict[Name, list[Name]] = {}
    for name, format in formats.items():
        groups.setdefault(name[:-1] if format.by_folder else name, []).append(name)
    if not all(format.by_folder for format in formats.values()):
        groups = {name: files for name, files in groups.items() if files == [name] or _is_data_set(files)}
    if not groups and not may_be_empty:
        held = console.some(name[-1] for name in names) or "nothing"
        raise InputError(f"{channel} holds no {DATA_FILES} file; it holds {held}.")

    def read_headers(name: Name) -> Source:
        path = channel.joinpath(*name) if isinstance(channel, Path) else "/".join((channel.removesuffix("/"), *name))
        members = [member for file in groups[name] for member in formats[file].list_members(listing[file]())]
        if members and isinstance(members[0], ColumnHeader):
            members = members[0].table.members(folders=name[:-1])
        progress.advance(1)
        return source_of(path, name, members)

    with console.progress("Reading headers", len(groups), "files") as progress:
        return in_threads(read_headers, list(groups), 1 if isinstance(channel, Path) else MOST_THREADS)


def _list_local(channel: Path) -> File | Listing:
    if channel.is_file():
        return LocalFile(channel)
    if not channel.is_dir():
        raise InputError(f"There is no file or folder {channel}.")
    return {path.relative_to(channel).parts: partial(LocalFile, path) for path in _walk(channel, set())}


def _list_s3(uri: str) -> File | Listing:
    from tapetrain.storage.s3 import find_objects  # Late, since most jobs never need boto3.

    if not isinstance(found := find_objects(uri), dict):
        return found
    files = {tuple(key.split("/")): file for key, file in found.items()}
    return {name: partial(files.__getitem__, name) for name in files if not any(map(_NOT_DATA.fullmatch, name))}


def format_of(file_name: str) -> Format | None:
    return next((format for suffix, format in FORMATS.items() if file_name.lower().endswith(suffix)), None)


def _is_data_set(npy_files: list[Name]) -> bool:
    """Whether .npy files are named like inputs and labels. Beside .npz files, any others are ignored."""
    names = {split_of_key(PurePath(name[-1]).stem)[1].lower() for name in npy_files}
    return bool(names.intersection(INPUT_NAMES) and names.intersection(LABEL_NAMES))


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # A link may lead in a circle.
        return
    seen.add(folder.resolve())
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    for entry in entries:
        if not _NOT_DATA.fullmatch(entry.name):
            yield from _walk(Path(entry), seen) if entry.is_dir() else [Path(entry)]
