"""Find the archives in a channel, and the part of each that belongs to a split."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath

from tapetrain.base import console
from tapetrain.base.channels import Channel, GivenArrays
from tapetrain.base.errors import InputError
from tapetrain.base.names import INPUT_NAMES, LABEL_NAMES, natural_order, split_of_key, split_of_path
from tapetrain.base.slices import split_key
from tapetrain.formats.in_memory import members_of
from tapetrain.formats.members import Array, Member, list_members
from tapetrain.storage.file import File, Place
from tapetrain.storage.local import LocalFile
from tapetrain.storage.spans import MOST_THREADS, in_threads

Name = tuple[str, ...]  # The parts of a path inside a channel.
Listing = dict[Name, Callable[[], File]]  # Only files that are data get opened.
_NUMBERED = re.compile(r"(.*[^0-9_\-/])[_\-/]?([0-9]{1,9})")
# Hidden files, macOS's leftovers, and a job's own checkpoints, since an output may lie inside the data's folder.
_NOT_DATA = re.compile(r"\..*|__MACOSX|checkpoint-[0-9]{8,}\.npz", re.DOTALL)
_SPARSE_KEYS = {"format", "shape", "data"}


@dataclass(frozen=True)
class Archive:
    """An .npz file or a folder of .npy files; or one split's part of either."""

    path: Place
    name: Name
    arrays: dict[str, Array]  # By key; in a part, by the key without its split.
    split: str | None = None
    split_by_key: bool = False
    host: int | None = None  # The one that has it, unless all do.

    def contents(self, most_apart: int) -> list[Array]:
        """Every member once: numbered ones stand together where there are more than `most_apart`."""
        long_groups = (array for array in self.arrays.values() if len(array.members) > most_apart)
        grouped = {member.key for array in long_groups for member in array.members}
        return [
            array
            for array in self.arrays.values()
            if array.key not in grouped and (not array.numbers or len(array.members) > most_apart)
        ]

    def listing(self) -> str:
        shown = [str(array) for array in self.contents(most_apart=3)]
        return ", ".join(shown[:30]) + (", ..." if len(shown) > 30 else "") or "no arrays"


def find_archives(channel: Channel, may_be_empty: bool = False) -> list[Archive]:
    if isinstance(channel, GivenArrays):
        return [archive_of(str(channel), (), members_of(channel))]
    listing = _list_local(channel) if isinstance(channel, Path) else _list_s3(channel)
    if not isinstance(listing, dict):
        return [archive_of(channel, (PurePath(channel).name,), list_members(listing))]
    names = sorted(listing, key=lambda name: [natural_order(part) for part in name])
    groups: dict[Name, list[Name]] = {}
    for name in (name for name in names if _suffix(name) in (".npz", ".npy")):
        groups.setdefault(name if _suffix(name) == ".npz" else name[:-1], []).append(name)
    if any(_suffix(name) == ".npz" for name in names):
        groups = {name: files for name, files in groups.items() if files == [name] or _is_data_set(files)}
    if not groups and not may_be_empty:
        held = console.some(name[-1] for name in names) or "nothing"
        raise InputError(f"{channel} holds no .npz or .npy file; it holds {held}.")

    def read_headers(name: Name) -> Archive:
        path = channel.joinpath(*name) if isinstance(channel, Path) else "/".join((channel.removesuffix("/"), *name))
        archive = archive_of(path, name, [it for file in groups[name] for it in list_members(listing[file]())])
        progress.advance(1)
        return archive

    with console.progress("Reading headers", len(groups), "archives") as progress:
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


def _suffix(name: Name) -> str:
    return PurePath(name[-1]).suffix.lower()


def _is_data_set(npy_files: list[Name]) -> bool:
    """Beside .npz files, .npy files are strays unless they are named like inputs and labels."""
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


def archive_of(path: Place, name: Name, members: list[Member]) -> Archive:
    arrays: dict[str, Array] = {}
    numbered: dict[str, list[tuple[int, Member]]] = defaultdict(list)
    for member in members:
        if member.key in arrays:
            raise InputError(f"{path} holds two arrays named {member.key!r}. Save it again with one.")
        arrays[member.key] = Array(member.key, (member,))
        if match := _NUMBERED.fullmatch(member.key):
            numbered[match[1]].append((int(match[2]), member))
    if arrays.keys() >= _SPARSE_KEYS and arrays.keys() & {"indices", "row", "offsets", "coords"}:
        raise InputError(
            f"{path} is a SciPy sparse matrix. Save dense shards of it with their labels: "
            "np.savez(name, X=matrix[start:stop].toarray(), y=y[start:stop])."
        )
    for key, group in numbered.items():
        if key not in arrays and len(group) > 1:
            numbers, in_order = zip(*sorted(group, key=lambda pair: pair[0]), strict=True)
            arrays[key] = Array(key, in_order, numbers)
    return Archive(path, name, arrays, split_of_path(name))


def parts_by_split(archives: list[Archive], input_keys: Collection[str] | None) -> dict[str | None, list[Archive]]:
    """Sort archives and their members by the split that their names give; None where they give none."""
    inputs = {split_of_key(split_key(key)[0])[1].lower() for key in input_keys or INPUT_NAMES}
    parts: dict[str | None, list[Archive]] = defaultdict(list)
    for archive in archives:
        for part in _parts(archive, inputs):
            parts[part.split].append(part)
    return dict(parts)


def _parts(archive: Archive, inputs: set[str]) -> list[Archive]:
    named = {key: split_of_key(key) for key in archive.arrays}
    # A key such as test_id makes no split: only inputs do.
    splits = dict.fromkeys(split for split, bare in named.values() if bare.lower() in inputs)
    if not any(splits):
        return [archive]
    parts = []
    for split in splits:
        arrays = {
            bare if split else key: archive.arrays[key]
            for key, (key_split, bare) in named.items()
            if key_split == split or (split is None and key_split not in splits)
        }
        # A val.npz whose keys all say X_train was saved by the same line of code as train.npz.
        by_file = split is None or (len(splits) == 1 and archive.split in ("validation", "test"))
        parts.append(
            replace(archive, arrays=arrays, split=archive.split if by_file else split, split_by_key=not by_file)
        )
    return parts
