"""Choose the files of a folder that are data. A file that looks like data is read, or else it is named."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.names import natural_order
from tapetrain.formats import compression
from tapetrain.formats.pictures import is_a_picture
from tapetrain.formats.recognising import FORMATS, Format, suffix_by_content, suffix_by_name
from tapetrain.formats.sources import Name
from tapetrain.storage.file import File
from tapetrain.storage.local import LocalFile
from tapetrain.storage.spans import in_threads


class Entry(NamedTuple):
    open: Callable[[], File]  # Only files that may be data get opened.
    is_empty: bool


Entries = dict[Name, Entry]
# Hidden files, macOS's and Synology's leftovers, the attempts that Spark did not commit, and a job's own checkpoints.
_NOT_DATA = re.compile(r"\..*|__MACOSX|@eaDir|_temporary|checkpoint-[0-9]{8,}\.npz", re.DOTALL)
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_ICEBERG = re.compile(r".*\.metadata\.json(\.gz)?")
_SAYS_NOTHING = re.compile(rf"|\.c?[0-9].*|{'|'.join(map(re.escape, compression.SUFFIXES))}")  # Of a file's format.
_OF_OTHER_TABLES = {".xlsx", ".xlsm", ".xls", ".ods", ".orc", ".avro", ".feather", ".arrow"}
_MAY_BE_TABLES = {".txt", ".dat", ".data", ".tab", ".psv", ".json", ".bak", ".gzip", ".snappy", *_OF_OTHER_TABLES}


class PictureFiles:
    """The pictures below a folder. Only their folders are remembered, so a million on a disk take no memory."""

    def __init__(self, names_in: Callable[[Name], Iterable[str]]) -> None:
        self.counts, self._names_in = Counter[Name](), names_in  # By the folder that they lie in.

    @classmethod
    def of(cls, names: Iterable[Name]) -> "PictureFiles":
        by_folder: dict[Name, list[str]] = defaultdict(list)
        for name in filter(_is_a_picture, names):
            by_folder[name[:-1]].append(name[-1])
        pictures = cls(by_folder.__getitem__)
        pictures.counts.update({folder: len(names) for folder, names in by_folder.items()})
        return pictures

    def subfolders(self, top: Name) -> list[str]:
        depth = len(top)
        return sorted({name[depth] for name in self.counts if name[:depth] == top and name != top}, key=natural_order)

    def below(self, top: Name) -> Iterator[Name]:
        for folder in sorted(name for name in self.counts if name[: len(top)] == top):
            yield from filter(_is_a_picture, ((*folder, name) for name in sorted(self._names_in(folder))))


def _is_a_picture(name: Name) -> bool:
    return is_a_picture(name[-1]) and not any(map(_NOT_DATA.fullmatch, name))


def list_folder(folder: Path) -> tuple[Entries, PictureFiles]:
    for place in (folder.resolve(), *folder.resolve().parents[:3]):  # It may be one partition of such a table.
        metadata = (("metadata", path.name) for path in place.glob("metadata/*.metadata.json*"))
        _refuse_versioned_tables(place, [*((name,) for name in _LOGS if (place / name).is_dir()), *metadata])
    entries: Entries = {}
    pictures = PictureFiles(lambda name: (it.name for it in os.scandir(folder.joinpath(*name)) if not it.is_dir()))
    for name in _walk(folder, (), set()):
        if _is_a_picture(name):
            pictures.counts[name[:-1]] += 1
        else:
            path = folder.joinpath(*name)
            entries[name] = Entry(partial(LocalFile, path), path.is_file() and not path.stat().st_size)
    return entries, pictures


def data_files(folder: object, entries: Entries, threads: int) -> dict[Name, Format]:
    """Give the format of each file that is data, in natural name order."""
    _refuse_versioned_tables(folder, list(entries))
    visible = [name for name in entries if not any(map(_NOT_DATA.fullmatch, name))]
    suffixes = {
        name: suffix_by_name(name[-1]) for name in sorted(visible, key=lambda name: list(map(natural_order, name)))
    }
    arrays = [name for name, suffix in suffixes.items() if suffix and not FORMATS[suffix].is_table]
    # As Spark and pyarrow do, pass over empty parts, and markers such as _SUCCESS.
    others = [name for name in suffixes.keys() - arrays if not entries[name].is_empty]
    marked = {name for name in others if any(part.startswith("_") and "=" not in part for part in name)}
    if tables := sorted("/".join(name) for name in marked if suffixes[name]):
        console.warn(f"In {folder}, {console.some(tables)} is passed over, since _ marks what is no data.")
    unknown = sorted(name for name in set(others) - marked if not suffixes[name])

    def by_content(name: Name) -> str | None:
        own_suffix = PurePath(name[-1]).suffix.lower()
        if _SAYS_NOTHING.fullmatch(own_suffix):
            return suffix_by_content(entries[name].open())
        if arrays or own_suffix not in _MAY_BE_TABLES or not (found := suffix_by_content(file := entries[name].open())):
            return None
        if found == ".parquet" or (found, own_suffix) == (".jsonl", ".json"):
            return found
        raise InputError(f"{file.path} looks like data, and would be left out. End its name in {found}, or move it.")

    suffixes |= zip(unknown, in_threads(by_content, unknown, threads), strict=True)
    kept = {*arrays, *others} - marked
    return {name: FORMATS[suffix] for name, suffix in suffixes.items() if suffix and name in kept}


def _refuse_versioned_tables(folder: object, names: list[Name]) -> None:
    """Such a table keeps the files of rows that were replaced or deleted, and only its log says which count."""
    for name in names:
        is_iceberg = name[-2:-1] == ("metadata",) and _ICEBERG.fullmatch(name[-1])
        if kind := "Iceberg" if is_iceberg else next((_LOGS[part] for part in name if part in _LOGS), None):
            raise InputError(
                f"{folder} holds a table of {kind}, whose files include deleted rows. Export its current rows, as with "
                f'spark.read.format("{kind.lower()}").load(TABLE).write.parquet(FOLDER), and give that folder.'
            )


def _walk(folder: Path, name: Name, seen: set[Path]) -> Iterator[Name]:
    if folder.resolve() in seen:  # A link may lead in a circle.
        return
    seen.add(folder.resolve())
    inside = []
    try:
        for entry in os.scandir(folder):
            if entry.is_dir() and not _NOT_DATA.fullmatch(entry.name):
                inside.append(entry.name)
            else:
                yield (*name, entry.name)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    for child in sorted(inside):
        yield from _walk(folder / child, (*name, child), seen)
