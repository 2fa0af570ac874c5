"""What a job on pictures needs beside its tables: the files that they name, and a backbone's weights."""

import posixpath
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.data.examples import Splits
from tapetrain.formats.pictures.decoding import size_of
from tapetrain.formats.pictures.files import Paths, PictureMember, place_of


class Named(NamedTuple):
    table: Path  # Or the folder that stands for one.
    paths: Paths


def named_in(splits: Splits) -> tuple[Named, ...]:
    members = (piece.member for part in splits.values() for it in part.inputs.values() for piece in it.stored.pieces)
    paths = dict.fromkeys(member.reader.paths for member in members if isinstance(member, PictureMember))
    return tuple(Named(Path(some.table), some) for some in paths)


def files_of(channel: Path, named: tuple[Named, ...]) -> dict[str, Path]:
    """The channel's pictures by their names in it. In the job, each path must lead to the same file."""
    root, files = channel if channel.is_dir() else channel.parent, {}
    for table, paths in (it for it in named if it.table.is_relative_to(channel)):
        inside = Path(paths.folder).relative_to(root).as_posix()
        for cell in paths.as_written(np.arange(paths.count)):
            if not isinstance(place := place_of(paths.folder, cell), Path):
                continue
            name = posixpath.normpath(posixpath.join(inside, cell.strip().replace("\\", "/")))
            if PureWindowsPath(name).anchor or name.startswith("../"):
                raise InputError(
                    f"{table} names the picture {cell!r}, which the job would not find. "
                    f"Put the pictures below {root}, and write their paths from the table's folder."
                )
            paths.read(place, size_of)  # A missing file is refused before the job is billed.
            files[name] = place
    return files
