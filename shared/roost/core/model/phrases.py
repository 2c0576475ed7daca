"""Small helpers for the English in messages: lists, counts, durations and sentences."""

from collections.abc import Sequence

MAX_LISTED = 5


def listed(items: Sequence[str], joiner: str = ", ", last: str = " and ", of: int = 0) -> str:
    """Join items as `a, b and c`, cut short so that a reason stays readable in a large cluster.

    `of` says how many there are in all, where only the first `MAX_LISTED` are given.
    """
    if (total := of or len(items)) > MAX_LISTED:
        items = [*items[: MAX_LISTED - 1], f"{total - MAX_LISTED + 1:,} more"]
    return last.join(filter(None, [joiner.join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(ms: int) -> str:
    seconds = max(round(ms / 1000), 0)
    return f"{seconds} s" if seconds < 120 else f"{seconds // 60} min"


def sentence(text: str) -> str:
    """Return text with a capital letter, and a full stop unless it has its own ending."""
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?")) else ".")


def exception_of(text: str) -> str:
    """Return what follows the last frame of a traceback in `text`, or all of it if it has none."""
    _, frame, rest = text.rpartition('\n  File "')
    if not frame:
        return text
    lines = rest.splitlines()[1:]
    start = next((index for index, line in enumerate(lines) if line[:1] != " "), 0)
    return "\n".join(lines[start:])
