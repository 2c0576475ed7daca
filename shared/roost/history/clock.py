"""Turn the log's dates, in milliseconds since the Unix epoch, into local times for people."""

from datetime import datetime


def local_time(time_ms: int) -> datetime:
    seconds, ms = divmod(time_ms, 1000)
    return datetime.fromtimestamp(seconds).replace(microsecond=ms * 1000).astimezone()


def iso_time(time_ms: int) -> str:
    """Return a date in ISO 8601, with its offset so that `--at` reads it back in any zone."""
    return local_time(time_ms).isoformat(timespec="milliseconds")
