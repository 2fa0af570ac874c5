"""Open a file of text that may be compressed. Its first bytes tell how."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tapetrain.base.console import some
from tapetrain.base.errors import InputError
from tapetrain.storage.file import File

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}


@contextmanager
def decompressed(file: File, prefetch: int = 0) -> Iterator[Any]:
    with file.open(0, prefetch) as raw, ExitStack() as stack:
        lead = raw.read(8)
        raw.seek(0)
        if not (kind := next((kind for magic, kind in _MAGIC.items() if lead.startswith(magic)), None)):
            yield raw
            return
        try:
            yield stack.enter_context(_opened(kind, raw, file))
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):  # The disk has failed, and not the content.
                raise
            raise InputError(f"{file.path} is no whole {kind} file ({error}). Copy or save it again.") from None


def files_in(archive: zipfile.ZipFile) -> list[str]:
    """The names of a zip archive's files, without macOS's leftovers."""
    return [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]


def _opened(kind: str, raw: Any, file: File) -> Any:
    if kind == "zstd":
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
    if kind != "zip":
        return {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}[kind](raw)  # type: ignore[operator]
    archive = zipfile.ZipFile(raw)
    if len(names := files_in(archive)) != 1:
        raise InputError(f"{file.path} holds {some(names) or 'no file'}, and not one table. Unzip it into a folder.")
    return archive.open(names[0])
