"""Dates as other tools, people and spreadsheets write them, in the records' form. No zone means UTC."""

from __future__ import annotations

import contextlib
import re
from datetime import UTC, datetime, timedelta
from typing import Any

from tunewell.store.codec import Invalid

OURS = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]{3}Z")

_LONGEST = 80
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:cut]: at for at, name in enumerate(_MONTH_NAMES.split(), 1) for cut in (3, 4, None)}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_CLOCK = re.compile(
    r"t?(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}(?:[.,][0-9]+)?))?\s*(?P<half>[ap]m)?"
    r"\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[-+])(?P<hours>[0-9]{2}):?(?P<minutes>[0-9]{2})?)?"
)
_PART = re.compile(r"([0-9]+)(?:st|nd|rd|th)?|([a-z]+)")
_EITHER_ORDER = re.compile(r"([0-9]{1,2})([-/])([0-9]{1,2})\2(?:[0-9]{4}|[0-9]{2})\b")
_COUNT = re.compile(r"[0-9]+(?:[.,][0-9]+)?")
# A bare number counts a spreadsheet's days, or seconds or milliseconds since 1970. Each is taken only for the
# years 2001 to 2096, so no number can be two of them.
_COUNTS = (
    (37_000, 72_000, datetime(1899, 12, 30), 86_400.0),
    (1e9, 4e9, datetime(1970, 1, 1), 1.0),
    (1e12, 4e12, datetime(1970, 1, 1), 1e-3),
)


def taken_at(stamp: Any) -> str:
    """Another tool's timestamp, or nothing if it is not one."""
    if type(stamp) is not str:
        return ""
    if len(stamp) == 32 and stamp.endswith("+00:00") and stamp.isascii():  # Kernel Tuner's, made quick.
        return f"{stamp[:10]}T{stamp[11:23]}Z"
    try:
        return read_date(stamp)
    except Invalid:
        return ""


def stamp_of(taken: str) -> dict[str, str]:
    return {"timestamp": taken.replace("T", " ").replace("Z", "+00:00")} if taken else {}


def read_date(text: str, is_day_first: bool | None = None) -> str:
    """`is_day_first` is the order in a date such as 3/4/2026, if the rest of its file shows one."""
    try:
        moment = _moment(text.strip(), is_day_first)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
    except Invalid:
        raise
    except (ValueError, OverflowError, KeyError):
        raise Invalid(f"{text!r:.60} is not a date") from None
    return moment.isoformat(timespec="milliseconds")[:23] + "Z"


def shows_day_first(text: str) -> bool | None:
    """The order that a date such as 14/3/2026 proves its file to use, if it proves one."""
    if not (parts := _EITHER_ORDER.match(text.strip())):
        return None
    first, second = int(parts[1]), int(parts[3])
    return first > 12 if (first > 12) != (second > 12) else None


def _moment(text: str, is_day_first: bool | None) -> datetime:
    if len(text) > _LONGEST:
        raise ValueError
    if _COUNT.fullmatch(text):
        count = float(text.replace(",", "."))
        for least, most, start, seconds in _COUNTS:
            if least <= count < most:
                return start + timedelta(milliseconds=round(1000 * count * seconds))
        if len(text) != len("20260131"):
            raise ValueError
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    clock = _CLOCK.search(text := text.lower())
    day = _day(text.replace(clock[0], " ", 1) if clock else text, is_day_first)
    return _at(day, clock) if clock else day


def _day(text: str, is_day_first: bool | None) -> datetime:
    text = _WEEKDAY.sub("", text).strip(" ,")
    parts = [number or word for number, word in _PART.findall(text)]
    first, second, year = parts
    if len(first) == 4 and first.isdigit():
        year, month, day = parts
    elif first.isalpha():
        month, day = first, second
    elif second.isalpha() or "." in text:  # Those who write dots put the day first.
        day, month = first, second
    elif not _EITHER_ORDER.match(text):
        raise ValueError
    else:
        order = shows_day_first(text) if is_day_first is None else is_day_first
        if order is None and int(first) != int(second) and int(first) <= 12:
            raise Invalid(f"nothing shows whether the day or the month comes first in {text!r}")
        day, month = (first, second) if order else (second, first)
    if len(year) not in (2, 4):
        raise ValueError
    return datetime(
        int(year) + 2000 * (len(year) == 2), _MONTHS[month] if month.isalpha() else int(month), int(day)
    )


def _at(day: datetime, clock: re.Match[str]) -> datetime:
    hour, second = int(clock["hour"]), float((clock["second"] or "0").replace(",", "."))
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    moment = day.replace(hour=hour, minute=int(clock["minute"]), second=int(second))
    offset = timedelta(hours=int(clock["hours"] or 0), minutes=int(clock["minutes"] or 0))
    return moment + timedelta(seconds=second % 1) + (offset if clock["sign"] == "-" else -offset)
