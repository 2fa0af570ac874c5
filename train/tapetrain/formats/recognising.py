"""The table of formats, and which of them a file has: by the end of its name, or else by its content."""

import json
import pkgutil
import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from numpy.lib.format import MAGIC_PREFIX

from tapetrain.base.errors import InputError
from tapetrain.formats import compression, npz
from tapetrain.formats.members import Member
from tapetrain.storage.file import File


class Format(NamedTuple):
    list_members: Callable[[File], Sequence[Member]]
    by_folder: bool = False  # Whether each file is one array, and a folder of them is one source.
    is_table: bool = False


def _table(place: str) -> Format:
    """The format of a subclass of `Table`, which is imported only when such a file is met."""
    return Format(lambda file: pkgutil.resolve_name(f"tapetrain.formats.tables.{place}")(file).members(), is_table=True)


def _of_text(*suffixes: str) -> list[str]:
    return [suffix + compressed for suffix in suffixes for compressed in ("", *compression.SUFFIXES)]


# By the end of a file's name.
FORMATS = {
    ".npz": Format(npz.list_members),
    ".npy": Format(npz.list_members, by_folder=True),
    **dict.fromkeys(_of_text(".csv", ".tsv"), _table("csv_file:CsvTable")),
    **dict.fromkeys(_of_text(".jsonl", ".ndjson"), _table("json_lines:JsonLinesTable")),
    **dict.fromkeys((".parquet", ".pq"), _table("parquet_file:ParquetTable")),
}
DATA_FILES = ".npz, .npy, .csv, .tsv, .jsonl or .parquet"
_HEAD_BYTES = 2**18
_AS_CSV = 'Save its sheet as "CSV UTF-8" in your spreadsheet program'
_AS_PARQUET = "Save it as Parquet, as with pandas's to_parquet"
_AS_LINES = "Save a record on each line, as with pandas's to_json(orient='records', lines=True)"
_MOST_NOTES = 100  # Settings and statistics seldom have longer lists.
_UNREAD = {
    rb"\xd0\xcf\x11\xe0": f"a spreadsheet. {_AS_CSV}",
    rb"ORC[^ -~]": f"an ORC file. {_AS_PARQUET}",
    rb"Obj\x01": f"an Avro file. {_AS_PARQUET}",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a": "a picture. End its name in .jpg, .png or .gif",
    b"ARROW1": f"an Arrow file. {_AS_PARQUET}",
}


def suffix_by_name(name: str) -> str | None:
    return next((suffix for suffix in FORMATS if name.lower().endswith(suffix)), None)


def suffix_by_content(file: File) -> str | None:
    """The suffix that the file should have, or None if it is no data. Data in another format is refused."""
    with file.open() as stream:
        lead = stream.read(8)
    if lead.startswith((b"PAR1", MAGIC_PREFIX)):
        return ".parquet" if lead.startswith(b"PAR1") else ".npy"
    unread = next((kind for magic, kind in _UNREAD.items() if re.match(magic, lead)), None)
    if lead.startswith(b"PK"):
        names = _zipped_names(file)
        if not names or any(name.endswith(".npy") for name in names):
            return ".npz"
        if "mimetype" in names or any(name.startswith("xl/") for name in names):
            unread = f"a spreadsheet. {_AS_CSV}"
        elif len(names) > 1 and not any(map(suffix_by_name, names)):
            return None
    head = b""
    if not unread:
        with compression.decompressed(file) as stream:
            head = stream.read(_HEAD_BYTES)
        is_whole = len(head) < _HEAD_BYTES
        head = head.decode(json.detect_encoding(head), "replace").encode()  # It may be UTF-16.
        if re.match(rb"\s*\[\s*[\[{]", head):
            unread = f"a JSON list. {_AS_LINES}"
        elif _is_a_table_in_one_object(head.lstrip(), is_whole):
            unread = f"a table in one JSON object. {_AS_LINES}"
    if unread:
        raise InputError(f"{file.path} is {unread}, or move it away.")
    return _suffix_of_text(head)


def _zipped_names(file: File) -> list[str]:
    with suppress(zipfile.BadZipFile, ValueError), file.open() as stream, zipfile.ZipFile(stream) as archive:
        return compression.files_in(archive)
    return []


def _is_a_table_in_one_object(head: bytes, is_whole: bool) -> bool:
    """Whether it holds rows under "data", or else columns or rows of one length, as pandas's to_json writes them."""
    if not head.startswith(b"{"):
        return False
    try:
        content, end = json.JSONDecoder().raw_decode(text := head.decode())
    except (ValueError, RecursionError):
        return not is_whole  # It is too long to be notes.
    if text[end:].strip():  # JSON Lines.
        return False
    if isinstance(rows := content.get("data"), list) and rows and isinstance(rows[0], list | dict):
        return True
    parts = list(content.values())
    if len(parts) < 2 or not all(isinstance(part, list | dict) and len(part) == len(parts[0]) for part in parts):
        return False
    are_alike = all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)
    has_row_numbers = are_alike and any("".join(keys).isdecimal() for keys in (content, parts[0]))
    return has_row_numbers or max(len(parts), len(parts[0])) >= _MOST_NOTES


def _suffix_of_text(head: bytes) -> str | None:
    lines = [line for line in head.splitlines()[:20] if line.strip()]
    if b"\0" in head or not lines:
        return None
    with suppress(ValueError):
        if isinstance(json.loads(lines[0]), dict):
            # One object with lists or objects in it is a file of notes.
            return ".jsonl" if len(lines) > 1 or not re.search(rb":\s*[\[{]", lines[0]) else None
    unquoted = [re.sub(rb'"[^"]*"', b"", line) for line in lines[: -1 if len(head) > _HEAD_BYTES // 2 else None]]
    counts = ({line.count(separator) for line in unquoted} for separator in (b",", b"\t", b";", b"|"))
    return ".csv" if len(unquoted) > 1 and any(len(found) == 1 and found != {0} for found in counts) else None
