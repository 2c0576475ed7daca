"""The log's times, for people."""

from datetime import datetime


def local_time(time_ms: int) -> datetime:
    seconds, ms = divmod(time_ms, 1000)
    return datetime.fromtimestamp(seconds).replace(microsecond=ms * 1000).astimezone()


def iso_time(time_ms: int) -> str:
    """With its offset, so that `--at` takes it back wherever it is read."""
    return local_time(time_ms).isoformat(timespec="milliseconds")
