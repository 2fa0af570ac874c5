"""The spacing of a series' times: how many steps lie between two rows, and which times come next."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tapetrain.base.zones import from_local, to_local

_HOUR, _DAY = 3600.0, 86_400.0
_WEEK, _MONTH = 7 * _DAY, 30.44 * _DAY
_MOST_SLOTS = 7 * 24 * 60
Roll = Literal["modifiedfollowing", "modifiedpreceding"]


@dataclass(frozen=True)
class Calendar:
    step: float
    of_dates: bool  # If so, a time is seconds since 1970.
    is_regular: bool = True  # If not, each row is one step after the last, whatever its time.
    phase: float = 0.0  # Of the times, within a step.
    closed: tuple[int, ...] = ()  # The steps of a week that never have a row, such as a weekend's.
    zone: str | None = None  # The zone whose clocks the steps follow, so that a day may have 23 hours.
    days: tuple[int, ...] = ()  # The days of a month on which the steps fall, where 31 is its last,
    roll: Roll | None = None  # and which way they move off a weekend.

    @classmethod
    def of(cls, times: np.ndarray, starts: np.ndarray, of_dates: bool, zone: str | None = None) -> "Calendar | None":
        """`starts` are the places where a series begins."""
        local = to_local(times, zone)
        if zone and len(np.unique(local % _DAY)) <= len(np.unique(times % _DAY)):
            on_the_clock = cls.of(local, starts, of_dates)
            # Hours that run round the clock go on evenly when it changes.
            if on_the_clock and (on_the_clock.step > _HOUR or on_the_clock.closed):
                return replace(on_the_clock, zone=zone)
        moves = np.delete(np.diff(times), starts[(starts > 0) & (starts < len(times))] - 1)
        if not len(moves := moves[moves > 0]):
            return None
        usual = float(np.quantile(moves, 0.5, method="lower"))
        near = moves[np.abs(moves / usual - 1) < 0.2]
        step = usual if np.mean(near == usual) > 0.9 else float(near.mean())  # Months differ in length.
        if np.mean(np.abs(moves / step - np.maximum(np.rint(moves / step), 1)) > 0.2) > 0.2:
            return cls(usual, of_dates, is_regular=False)
        calendar, slots = cls(step, of_dates, phase=float(times[0] % step)), _WEEK / step
        if of_dates and step > _MONTH / 2.2:
            return calendar._with_days(np.unique(times // _DAY).astype("M8[D]"))
        if not (of_dates and slots.is_integer() and 1 < slots <= _MOST_SLOTS and np.ptp(times) >= 3 * _WEEK):
            return calendar
        closed = np.setdiff1d(np.arange(int(slots)), np.rint((times - calendar.phase) / step) % int(slots))
        return replace(calendar, closed=tuple(closed.tolist()))

    def _with_days(self, dates: np.ndarray) -> "Calendar":
        """Find the days of the month that give exactly these dates, if any do."""
        months = dates.astype("M8[M]")
        seen = np.unique((dates - months).astype(int) + 1).tolist()
        choices = [(31,), (seen[-1],), (1,)] if self._months else [(1, 15), (1, 16), (15, 31)]
        for roll in (None, "modifiedpreceding", "modifiedfollowing"):
            for days in choices:
                if (_dates_in(months, days, roll) == dates[:, None]).any(axis=1).all():
                    return replace(self, days=days, roll=roll)
        return self

    def missing_after(self, times: np.ndarray) -> np.ndarray:
        """For each row but the last, how many steps are missing before the next."""
        if not self.is_regular:
            return np.zeros(len(times) - 1, np.int64)
        times = to_local(times, self.zone)
        if not self.closed:
            return np.maximum(np.rint(np.diff(times) / self.step).astype(np.int64) - 1, 0)
        weeks, slots = np.divmod(self._ticks(times), len(self._is_open))
        return np.maximum(np.diff(weeks * self._is_open.sum() + np.cumsum(self._is_open)[slots]) - 1, 0)

    def after(self, last: np.ndarray, count: int) -> np.ndarray:
        """For each of these times, the next `count`."""
        return from_local(self._after(to_local(last, self.zone), np.arange(1, count + 1)), self.zone)

    def _after(self, last: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        if self.days:
            dates = (last // _DAY).astype("M8[D]")[:, None]
            months = dates.astype("M8[M]") + np.append(0, ahead) * max(self._months, 1)
            coming = _dates_in(months, self.days, self.roll).reshape(len(last), -1)
            passed = (coming <= dates).sum(axis=1, keepdims=True) if len(self.days) > 1 else 1
            return last[:, None] + (np.take_along_axis(coming, passed - 1 + ahead[None], 1) - dates).astype(int) * _DAY
        if self._months and self.step % _DAY:  # Steps of exactly 30 or 91 days are no months.
            return _months_later(last, self._months * ahead)
        if not self.closed:
            return last[:, None] + self.step * ahead
        opened, ticks = np.flatnonzero(self._is_open), self._ticks(last)[:, None]
        weeks, slots = np.divmod(ticks, len(self._is_open))
        more_weeks, ranks = np.divmod(np.searchsorted(opened, slots, side="right") + ahead - 1, len(opened))
        return last[:, None] + self.step * ((weeks + more_weeks) * len(self._is_open) + opened[ranks] - ticks)

    @property
    def _months(self) -> int:
        """How many months a step is, or 0 if it is no whole number of them."""
        months = round(self.step / _MONTH)
        return months if self.of_dates and months and abs(self.step / (months * _MONTH) - 1) < 0.05 else 0

    @property
    def _is_open(self) -> np.ndarray:
        return ~np.isin(np.arange(round(_WEEK / self.step)), self.closed)

    def _ticks(self, times: np.ndarray) -> np.ndarray:
        return np.rint((times - self.phase) / self.step).astype(np.int64)


def _dates_in(months: np.ndarray, days: tuple[int, ...], roll: Roll | None) -> np.ndarray:
    """These days of each month, on a new last axis."""
    firsts, lasts = months.astype("M8[D]")[..., None], (months + 1).astype("M8[D]")[..., None] - 1
    dates = np.minimum(firsts + (np.array(days) - 1), lasts)
    return np.busday_offset(dates, 0, roll) if roll else dates


def _months_later(times: np.ndarray, months: np.ndarray) -> np.ndarray:
    """The same day of later months. A month's last day stays the last."""
    dates, day = times.astype(np.int64).astype("M8[s]")[:, None], np.timedelta64(1, "D")
    month = dates.astype("M8[M]")
    before_the_end = (month + 1).astype("M8[s]") - dates
    last_days = (month + months + 1).astype("M8[s]") - day + (dates - dates.astype("M8[D]"))
    same_days = (month + months).astype("M8[s]") + (dates - month)
    return np.where(before_the_end <= day, last_days, np.minimum(same_days, last_days)).astype(np.float64)
