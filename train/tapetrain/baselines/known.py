"""Features for each step of the inputs that are known in advance: a forecast's future_keys and its calendar."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tapetrain.base.schema import TableColumn
from tapetrain.base.zones import to_local
from tapetrain.data import sample
from tapetrain.data.prepared import Data

_DAY = 86_400.0
_CYCLES = (_DAY, 7 * _DAY, 365.2425 * _DAY)
_MOST_WAVES, _MOST_WORDS = 6, 64  # For one cycle, and for one column.


class Reading(NamedTuple):
    """How one column becomes features. builtin/known_ahead.py does the same in layers."""

    input: str
    place: int
    mean: float = 0.0  # A number gives its standardised value, and a flag for missing.
    spread: float = 1.0
    words: list[str] | None = None  # A category gives flags: for missing, for a rare word, and for each of these.
    periods: list[float] | None = None  # A date gives a sine for each of these, and then a cosine for each.
    zone: str | None = None


def readings_of(data: Data) -> list[Reading]:
    """The dates come last."""
    readings, train = [], data.train
    for name in train.known_ahead:
        columns = data.inputs[name].columns
        if columns and columns[0].type == "date":
            calendar = train.cut.series.calendar if train.cut else None
            for place, column in enumerate(columns):
                for periods in _periods(column, calendar.step if calendar and calendar.of_dates else _DAY):
                    readings.append(Reading(name, place, periods=periods, zone=column.zone))
        elif columns and columns[0].type == "category":
            for place, found in enumerate(data.column_statistics[name]):
                words = dict.fromkeys(word.encode().lower().decode() for word in found.vocabulary[:_MOST_WORDS])
                readings.append(Reading(name, place, words=list(words)))
        else:
            steps = np.concatenate(sample.of_column(train, train.inputs[name], 1024), dtype=np.float64)
            for place, values in enumerate(np.ma.masked_invalid(steps.reshape(len(steps), -1)).T):
                readings.append(Reading(name, place, float(values.mean() or 0), float(values.std() or 1)))
    return sorted(readings, key=lambda reading: bool(reading.periods))


def _periods(column: TableColumn, step: float) -> list[list[float]]:
    """The harmonics of each cycle that is longer than a step, and that the data went round at least twice."""
    first, last = column.span or (0, 0)
    cycles = [cycle for cycle in _CYCLES if 1.5 * step < cycle <= (last - first + 2 * step) / 2]
    return [[cycle / n for n in range(1, min(round(cycle / step) // 2, _MOST_WAVES) + 1)] for cycle in cycles]


def features(readings: Sequence[Reading], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """For each reading, an array of (examples, steps, features)."""
    found = []
    for reading in readings:
        values = inputs[reading.input]
        values = values.reshape(*values.shape[:2], -1)[..., reading.place]
        distinct, places = np.unique(values, return_inverse=True)  # Windows overlap, so these are far fewer.
        found.append(_of_values(reading, distinct).astype(np.float32)[places.reshape(values.shape)])
    return found


def _of_values(reading: Reading, values: np.ndarray) -> np.ndarray:
    if reading.words is not None:
        numbers = {b"": 0} | {word.encode(): number for number, word in enumerate(reading.words, 2)}
        cells = (cell.encode() if isinstance(cell, str) else cell for cell in values.tolist())
        return np.eye(len(reading.words) + 2)[[numbers.get(cell.lower(), 1) for cell in cells]]
    values = values.astype(np.float64)
    if reading.periods:
        angles = 2 * math.pi * (to_local(values, reading.zone)[:, None] / reading.periods % 1)
        return np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
    return np.column_stack([np.nan_to_num((values - reading.mean) / reading.spread), np.isnan(values)])
