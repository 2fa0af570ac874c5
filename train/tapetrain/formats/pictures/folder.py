"""A folder of pictures as a table: each one's path, and as its label the subfolder that it lies in."""

import hashlib
import re
from collections.abc import Generator
from functools import cached_property
from itertools import islice
from pathlib import Path

import pyarrow as pa

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.names import split_of_path
from tapetrain.base.schema import TableLayout
from tapetrain.formats.listing import PictureFiles
from tapetrain.formats.pictures import is_a_picture
from tapetrain.formats.sources import Name, Source, source_of
from tapetrain.formats.tables.table import Table, rows_at_once
from tapetrain.storage.file import Place

_FEWEST_FOR_A_DATA_SET = 20


class PictureFolder(Table):
    has_exact_labels = True

    def __init__(self, path: Place, folder: Place, pictures: PictureFiles, top: Name, names: list[str]) -> None:
        """The pictures are those below `top`. `names` are of the paths, and of the labels if there are any."""
        super().__init__(path, names)
        self.folder, self._pictures, self._top = folder, pictures, top

    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        depth, names = len(self._top), self._pictures.below(self._top)
        while some := list(islice(names, rows_at_once(2))):
            try:
                paths = pa.array([re.sub(r"^(?=\s)", "./", "/".join(name)) for name in some])  # Cells get trimmed.
            except UnicodeEncodeError as error:
                raise InputError(f"The name {error.object!a} in {self.path} is not UTF-8. Rename that file.") from None
            labels = pa.array([name[depth] if len(name) > depth + 1 else "" for name in some]).dictionary_encode()
            yield [(paths, labels)[place] for place in places]

    @cached_property
    def fingerprint(self) -> str:
        """Of the names, by which sharded hosts tell that they have different pictures."""
        digest = hashlib.sha256()
        for name in self._pictures.below(self._top):
            digest.update(ascii(name).encode())
        return digest.hexdigest()

    def where(self, row: int) -> str:
        return "/".join([str(self.folder), *next(islice(self._pictures.below(self._top), row, None))])

    def laid_out_as(self, layout: TableLayout, keeps_empty_rows: bool = False) -> Table:
        """Take the names of the training table's columns, where it has one of pictures or one of labels."""
        trained = (layout.pictures, [column.name for column in layout.labels])
        names = [theirs[0] if len(theirs) == 1 else own for own, theirs in zip(self.names, trained, strict=False)]
        return PictureFolder(self.path, self.folder, self._pictures, self._top, names)


def sources_of(folder: Place, pictures: PictureFiles, path: Place | None = None) -> list[Source]:
    """One source, or one for each split. Beside bus and car, a folder named train is a class."""
    top = _inside_wrappers(pictures, ())
    parts = [(*top, name) for name in pictures.subfolders(top)]
    splits = {part: split_of_path(part[-1:]) for part in parts}
    are_all_splits = len(parts) > 1 and all(splits.values())
    has_splits = any(splits[part] == "train" and (are_all_splits or pictures.subfolders(part)) for part in parts)
    if has_splits and top in pictures.counts:
        loose = "/".join(next(name for name in pictures.below(top) if len(name) == len(top) + 1))
        raise InputError(f"{loose} lies beside the splits of {folder}. Move it into one of them, or away.")
    sources = []
    for part in parts if has_splits else [top]:
        inner = _inside_wrappers(pictures, part)
        _refuse_splits_inside_classes(folder, pictures, inner)
        place = path or (folder.joinpath(*part) if isinstance(folder, Path) else "/".join((folder, *part)))
        table = PictureFolder(
            place, folder, pictures, inner, ["image", "label"][: 1 + bool(pictures.subfolders(inner))]
        )
        sources.append(source_of(place, part[-1:] if has_splits else (), table.members()))
    return sources


def _refuse_splits_inside_classes(folder: Place, pictures: PictureFiles, top: Name) -> None:
    for label in pictures.subfolders(top):
        splits = {split_of_path((name,)) for name in pictures.subfolders((*top, label))}
        if "train" in splits and splits & {"validation", "test"}:
            raise InputError(
                f"{'/'.join((str(folder), *top, label))} holds splits, and all would be trained on. "
                f"Put the classes inside the splits, as train/{label}."
            )


def _inside_wrappers(pictures: PictureFiles, top: Name) -> Name:
    """Step into a folder that is all there is, and that has subfolders, as unpacking an archive leaves one."""
    while top not in pictures.counts and len(inside := pictures.subfolders(top)) == 1:
        if not pictures.subfolders((*top, inside[0])):
            break
        top = (*top, inside[0])
    return top


def refuse_unnamed(folder: Place, pictures: PictureFiles, tables: list[Source]) -> None:
    """Refuse class folders beside tables that name no picture, since either could be the data. A few may be plots."""
    for table in filter(None, (source.table for source in tables)):
        cells = next(table.batches(table.names), {}).values()
        if any(is_a_picture(str(cell).strip()) for column in cells for cell in column[:20].to_pylist()):
            return
    found = f"{folder} holds pictures, and the table {tables[0].path}, which names none of them."
    if len(pictures.counts) > 1 and sum(pictures.counts.values()) >= _FEWEST_FOR_A_DATA_SET:
        raise InputError(f"{found} To use the table, give its own path. To use the pictures, move the table away.")
    console.warn(f"{found} The pictures are passed over. To use them, move the table away.")
