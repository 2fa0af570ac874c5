"""Cells as text: how a value of any Arrow type is spelt, and which spellings mean that it is missing."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapetrain.base.schema import MISSING

# Among numbers and dates, these mean "missing" too. Among words, they may be words.
NO_NUMBER = MISSING | {"na", "Na", "N/a", "n.a.", "N.A.", "NAN", "Null", "None", "none", "nil", "missing"}
NO_NUMBER |= {"-", "--", "\u2013", "\u2014", "?", "."}
EMPTY, NULL = pa.scalar(""), pa.scalar(None, pa.string())
_NO_NUMBER = pa.array(sorted(NO_NUMBER))
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class BadCell(Exception):
    def __init__(self, row: int, fault: str) -> None:
        """`fault` goes on from "The cell holds ...", as in "which is no number"."""
        self.row, self.fault = row, fault


def plain(cells: pa.Array) -> pa.Array:
    """Undo a dictionary or an extension type, and give a duration as its seconds."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if isinstance(cells.type, pa.UuidType):
        return pa.array([cell and str(uuid.UUID(bytes=cell)) for cell in cells.storage.to_pylist()], pa.string())
    if pa.types.is_duration(cells.type):
        return pa.array(as_floats(cells.cast(pa.int64())) / _PER_SECOND[cells.type.unit])
    return cells.storage if isinstance(cells.type, pa.BaseExtensionType) else cells


def as_text(cells: pa.Array) -> pa.Array:
    """Spell cells as a CSV would, with nothing for a missing one."""
    cells = plain(cells)
    if pa.types.is_boolean(cells.type):
        cells = pc.if_else(cells, "True", "False")
    elif pa.types.is_floating(cells.type):
        cells = _floats_as_text(cells)
    elif pa.types.is_nested(cells.type):
        raise BadCell(0, "which is no single value. Give each part a column, or name this one in ignore_keys")
    try:
        text = cells if cells.type == pa.string() else cells.cast(pa.string())
        return text.fill_null(EMPTY) if text.null_count else text
    except pa.ArrowException:
        raise BadCell(
            0, f"and its type {cells.type} is no number, date or UTF-8 text. Name it in ignore_keys"
        ) from None


def _floats_as_text(cells: pa.Array) -> pa.Array:
    """A long code keeps its digits, where Arrow would give it an exponent."""
    values, text = as_floats(cells), cells.cast(pa.string())
    is_whole = (values == np.rint(values)) & (np.abs(values) < 2**63)
    digits = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(np.isnan(values), NULL, pc.if_else(is_whole, digits, text))


def with_nulls(text: pa.Array) -> pa.Array:
    """Trim text that should be numbers or dates, and make each spelling of missing a null."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, _NO_NUMBER), NULL, text)


def as_floats(cells: pa.Array) -> np.ndarray:
    floats = cells if cells.type == pa.float64() else cells.cast(pa.float64(), safe=False)
    return floats.to_numpy(zero_copy_only=False)
