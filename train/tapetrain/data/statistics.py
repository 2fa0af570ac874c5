"""What the checking pass finds out about a split, and how the findings of several hosts are merged."""

from collections import Counter
from functools import reduce

import numpy as np
from pydantic import BaseModel

from tapetrain.base.heads import Label
from tapetrain.base.inputs import InputStatistics
from tapetrain.data.moments import Summary

MAX_CLASSES = 100_000


class LabelStatistics(BaseModel):
    counts: list[tuple[Label, int]] | None  # None past MAX_CLASSES different values.
    whole: bool
    integers: bool
    # The rest describe the last axis, as in one-hot and multi-hot labels.
    sums_to_one: bool
    column_sums: list[float]
    vectors: int
    moments: InputStatistics | None = None  # Of numbers, for standardising a regression's targets.


class Statistics(BaseModel):
    """What the checking pass found in a split. Checkpoints hold it, so that a resume need not read the data again."""

    fingerprint: str
    inputs: dict[str, InputStatistics] = {}
    ranges: dict[str, tuple[int, int]] = {}  # The least and the greatest value of inputs that may be tokens.
    labels: dict[str, LabelStatistics] = {}
    with_nan: list[str] = []  # The inputs that have missing values.


def merged(parts: list[Statistics]) -> Statistics:
    return reduce(_of_both, parts)


def _of_both(one: Statistics, other: Statistics) -> Statistics:
    ends = {name: (*one.ranges.get(name, ()), *other.ranges.get(name, ())) for name in one.ranges | other.ranges}
    return Statistics(
        fingerprint=one.fingerprint,
        inputs={name: _moments_of_both(ours, other.inputs[name]) for name, ours in one.inputs.items()},
        ranges={name: (min(values), max(values)) for name, values in ends.items()},
        with_nan=sorted({*one.with_nan, *other.with_nan}),
        labels={name: _labels_of_both(ours, other.labels[name]) for name, ours in one.labels.items()},
    )


def _labels_of_both(one: LabelStatistics, other: LabelStatistics) -> LabelStatistics:
    counts = Counter(dict(one.counts or ())) + Counter(dict(other.counts or ()))
    too_many = one.counts is None or other.counts is None or len(counts) > MAX_CLASSES
    return LabelStatistics(
        counts=None if too_many else sorted(counts.items()),
        whole=one.whole and other.whole,
        integers=one.integers,
        sums_to_one=one.sums_to_one and other.sums_to_one,
        column_sums=[ours + theirs for ours, theirs in zip(one.column_sums, other.column_sums, strict=False)],
        vectors=one.vectors + other.vectors,
        moments=one.moments and other.moments and _moments_of_both(one.moments, other.moments),
    )


def _moments_of_both(one: InputStatistics, other: InputStatistics) -> InputStatistics:
    first, second = (Summary(it.count, np.array(it.mean), it.count * np.array(it.variance)) for it in (one, other))
    return first.merged(second).statistics()
