"""A dict of arrays that Python gave, read like the archive that np.savez would make of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from tapetrain.base.channels import GivenArrays
from tapetrain.base.errors import InputError
from tapetrain.formats.array_objects import ObjectMember, is_array_object
from tapetrain.formats.members import Member
from tapetrain.formats.pickles import plain_examples


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MemberInMemory(Member):
    values: np.ndarray

    def rows(self) -> np.ndarray:
        return self.values

    def objects(self) -> np.ndarray | list[np.ndarray]:
        return plain_examples(self, self.values)

    def fingerprint(self) -> str:
        """Give the fingerprint that the array has in an .npz archive, so that a run can resume from either."""
        checksum = _Checksum()
        npy.write_array(checksum, self.values)
        return f"{checksum.size}:{checksum.crc}"


class _Checksum:
    size = crc = 0

    def write(self, content: Any) -> None:
        content = bytes(content)
        self.size, self.crc = self.size + len(content), isal_zlib.crc32(content, self.crc)


def list_members(given: GivenArrays) -> list[Member]:
    members: list[Member] = []
    for key, value in given.by_key.items():
        if not isinstance(key, str):
            raise InputError(f'The keys of {given} must be text, such as "X" and "y", but one is {key!r}.')
        if value is None:  # As `fit` takes sample_weight=None.
            continue
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise InputError(f"{key!r} in {given} has masked values. Replace them with .filled(), or drop their rows.")
        if is_array_object(value):
            members.append(ObjectMember.of(str(given), key, value))
            continue
        array = _as_array(value)
        if array.dtype.hasobject and not array.ndim:
            raise InputError(
                f"{key!r} in {given} is a {type(value).__name__}. Pass a NumPy array with one row per example, "
                "and several inputs under keys of their own, named in input_keys."
            )
        members.append(MemberInMemory(str(given), key, array.shape, array.dtype, values=array))
    return members


def _as_array(value: Any) -> np.ndarray:
    has_rows = getattr(value, "shape", None) and hasattr(value, "__getitem__")
    if has_rows and not (hasattr(value, "__array__") or hasattr(value, "toarray")):
        value = [value[row] for row in range(value.shape[0])]  # An array object of text, whose width is not known.
    try:
        array = np.asarray(value)
    except ValueError:  # A list of examples of different sizes.
        return np.fromiter(value, object, len(value))
    return array.astype(object) if array.dtype.kind == "T" else array  # StringDType has no fixed width.
