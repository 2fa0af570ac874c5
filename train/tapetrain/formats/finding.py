"""Find a channel's sources, and read their headers."""

from functools import partial
from pathlib import Path, PurePath
from typing import Any

from tapetrain.base import console
from tapetrain.base.channels import Channel, DataFunction, GivenArrays, GivenTable
from tapetrain.base.errors import InputError
from tapetrain.base.names import INPUT_NAMES, LABEL_NAMES, split_of_key
from tapetrain.base.user_code import UsersCode
from tapetrain.formats import dicts
from tapetrain.formats.listing import Entries, Entry, PictureFiles, data_files, list_folder
from tapetrain.formats.pictures import is_a_picture
from tapetrain.formats.recognising import DATA_FILES, FORMATS, suffix_by_content, suffix_by_name
from tapetrain.formats.sources import Name, Source, source_of
from tapetrain.formats.tables.table import ColumnHeader, EmptyTable
from tapetrain.storage.file import File
from tapetrain.storage.local import LocalFile
from tapetrain.storage.spans import MOST_THREADS, in_threads

_MOST_BYTES_OF_SETTINGS = 4096


def find_sources(channel: Channel, may_be_empty: bool = False) -> list[Source]:
    """Read the headers of a channel's files, in natural name order."""
    if isinstance(channel, DataFunction):
        channel = channel.call(UsersCode())
    if isinstance(channel, GivenArrays):
        return [source_of(str(channel), (), dicts.list_members(channel))]
    if isinstance(channel, GivenTable):
        from tapetrain.formats.tables.typed import given_table

        return [source_of(str(channel), (), given_table(channel).members())]
    found = _list_local(channel) if isinstance(channel, Path) else _list_s3(channel)
    if isinstance(found, tuple):
        return _in_a_folder(channel, *found, may_be_empty)
    name = PurePath(channel).name
    if is_a_picture(name):
        parent = channel.parent if isinstance(channel, Path) else channel.rpartition("/")[0]
        return _pictures().sources_of(parent, PictureFiles.of([(name,)]), channel)
    return [source_of(channel, (name,), FORMATS[suffix_of(found)].list_members(found))]


def _pictures() -> Any:
    from tapetrain.formats.pictures import folder  # Late, since it imports pyarrow.

    return folder


def _in_a_folder(channel: Path | str, found: Entries, pictures: PictureFiles, may_be_empty: bool) -> list[Source]:
    """Pictures are the data only where there is no other. Beside a table, they are what its paths point to."""
    sources = _sources_in(channel, found)
    if pictures.counts and not sources:
        return _pictures().sources_of(channel if isinstance(channel, Path) else channel.removesuffix("/"), pictures)
    if pictures.counts and sources[0].is_table:
        _pictures().refuse_unnamed(channel, pictures, sources)
    if not sources and not may_be_empty:
        held = console.some(sorted(name[-1] for name in found if not name[-1].startswith("."))) or "nothing"
        raise InputError(f"{channel} holds no {DATA_FILES} file with data; it holds {held}.")
    return sources


def suffix_of(file: File) -> str:
    """The format of a file that is given by name. Where none fits, the reader of archives says what is wrong."""
    return suffix_by_name(str(file.path)) or suffix_by_content(file) or ".npz"


def _sources_in(folder: Path | str, entries: Entries) -> list[Source]:
    threads = 1 if isinstance(folder, Path) else MOST_THREADS
    formats = data_files(folder, entries, threads)
    groups: dict[Name, list[Name]] = {}
    for name, format in formats.items():
        groups.setdefault(name[:-1] if format.by_folder else name, []).append(name)
    if not all(format.by_folder or format.is_table for format in formats.values()):
        groups = {name: files for name, files in groups.items() if files == [name] or _is_data_set(files)}
    has_arrays = not all(format.is_table for format in formats.values())

    def read_headers(name: Name) -> Source | None:
        path = folder.joinpath(*name) if isinstance(folder, Path) else "/".join((folder.removesuffix("/"), *name))
        progress.advance(1)
        try:
            members = [member for file in groups[name] for member in formats[file].list_members(entries[file].open())]
        except InputError as error:
            if has_arrays and formats[groups[name][0]].is_table:
                console.warn(f"{path} is passed over, since the folder holds arrays.")
            elif not isinstance(error, EmptyTable):
                raise
            return None
        if members and isinstance(members[0], ColumnHeader):
            members = members[0].table.members(folders=name[:-1])
        return source_of(path, name, members)

    with console.progress("Reading headers", len(groups), "files") as progress:
        sources = list(filter(None, in_threads(read_headers, list(groups), threads)))
    return _without_notes(sources) if has_arrays else _without_settings(sources)


def _without_settings(tables: list[Source]) -> list[Source]:
    """A small .json file that shares no column with the others holds settings, though it reads as a row."""
    files = ((it, it.table.file) for it in tables if it.table and str(it.path).lower().endswith(".json"))
    small = {it.path for it, file in files if file and file.size < _MOST_BYTES_OF_SETTINGS}
    columns = {name.casefold() for it in tables if it.path not in small for name in it.arrays}
    settings = [
        it.path for it in tables if columns and columns.isdisjoint(map(str.casefold, it.arrays)) and it.path in small
    ]
    if settings:
        console.warn(f"{console.some(map(str, settings))} is passed over, since it has no column of the other files.")
    return [it for it in tables if it.path not in settings]


def _without_notes(sources: list[Source]) -> list[Source]:
    """Beside arrays, a table is more likely their notes, unless it has a column of labels."""
    tables = [source for source in sources if source.is_table]
    arrays = [source for source in sources if not source.is_table]
    for table in tables:
        if any(column.lower() in LABEL_NAMES for column in table.arrays):
            raise InputError(
                f"{table.path} looks like data, but {arrays[0].path} holds arrays, and a job reads only one kind. "
                "Give each kind a folder of its own."
            )
    if tables:
        paths = console.some(str(table.path) for table in tables)
        console.warn(f"{paths} is passed over, since the folder holds arrays.")
    return arrays


def _list_local(channel: Path) -> File | tuple[Entries, PictureFiles]:
    if channel.is_file():
        return LocalFile(channel)
    if not channel.is_dir():
        raise InputError(f"There is no file or folder {channel}.")
    return list_folder(channel)


def _list_s3(uri: str) -> File | tuple[Entries, PictureFiles]:
    from tapetrain.storage.s3 import find_objects  # Late, since most jobs never need boto3.

    if not isinstance(found := find_objects(uri), dict):
        return found
    names = {tuple(key.split("/")): key for key in found}
    others = {name: key for name, key in names.items() if not is_a_picture(key)}
    entries = {name: Entry(partial(found.__getitem__, key), not found[key].size) for name, key in others.items()}
    return entries, PictureFiles.of(names)


def _is_data_set(npy_files: list[Name]) -> bool:
    """Whether .npy files are named like inputs and labels. Beside .npz files, any others are ignored."""
    names = {split_of_key(PurePath(name[-1]).stem)[1].lower() for name in npy_files}
    return bool(names.intersection(INPUT_NAMES) and names.intersection(LABEL_NAMES))
