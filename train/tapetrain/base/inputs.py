"""What a model is given: the description of one input, and a batch of examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from tapetrain.base.names import serving_name
from tapetrain.base.schema import TableColumn

T = TypeVar("T")
Shape = tuple[int | None, ...]
# Marks padded time steps for the built-in lstm and tcn. Zero would not do: real steps can be all zeros.
PADDING = float(np.finfo(np.float32).min)


class ColumnFacts(NamedTuple):
    """What the plan and `inspect` show of a table's column. One that is never read has no type."""

    name: str
    type: str | None
    missing: float | None  # The share of missing values.
    role: str

    def describe(self) -> str:
        gaps = "none" if not self.missing else "under 0.1%" if self.missing < 0.001 else f"{self.missing:.1%}"
        return f"{self.type}, {gaps} missing, {self.role}" if self.type else self.role


@dataclass(frozen=True)
class Input:
    """One example's shape, with None where sizes vary, and its type."""

    shape: Shape
    dtype: str
    columns: tuple[TableColumn, ...] = ()  # If it comes from a table: the columns on its last axis.
    missing: bool = False  # Whether the model takes NaN for a missing value.
    picture: TableColumn | None = None  # If it holds the pixels of picture files: the column that names them.

    @property
    def read_from(self) -> tuple[TableColumn, ...]:
        """The columns of a table that it is made of."""
        return (self.picture,) if self.picture else self.columns

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.dtype == "string" else self.dtype)


def bundle_name(column: TableColumn) -> str:
    """The name of the input that holds a table's columns of this type."""
    prefix = "future_" if column.is_known_ahead else ""
    if column.type == "number":
        return prefix + ("numbers" if column.dtype == "float32" else "large_numbers")
    return prefix + {"category": "categories", "date": "dates", "text": "texts"}[column.type]


def served_names(inputs: Mapping[str, Input]) -> dict[str, str]:
    """For each of a table's columns, its name in the export. Empty if the inputs come from no table."""
    names = [column.name for described in inputs.values() for column in described.read_from]
    served, taken = {}, {name for name in names if serving_name(name) == name}
    for name in names:
        served[name], number = serving_name(name), 1
        while served[name] in taken and served[name] != name:
            number += 1
            served[name] = f"{serving_name(name)}_{number}"
        taken.add(served[name])
    return served


def by_column(inputs: Mapping[str, Input], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Split a table's inputs, as arrays or tensors, into its columns, under their names in the export."""
    served = served_names(inputs)
    return {
        served[column.name]: arrays[key] if described.picture else arrays[key][..., place]
        for key, described in inputs.items()
        for place, column in enumerate(described.read_from)
    }


def column_inputs(inputs: Mapping[str, Input]) -> dict[str, Input]:
    """Describe what `by_column` gives."""
    served = served_names(inputs)
    return {
        served[column.name]: it if it.picture else Input(it.shape[:-1], it.dtype, missing=it.missing)
        for it in inputs.values()
        for column in it.read_from
    }


class InputStatistics(BaseModel):
    """The mean and variance of each entry of the last axis, or of all at once if it varies or is very long."""

    mean: list[float]
    variance: list[float]
    count: int = 0  # Of the values behind each entry.

    def per_entry(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean), np.array(self.variance)

    def pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """One mean and one variance for all entries."""
        mean, variance = self.per_entry()
        return np.array(mean.mean()), np.array(variance.mean() + mean.var())


class Batch(NamedTuple, Generic[T]):
    """Some examples as arrays, as tensors or as their specs. Inputs are by name, and the labels by head."""

    inputs: dict[str, T]
    targets: dict[str, T]  # The labels as the job's own losses and metrics take them.
    weights: T
    labels: dict[str, T]  # As they were saved, for the user's loss and metrics.


def map_batches(function: Callable[..., Any], *batches: Batch) -> Batch:
    """Call a function on each array of a batch, with the matching arrays of the other batches."""

    def mapped(parts: tuple[Any, ...]) -> Any:
        if isinstance(parts[0], dict):
            return {name: function(*(part[name] for part in parts)) for name in parts[0]}
        return function(*parts)

    return Batch(*map(mapped, zip(*batches, strict=True)))
