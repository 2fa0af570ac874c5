"""A source: the named arrays of one archive, one folder of .npy files or one dict, as their headers describe them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from tapetrain.base.errors import InputError
from tapetrain.base.names import split_of_path
from tapetrain.formats.members import Member
from tapetrain.formats.npy import NpyMember
from tapetrain.formats.tables.table import ColumnHeader, Table
from tapetrain.storage.file import Place

Name = tuple[str, ...]  # The parts of a path inside a channel.
_NUMBERED = re.compile(r"(.*[^0-9_\-/])[_\-/]?([0-9]{1,9})")
_SPARSE_KEYS = {"format", "shape", "data"}


@dataclass(frozen=True)
class Array:
    """One member with a row per example, or numbered members that are one example each."""

    key: str
    members: tuple[Member, ...]
    numbers: tuple[int, ...] | None = None
    columns: str = ""  # Such as [..., [1, 0]]: the columns to read, in place of those that a key names.

    def __str__(self) -> str:
        first = self.members[0]
        if self.numbers:
            return f"{self.key!r} ({len(self.members):,} numbered members)"
        return f"{self.key!r} (unreadable)" if first.fault else f"{self.key!r} {first.shape} {first.dtype}"

    def describe(self) -> dict[str, Any]:
        """Give what `tapetrain inspect` shows."""
        members = self.members
        in_files = [member for member in members if isinstance(member, NpyMember)]
        sizes = zip_longest(*{member.shape for member in members})
        return {
            "key": self.key,
            "numbered": len(members) if self.numbers else 0,
            "shape": [axis[0] if len(set(axis)) == 1 else None for axis in sizes],
            "dtype": ", ".join(map(str, dict.fromkeys(member.dtype for member in members))),
            "compression": "deflated" if any(member.deflated for member in in_files) else "stored",
            "order": "Fortran" if any(member.fortran for member in in_files) else "C",
            "bytes": sum(member.size for member in in_files) or sum(member.data_size for member in members),
            "fault": next((member.fault for member in members if member.fault), None),
        }


@dataclass(frozen=True)
class Source:
    """All of a source's arrays, or those of one split. `columns.open_columns` makes columns of the chosen ones."""

    path: Place
    name: Name
    arrays: dict[str, Array]  # By key; in a part, by the key without its split.
    split: str | None = None
    split_by_key: bool = False
    host: int | None = None  # The host that has it, or None if all do.

    @property
    def is_table(self) -> bool:
        return any(array.members[0].in_table for array in self.arrays.values())

    @property
    def table(self) -> Table | None:
        """The table's reader, if this host has the file."""
        first = next((array.members[0] for array in self.arrays.values()), None)
        return first.table if isinstance(first, ColumnHeader) else None

    @property
    def separator(self) -> str:
        return self.table.separator if self.table else ","

    def with_table(self, change: Callable[[Table], Table]) -> "Source":
        """The source of the changed table. One that another host has stays as it is."""
        if not self.table:
            return self
        return replace(self, arrays={it.key: Array(it.key, (it,)) for it in change(self.table).members()})

    def contents(self, most_apart: int) -> list[Array]:
        """List each member once. More than `most_apart` numbered members are listed as one array."""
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


def source_of(path: Place, name: Name, members: Iterable[Member]) -> Source:
    arrays: dict[str, Array] = {}
    numbered: dict[str, list[tuple[int, Member]]] = defaultdict(list)
    for member in members:
        if member.key in arrays:
            raise InputError(f"{path} holds two arrays named {member.key!r}. Save it again with one.")
        arrays[member.key] = Array(member.key, (member,))
        if not member.in_table and (match := _NUMBERED.fullmatch(member.key)):
            numbered[match[1]].append((int(match[2]), member))
    source = Source(path, name, arrays, split_of_path(name))
    if (
        not source.is_table
        and arrays.keys() >= _SPARSE_KEYS
        and arrays.keys() & {"indices", "row", "offsets", "coords"}
    ):
        raise InputError(
            f"{path} is a SciPy sparse matrix. Save dense shards of it with their labels: "
            "np.savez(name, X=matrix[start:stop].toarray(), y=y[start:stop])."
        )
    for key, group in numbered.items():
        if key not in arrays and len(group) > 1:
            numbers, in_order = zip(*sorted(group, key=lambda pair: pair[0]), strict=True)
            arrays[key] = Array(key, in_order, numbers)
    return source
