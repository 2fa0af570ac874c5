"""Convert between moments and what a zone's clocks show. Both are given as seconds since 1970."""

from datetime import datetime, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

_MONTH, _QUARTER_HOUR = 30 * 86_400, 900


def named(zone: str) -> tzinfo:
    """The zone with a name as Arrow has them: Europe/Berlin, or +01:00."""
    return datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)  # type: ignore[return-value]


def offset_at(moment: float, zone: tzinfo) -> float:
    return datetime.fromtimestamp(moment, zone).utcoffset().total_seconds()  # type: ignore[union-attr]


@cache
def changes(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """When the zone's clocks change, from 1950 to 2070, and its offset from UTC before the first and after each."""
    clock = named(zone)
    moments = np.arange(-20 * 12 * _MONTH, 102 * 12 * _MONTH, _MONTH // 2)
    offsets = np.array([offset_at(moment, clock) for moment in moments.tolist()])
    changed = np.flatnonzero(np.diff(offsets))
    before, after = moments[changed], moments[changed + 1]
    while (after - before > _QUARTER_HOUR).any():  # Clocks change on a quarter of an hour, which bisection finds.
        middle = (before + after) // (2 * _QUARTER_HOUR) * _QUARTER_HOUR
        is_before = np.array([offset_at(moment, clock) for moment in middle.tolist()]) == offsets[changed]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return after.astype(np.float64), np.append(offsets[0], offsets[changed + 1])


def to_local(moments: np.ndarray, zone: str | None) -> np.ndarray:
    if zone is None:
        return moments
    starts, offsets = changes(zone)
    return moments + offsets[np.searchsorted(starts, moments, side="right")]


def from_local(times: np.ndarray, zone: str | None) -> np.ndarray:
    """A time that the clocks show twice is taken for the first, and one that they skip moves forwards."""
    if zone is None:
        return times
    starts, offsets = changes(zone)
    return times - offsets[np.searchsorted(starts + np.maximum(offsets[:-1], offsets[1:]), times, side="right")]
