"""Read dates as people write them. A time with no zone is in its column's, or else in UTC."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from itertools import product

import numpy as np

from tapetrain.base import zones
from tapetrain.base.schema import TableColumn

DAY_FIRST, MONTH_FIRST = "%d/%m/%Y", "%m/%d/%Y"
COMPACT, TIME_OF_DAY = "%Y%m%d", "%H:%M:%S"
_DAY, _YEAR = 86_400, 365.2425 * 86_400
_NEAR = 30 * _YEAR
_USUAL_DATES = (-40 * _YEAR, 100 * _YEAR)  # Beyond these lie stand-ins, such as 9999-12-31 for no end.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_EITHER_ORDER = re.compile(r"(\d\d?)[/-](\d\d?)[/-](\d{4}|\d\d)\b")
_LIKE_A_DAY = (
    r"\d{4}(-\d\d?-|/\d\d?/|\.\d\d?\.)\d\d?",
    r"\d\d?(-\d\d?-|/\d\d?/)(\d{4}|\d\d)",
    r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d",
    r"(19|20)\d\d[-/](0\d|1[012])",
    rf"(\d\d?[ .-]+)?{_MONTH}[ -](\d{{4}}|\d\d)",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_LIKE_A_DATE = re.compile(rf"([a-z]{{3,9}}, )?({'|'.join(_LIKE_A_DAY)})([ T,]+\d\d?:.*)?", re.IGNORECASE)
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%Y-%m", "%Y/%m")
_NAMED_DAYS = ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%b %d %Y", "%b %Y", "%b-%Y", "%d. %b %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%z", " %H:%M:%S %z")
_YEAR_DIGITS = r"(?P<year>(19|20)\d\d)"
_PERIODS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?P<month>0?[1-9]|1[012])[-/]{_YEAR_DIGITS}",
        rf"{_YEAR_DIGITS}[-/ ]?M(?P<month>0?[1-9]|1[012])",
        rf"Q(?P<quarter>[1-4])[-/ ]?{_YEAR_DIGITS}",
        rf"{_YEAR_DIGITS}[-/ ]?Q(?P<quarter>[1-4])",
    )
]
_NAME = re.compile(r"(.*[^a-z])?(date|time|datetime|timestamp|day|week|month|year|period|step|t|ts|ds)([^a-z].*)?")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_CLOCK = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))? ?([ap]m)?", re.IGNORECASE)


def looks_like_a_date(text: str) -> bool:
    return bool(_LIKE_A_DATE.fullmatch(text))


def start_of_period(text: str) -> datetime | None:
    """The first day of a month or a quarter such as 12/2022 or Q4 2024. Outside a series, these are categories."""
    for match in filter(None, (period.fullmatch(text) for period in _PERIODS)):
        month = 3 * int(match["quarter"]) - 2 if "quarter" in match.groupdict() else int(match["month"])
        return datetime(int(match["year"]), month, 1)
    return None


def are_since_1970(numbers: np.ndarray) -> bool:
    return any(((numbers / unit > 3e8) & (numbers / unit < 3e9)).all() for unit in (1, 1e3, 1e6, 1e9))


def is_named_like_a_time(name: str) -> bool:
    return bool(_NAME.fullmatch(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_a_time_of_day(text: str) -> bool:
    return bool(_CLOCK.fullmatch(text))


def of_digits(numbers: np.ndarray) -> np.ndarray:
    """Read numbers such as 20240530 as the seconds since 1970. Any other number gives NaN."""
    fits = (numbers == np.rint(numbers)) & (numbers >= 1900_00_00) & (numbers < 2100_00_00)
    digits = np.where(fits, numbers, 1970_01_01).astype(np.int64)
    years, months, days = digits // 10_000, digits // 100 % 100, digits % 100
    first = ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
    day = first.astype("datetime64[D]") + (days - 1)
    fits &= (months >= 1) & (months <= 12) & (day.astype("datetime64[M]") == first)
    return np.where(fits, day.astype(np.int64) * float(_DAY), np.nan)


def of_numbers(numbers: np.ndarray, column: TableColumn) -> np.ndarray:
    """Read numbers in the largest unit that puts them near the training dates. Those that fit none give infinity."""
    if column.date_format == TIME_OF_DAY:
        return np.where((numbers < 0) | (numbers >= _DAY), np.inf, numbers)
    low, high = np.clip(column.span, *_USUAL_DATES) if column.span else _USUAL_DATES
    seconds = zones.from_local(of_digits(numbers), column.zone)
    for per_second in (1, 10**3, 10**6, 10**9):
        reading = np.round(numbers / per_second, 6)
        # A small number is more likely a count of days than a moment in the first days of 1970.
        is_near = (low - _NEAR <= reading) & (reading <= high + _NEAR) & ((np.abs(reading) >= 10**6) | (numbers == 0))
        seconds = np.where(np.isnan(seconds) & is_near, reading, seconds)
    return np.where(np.isnan(seconds) & ~np.isnan(numbers), np.inf, seconds)


def needs_an_order(text: str) -> bool:
    return bool(_EITHER_ORDER.match(text))


def order_shown_by(texts: Iterable[str]) -> str | None:
    """Whether the day or the month comes first, from the first date that can be read in only one way."""
    for match in filter(None, map(_EITHER_ORDER.match, texts)):
        first, second = int(match[1]), int(match[2])
        if (first > 12) != (second > 12):
            return DAY_FIRST if first > 12 else MONTH_FIRST
    return None


@cache
def _formats(given: str | None) -> list[str]:
    days = [*_DAYS, *_NAMED_DAYS, *(day.replace("%b", "%B") for day in _NAMED_DAYS)]
    if given and (order := re.match(r"%([dm])[/-]%([dm])[/-]", given)):
        days += [f"%{order[1]}{mark}%{order[2]}{mark}%{year}" for mark, year in product("/-", "Yy")]
    return [day + time for time, day in product(_TIMES, days)]


class DateReader:
    def __init__(self, column: TableColumn, order: str | None) -> None:
        """The column's format is tried first. It, or else `order`, says whether the day or the month comes first."""
        self._column, self._given, self._last = column, column.date_format or order, "%Y-%m-%d"

    def seconds(self, text: str) -> float | None:
        """The seconds since 1970, or None if the text is no date."""
        if self._given == TIME_OF_DAY and (clock := _CLOCK.fullmatch(text)):
            hours = int(clock[1]) % 12 + 12 * (clock[4].lower() == "pm") if clock[4] else int(clock[1])
            return 3600 * hours + 60 * int(clock[2]) + float(clock[3] or 0)
        if self._given != TIME_OF_DAY and (moment := self._moment(text)):
            zone = zones.named(self._column.zone) if self._column.zone and not text.endswith(("UTC", "GMT")) else UTC
            return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
        if _NUMBER.fullmatch(text) and np.isfinite(seconds := of_numbers(np.array([float(text)]), self._column)[0]):
            return float(seconds)
        return None

    def fault(self, text: str) -> str:
        """Why `seconds` gave None."""
        if self._given == TIME_OF_DAY:
            return "which is no time of day. Write it like 13:08:21, or leave it empty if the value is missing"
        if _NUMBER.fullmatch(text):
            return "a number that is near the training dates in no unit from seconds on. Write it like 2024-03-01"
        if needs_an_order(text) and not (self._given or order_shown_by([text])):
            return "whose day could come first or second. Write it like 2024-03-01"
        return "which is no date. Write it like 2024-03-01, or leave it empty if the value is missing"

    def _moment(self, text: str) -> datetime | None:
        if self._given and self._given != COMPACT:
            with suppress(ValueError, re.error):
                return datetime.strptime(text, self._given)
        if _NUMBER.fullmatch(text):
            return None
        text = re.sub(r" ?(UTC|GMT)$", "", text)
        with suppress(ValueError):
            return datetime.fromisoformat(text)
        plain = re.sub(r"^[A-Za-z]{3,9}, |,", "", text)  # Without a weekday.
        with suppress(ValueError):
            return datetime.strptime(plain, self._last)
        # Where training did not settle the order, a date must show it by itself.
        for format in _formats(self._given or order_shown_by([plain])) if looks_like_a_date(text) else ():
            with suppress(ValueError):
                moment = datetime.strptime(plain, format)
                self._last = format if self._given or not needs_an_order(plain) else self._last
                return moment
        return start_of_period(text)
