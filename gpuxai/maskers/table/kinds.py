"""The kinds of value that a column holds, and a row's cell as a value of its column's kind."""

import datetime
from collections.abc import Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

Kind = Literal["boolean", "integer", "float", "text", "date", "time", "duration", "other"]

EXACT_INTEGERS = 1 << 53  # float64 holds every integer below this

# The narrowest kind comes first, since a bool is also an integer, and an integer a real number.
_TYPES_OF_KIND: dict[Kind, Any] = {
    "boolean": bool,
    "duration": (datetime.timedelta, np.timedelta64),
    "integer": Integral,
    "float": (Real, Decimal),
    "text": str,
    "date": (datetime.date, np.datetime64),
    "time": datetime.time,
}


def kind_of(values: Sequence[Any]) -> Kind:
    """The kind that all these plain values have."""
    for kind, types in _TYPES_OF_KIND.items():
        if values and all(isinstance(value, types) for value in values):
            return kind
    return "other"


def conformed(cell: Any, kind: Kind, example: Any, name: Any) -> Any:
    """A plain value in the form of `example`, which is one of the values of a column of this kind."""
    if kind == "text" and isinstance(cell, Real | Decimal):
        raise TypeError(f"Column {name!r} holds text, but this row has the number {cell}. Give it as text.")
    if kind == "date":
        return _as_date_like(cell, example, name)
    if isinstance(cell, np.timedelta64) and not isinstance(example, np.timedelta64):
        return cell.astype("timedelta64[us]").item()
    if kind == "integer" and isinstance(cell, float) and cell.is_integer():
        check_not_rounded(cell, name)
        return int(cell)
    if isinstance(example, Decimal) and isinstance(cell, Real):
        return Decimal(str(cell))
    return cell


def check_not_rounded(number: float, name: Any) -> None:
    """A float this large stands for many integers, and a model of ids would tell them apart."""
    if abs(number) >= EXACT_INTEGERS:
        raise ValueError(
            f"Column {name!r} holds integers, and this row has the float {number}, which has lost digits. "
            "Give an integer. In pandas, frame.iloc[[i]] keeps each column's type, and frame.iloc[i] does not."
        )


def _as_date_like(cell: Any, example: Any, name: Any) -> Any:
    moment = _as_datetime(cell, name)
    in_zone = moment.tzinfo is not None
    zone = example.tzinfo if isinstance(example, datetime.datetime) else None
    if in_zone and zone is None:
        raise ValueError(f"Column {name!r} has no time zone, but this row has {moment}. Give it without one.")

    if isinstance(example, np.datetime64):
        as_numpy = np.datetime64(moment)
        in_own_unit = as_numpy.astype(example.dtype)
        return in_own_unit if in_own_unit == as_numpy else as_numpy
    if not isinstance(example, datetime.datetime):
        if moment.time() != datetime.time():
            raise ValueError(f"Column {name!r} holds days, but this row has {moment}. Give it without a time.")
        return moment.date()
    if in_zone or zone is None:
        return moment
    if hasattr(zone, "localize"):  # a zone of pytz, as older pandas gives, has one fixed offset unless asked thus
        return zone.localize(moment)
    return moment.replace(tzinfo=zone)


def _as_datetime(cell: Any, name: Any) -> datetime.datetime:
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    if isinstance(cell, datetime.datetime):
        return cell
    if isinstance(cell, datetime.date):
        return datetime.datetime.combine(cell, datetime.time())
    try:
        return datetime.datetime.fromisoformat(cell)
    except (TypeError, ValueError):
        raise TypeError(
            f"Column {name!r} holds dates, but this row has {cell!r}. Give a date, or text such as '2021-04-25'."
        ) from None
