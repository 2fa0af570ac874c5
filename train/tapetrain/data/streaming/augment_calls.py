"""Call an `augment` function on the examples of a pack, one by one. A worker process runs this too."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError, blaming

Example = dict[str, np.ndarray]
Augment = Callable[[Example, np.random.Generator], Mapping[str, Any]]


class Entry(NamedTuple):
    """One array of each example."""

    dtype: np.dtype  # As the function gets it.
    shapes: np.ndarray  # Without the padding.
    targets: list[np.ndarray]  # The arrays of the batch that hold it.


class Calls(NamedTuple):
    seed: int
    epoch: int
    rows: np.ndarray
    entries: dict[str, Entry]

    @property
    def targets(self) -> list[np.ndarray]:
        return [target for entry in self.entries.values() for target in entry.targets]

    def part(self, chosen: slice) -> "Calls":
        """The calls for some of the examples. They change the same arrays."""
        entries = {
            name: Entry(dtype, shapes[chosen], [target[chosen] for target in targets])
            for name, (dtype, shapes, targets) in self.entries.items()
        }
        return self._replace(rows=self.rows[chosen], entries=entries)

    def run(self, function: Augment, where: Callable[[int], str]) -> None:
        """Change the targets in place. `where` names a row and the function in a message."""
        shapes = {name: entry.shapes.tolist() for name, entry in self.entries.items()}
        for place, row in enumerate(self.rows.tolist()):
            corners = {name: (place, *map(slice, sizes[place])) for name, sizes in shapes.items()}
            self._change(function, corners, row, where)

    def _change(self, function: Augment, corners: dict[str, tuple], row: int, where: Callable[[int], str]) -> None:
        entries = self.entries
        example = {name: np.array(entry.targets[0][corners[name]], entry.dtype) for name, entry in entries.items()}
        shapes = {name: value.shape for name, value in example.items()}
        try:
            result = function(example, np.random.default_rng([self.seed, self.epoch, row]))
        except (Exception, SystemExit):
            with blaming(f"{where(row)} failed"):
                raise
        if not isinstance(result, Mapping) or result.keys() != entries.keys():
            found = f"the keys {console.some(result)}" if isinstance(result, Mapping) else f"a {type(result).__name__}"
            raise InputError(f"{where(row)} gave {found}. Return a dict of {console.some(entries)}.")
        for name, entry in entries.items():
            if fault := _fault(result[name], entry.dtype, shapes[name]):
                raise InputError(f"{where(row)} changed {name!r} {fault}")
            for target in entry.targets:
                target[corners[name]] = np.asarray(result[name])[()]


def _fault(value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> str | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return "to rows of different lengths. Return an array of its shape."
    if array.shape != shape:
        return f"from the shape {shape} to {array.shape}. Keep its shape: after a crop, pad or resize it back."
    if array.dtype == dtype:
        return None
    if dtype.kind in "SU":
        return None if array.dtype.kind in "SU" else f"from text to {array.dtype}. Return text."
    if dtype.kind == "f":
        fits = array.dtype.kind in "biuf"
    else:  # Fractions in place of pixels or classes would be lost in the cast.
        with np.errstate(invalid="ignore"):
            fits = array.dtype.kind in "biuf" and np.array_equal(array.astype(dtype), array)
    return None if fits else f"from {dtype} to {array.dtype}, with values that do not fit. Round and clip them."
