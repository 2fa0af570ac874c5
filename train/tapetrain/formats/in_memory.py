"""Arrays that Python gave, as if they were the members of an archive."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from tapetrain.base.channels import GivenArrays
from tapetrain.base.errors import InputError
from tapetrain.formats.members import Member
from tapetrain.storage.file import Unreadable


@dataclass(frozen=True, slots=True)
class MemberInMemory(Member):
    values: np.ndarray = field(kw_only=True, compare=False)

    def fingerprint(self) -> str:
        """The same as in an archive that np.savez wrote, so that a run may go on with either."""
        checksum = _Checksum()
        npy.write_array(checksum, self.values)
        return f"{checksum.size}:{checksum.crc}"


class _Checksum:
    size = crc = 0

    def write(self, content: Any) -> None:
        content = bytes(content)
        self.size, self.crc = self.size + len(content), isal_zlib.crc32(content, self.crc)


def members_of(given: GivenArrays) -> list[Member]:
    members: list[Member] = []
    for key, value in given.by_key.items():
        if not isinstance(key, str):
            raise InputError(f'The keys of {given} must be text, such as "X" and "y", but one is {key!r}.')
        if value is None:  # As `fit` takes sample_weight=None.
            continue
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise InputError(f"{key!r} in {given} has masked values. Replace them with .filled(), or drop their rows.")
        array = _as_array(value)
        if array.dtype.hasobject and not array.ndim:
            raise InputError(
                f"{key!r} in {given} is a {type(value).__name__}. Pass a NumPy array with one row per example, "
                "and several inputs under keys of their own, named in input_keys."
            )
        file, size = Unreadable(str(given)), array.nbytes
        members.append(MemberInMemory(file, key, 0, size, size, shape=array.shape, dtype=array.dtype, values=array))
    return members


def _as_array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:  # A list of examples of different sizes.
        return np.fromiter(value, object, len(value))
    return array.astype(object) if array.dtype.kind == "T" else array  # StringDType has no fixed width.
