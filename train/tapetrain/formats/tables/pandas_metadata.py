"""What pandas keeps only in the metadata of a Parquet file: Categoricals of numbers, periods and a RangeIndex."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

_UNITS = {"Y": "Y", "A": "Y", "M": "M", "D": "D", "h": "m", "H": "m", "min": "m", "T": "m", "s": "s", "S": "s"}


class PandasMetadata:
    def __init__(self, stored: dict[str, Any] | None) -> None:
        self._columns = {column.get("field_name"): column for column in (stored or {}).get("columns", ())}
        indices = (stored or {}).get("index_columns", ())
        # The start and the step of each named index that is not stored.
        self.ranges = {
            str(it["name"]): (it["start"], it["step"]) for it in indices if isinstance(it, dict) and it.get("name")
        }

    def restored(self, name: str, cells: pa.Array) -> pa.Array:
        column = self._columns.get(name, {})
        if column.get("pandas_type") == "categorical" and not pa.types.is_dictionary(cells.type):
            return cells.dictionary_encode()
        if period := re.fullmatch(r"period\[(Q-DEC|[A-Za-z]+)(-DEC)?\]", column.get("numpy_type") or ""):
            return _periods(getattr(cells, "storage", cells), period[1])
        return cells


def _periods(ordinals: pa.Array, frequency: str) -> pa.Array:
    """Spell periods as pandas does. Each is stored as how many of them have passed since 1970."""
    counts, is_missing = ordinals.fill_null(0).to_numpy(), ordinals.is_null().to_numpy(zero_copy_only=False)
    if frequency == "Q-DEC":
        return pa.array([f"{1970 + count // 4}Q{count % 4 + 1}" for count in counts.tolist()], mask=is_missing)
    if frequency not in _UNITS:
        return ordinals
    moments = (counts * (60 if frequency.lower() == "h" else 1)).astype(f"datetime64[{_UNITS[frequency]}]")
    return pa.array(np.datetime_as_string(moments).tolist(), pa.string(), mask=is_missing)
