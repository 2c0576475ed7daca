"""Parses the times that --at, --since and --until take: clock times, dates, Unix times and ages."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal

from roost.core.model.errors import InvalidInput
from roost.v1.history_pb2 import Time

_UNIT_MS = {
    **dict.fromkeys(("ms",), 1),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1000),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60_000),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600_000),
    **dict.fromkeys(("d", "day", "days"), 86_400_000),
    **dict.fromkeys(("w", "week", "weeks"), 604_800_000),
}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([a-z]+) ?")
# Shorter numbers are years before 2001, and more likely a date or a duration with no unit.
_UNIX = re.compile(r"@[0-9]{1,11}(\.[0-9]+)?|[0-9]{10}(\.[0-9]+)?")
# Unix milliseconds, with a fraction or with the digits of microseconds or nanoseconds.
_UNIX_MS = re.compile(r"([0-9]{13})(?:\.[0-9]+|[0-9]{3}|[0-9]{6})?")
_CLOCK = re.compile(r"(?:(today|yesterday|[0-9-]{10}) )?t?([0-9]{1,2})(:[0-9].*)")
_TWELVE_HOURS = re.compile(r"(?<![0-9:])(1[0-2]|0?[1-9])(:[0-9:.]+)? ?([ap])m")
_MAX_CHARS = 60
_FORMS = "23:10, 2026-03-01T23:10:05, 2026-03-01T23:10Z, Unix seconds, or 10m for 10 minutes ago"


def parse_time(text: str, flag: str, now: datetime | None = None) -> Time:
    """Parse the value of `flag`, or raise an error that lists the forms it may take.

    A time with no zone is local. One with no date is the last time that the clock read so.
    """
    try:
        if len(text) <= _MAX_CHARS:
            return _parse(" ".join(text.lower().split()), now or datetime.now())
    except (ValueError, KeyError, OverflowError, OSError):
        pass
    raise InvalidInput(f"{flag} takes a time such as {_FORMS}; not {text[:_MAX_CHARS]!r}")


def _parse(text: str, now: datetime) -> Time:
    """Return the time that `text` names, in any of the forms that `--at` takes."""
    if text == "now":
        return Time(ago_ms=0)
    if _UNIX.fullmatch(text):
        return Time(unix_ms=int(Decimal(text.lstrip("@")) * 1000))
    if digits := _UNIX_MS.fullmatch(text):
        return Time(unix_ms=int(digits[1]))
    text = _TWELVE_HOURS.sub(_in_24_hours, text)
    if text in ("today", "yesterday"):
        text += " 0:00"
    parts = text.removeprefix("now").removesuffix("ago").strip().removeprefix("-").strip()
    # An age is only amounts with units. A compact date such as 20260301t2310z looks like one.
    if parts and not _PART.sub("", parts) and not re.match("[0-9]{8}t", parts):
        amounts = _PART.findall(parts)
        return Time(ago_ms=int(sum(Decimal(count) * _UNIT_MS[unit] for count, unit in amounts)))
    text = re.sub(r" ?(utc|z)$", "+00:00", text)
    if clock := _CLOCK.fullmatch(text):
        moment = _on_a_day(time.fromisoformat(clock[2].zfill(2) + clock[3]), clock[1], now)
    else:
        moment = datetime.fromisoformat(text.upper())
    return Time(unix_ms=round(moment.timestamp() * 1000))


def _in_24_hours(clock: re.Match[str]) -> str:
    hour = int(clock[1]) % 12
    if clock[3] == "p":
        hour += 12
    return f"{hour:02}{clock[2] or ':00'}"


def _on_a_day(clock: time, day: str | None, now: datetime) -> datetime:
    """Return that time of day on `day`: a date, "today", "yesterday", or None for the latest."""
    if day and day[0].isdecimal():
        return datetime.combine(date.fromisoformat(day), clock)
    today = datetime.combine(now.astimezone(clock.tzinfo).date(), clock)
    is_ahead = today.timestamp() > now.timestamp()
    if day == "yesterday" or (day is None and is_ahead):
        return today - timedelta(days=1)
    return today
