"""Dates as people write them. A whole column settles the order of day, month and year."""

import contextlib
import datetime
import functools
import re
import warnings
from collections.abc import Collection
from typing import Any

from gpuxai.io.sheet import Sheet

_THREE_NUMBERS = re.compile(r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4})(?!\d)(.*)", re.ASCII)
_YEAR_AND_MONTH = re.compile(r"\d{4}([-/]\d{1,2})?", re.ASCII)
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_SHORT_YEAR_FIRST = "%y %m %d"
_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", _SHORT_YEAR_FIRST, "%d %m %y", "%m %d %y")
_NANOSECONDS = re.compile(r":\d\d[.,]\d{6}(?!000|0{1,2}(?!\d))(\d{1,3})", re.ASCII)  # unless they are zero
# dateutil reverses the sign of an offset that follows a zone's name, as POSIX does and people do not.
_UTC_BEFORE_OFFSET = re.compile(r"(?:GMT|UTC) *(?=[-+]\d)")
_ZONE_BEFORE_OFFSET = re.compile(r":\d\d.*(?:[A-Z]{3}|[Zz])[-+]\d")
_NO_YEAR = datetime.datetime(1, 1, 1)  # what dateutil takes for the parts that a cell leaves out
_YEARS_MARGIN = 20  # how far beyond the background's years one of two digits may lie
_MOST_CACHED_DAYS = 10_000  # a column of timestamps has far fewer days than cells
_REMEDY = "Write the dates as 2021-04-25."


def read_dates(sheet: Sheet, name: Any, cells: Collection[str], known: Collection[Any]) -> dict[str, datetime.datetime]:
    """The moment in each of these distinct cells of a column, whose dates in the background are `known`."""
    years = {int(str(date)[:4]) for date in known}  # whichever library's class a date has
    dates = {}
    unordered = {}  # the cells such as 03/04/2021, each with its date in every order that is possible
    for cell in cells:
        date = _iso(cell)
        if date is None and (parts := _THREE_NUMBERS.fullmatch(cell)):
            readings = _readings(parts)
            if len(parts[1]) <= 2 and readings:
                unordered[cell] = readings
                continue
            date = next(iter(readings.values()), None)
        elif date is None:
            date = _in_words(cell)
        if date is None:
            raise sheet.error(name, cell, f"which must hold dates. {_REMEDY}")
        dates[cell] = date
    dates |= _in_one_order(sheet, name, unordered, years)

    for cell, date in dates.items():
        if f"{date.year:04}" not in cell:
            dates[cell] = _in_century(sheet, name, cell, date, years)
        if digits := _NANOSECONDS.search(cell):
            example: Any = next(iter(known), None)
            if not hasattr(example, "nanosecond"):  # only pandas' Timestamp holds them
                raise sheet.error(name, cell, "which needs a pandas background. Or round it to microseconds.")
            timestamp = type(example)(dates[cell]).as_unit("ns")
            dates[cell] = timestamp.replace(nanosecond=int(digits[1].ljust(3, "0")))
    return dates


def time_of_day(cell: str) -> datetime.time:
    moment = _parse(f"2000-01-01 {cell}")  # any day will do
    if moment is None or ":" not in cell:
        raise ValueError(f"{cell!r} is no time of day.")
    return moment.timetz()


def _in_century(sheet: Sheet, name: Any, cell: str, date: datetime.datetime, years: set[int]) -> datetime.datetime:
    """A date whose year has two digits, in the one century that puts it near the background's years."""
    fitting = []
    for year in (date.year - 100, date.year, date.year + 100):
        if years and min(years) - _YEARS_MARGIN <= year <= max(years) + _YEARS_MARGIN:
            fitting.append(year)
    if len(fitting) != 1:
        raise sheet.error(name, cell, f"and the background's dates do not settle its century. {_REMEDY}")
    return date.replace(year=fitting[0])


def _in_one_order(
    sheet: Sheet, name: Any, readings: dict[str, dict[str, datetime.datetime]], years: set[int]
) -> dict[str, datetime.datetime]:
    orders = list(_ORDERS)
    for cell, dates in readings.items():
        orders = [order for order in orders if order in dates]
        if not orders:
            raise sheet.error(name, cell, f"whose earlier dates are written in another order. {_REMEDY}")
    if _SHORT_YEAR_FIRST in orders and len(orders) > 1:
        # That order is rare, so it casts doubt on the others only if it gives years that the background spans.
        spanned = {year % 100 for year in range(min(years, default=1), max(years, default=0) + 1)}
        if any(dates[_SHORT_YEAR_FIRST].year % 100 not in spanned for dates in readings.values()):
            orders.remove(_SHORT_YEAR_FIRST)
    for cell, dates in readings.items():
        if len({dates[order] for order in orders}) > 1:
            raise sheet.error(name, cell, f"and no date there settles the order of day, month and year. {_REMEDY}")
    return {cell: dates[orders[0]] for cell, dates in readings.items()}


def _iso(cell: str) -> datetime.datetime | None:
    if cell.isdigit() and len(cell) != len("20210403"):  # Python would take seconds since 1970 for a date and hour
        return None
    try:
        return datetime.datetime.fromisoformat(cell)
    except ValueError:
        return None


def _readings(parts: re.Match[str]) -> dict[str, datetime.datetime]:
    """The date under each order that makes one of three numbers, with any time of day that follows them."""
    first, _, second, third, rest = parts.groups()
    moment = _parse(f"2000-01-01{rest}")  # any day will do, as only the time is taken
    if moment is None:
        return {}
    readings = {}
    for order, date in _dates_by_order(f"{first} {second} {third}").items():
        readings[order] = datetime.datetime.combine(date, moment.timetz())
    return readings


@functools.lru_cache(_MOST_CACHED_DAYS)
def _dates_by_order(numbers: str) -> dict[str, datetime.date]:
    dates = {}
    for order in _ORDERS:
        with contextlib.suppress(ValueError):
            dates[order] = datetime.datetime.strptime(numbers, order).date()
    return dates


def _in_words(cell: str) -> datetime.datetime | None:
    """A date whose month has a name, or a month or year by itself. Other bare numbers could count from any day."""
    if not (_YEAR_AND_MONTH.fullmatch(cell) or _MONTH_NAME.search(cell)):
        return None
    date = _parse(cell)
    if date is None or date.year == _NO_YEAR.year:
        return None
    return date


def _parse(text: str) -> datetime.datetime | None:
    from dateutil import parser

    text = _UTC_BEFORE_OFFSET.sub("", text)
    if _ZONE_BEFORE_OFFSET.search(text):
        return None
    # It only warns of a time zone that it does not know, and then ignores the zone.
    with warnings.catch_warnings(action="error"):
        try:
            moment: datetime.datetime = parser.parse(text, default=_NO_YEAR)
        except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
            return None
    return moment
