"""How a built-in model reads the inputs that are known in advance. The features are those of baselines/known.py."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base import zones
from tapetrain.baselines.known import Reading
from tapetrain.builtin.column_encoding import joined
from tapetrain.builtin.family import layers, ops

_NO_WORD = " "  # Cells are trimmed, so none is spelt so.
_WIDTH = 256


class Known(NamedTuple):
    """Features as (examples, steps of the window and the horizon, features). A part that there is none of is None."""

    columns: Any
    waves: Any

    @property
    def all(self) -> Any:
        return joined([part for part in self if part is not None])

    def over_the_horizon(self, window: int) -> Any:
        """A row of features for each example. The waves of the first step settle those of the others."""
        parts = [] if self.columns is None else [layers.Flatten(dtype="float32")(self.columns[:, window:])]
        return joined(parts if self.waves is None else [*parts, self.waves[:, window]])


def encode(readings: Sequence[Reading], inputs: Mapping[str, Any]) -> Known | None:
    columns, waves = [], []
    for reading in readings:
        x = inputs[reading.input]
        x = ops.reshape(x, (-1, x.shape[1], math.prod(x.shape[2:])))[..., reading.place : reading.place + 1]
        if reading.periods:
            waves.append(_waves(x, reading.periods, reading.zone))
        else:
            columns.append(_number(x, reading) if reading.words is None else _flags(x, reading.words))
    return Known(*(joined(parts) if parts else None for parts in (columns, waves))) if readings else None


def with_a_hidden_layer(x: Any) -> Any:
    return joined([x, layers.Dense(_WIDTH, "gelu", kernel_initializer="he_normal")(x)])


def _number(x: Any, reading: Reading) -> Any:
    mean, spread = (np.array([value], x.dtype) for value in (reading.mean, reading.spread))
    values = ops.cast(ops.divide(ops.subtract(x, mean), spread), "float32")
    return joined([ops.nan_to_num(values), ops.cast(ops.isnan(x), "float32")])


def _flags(x: Any, words: list[str]) -> Any:
    lookup = layers.TextVectorization(standardize="lower", split=None, vocabulary=words or [_NO_WORD])
    numbers = ops.reshape(ops.cast(lookup(ops.reshape(x, (-1, 1))), "int32"), (-1, x.shape[1], 1))
    return ops.cast(ops.equal(numbers, np.arange(len(words) + 2, dtype=np.int32)), "float32")


def _waves(moments: Any, periods: list[float], zone: str | None) -> Any:
    if zone:
        starts, offsets = zones.changes(zone)
        passed = ops.sum(ops.cast(ops.greater_equal(moments, starts), "int32"), axis=-1, keepdims=True)
        moments = ops.add(moments, ops.take(offsets, passed))
    turns = ops.divide(moments, np.array(periods))
    angles = ops.multiply(ops.cast(ops.subtract(turns, ops.floor(turns)), "float32"), 2 * math.pi)
    return ops.nan_to_num(joined([ops.sin(angles), ops.cos(angles)]))
