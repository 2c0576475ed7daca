"""Small pieces of English that the reasons share."""

from collections.abc import Sequence
from itertools import groupby

from roost.core.state.demands import Ask, GroupAsk

MAX_LISTED = 5


def listed(items: Sequence[str], joiner: str = ", ", last: str = " and ", of: int = 0) -> str:
    """`a, b and c`, cut short so that a reason stays readable in a large cluster.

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
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?")) else ".")


def needs(ask: Ask | GroupAsk) -> str:
    if isinstance(ask, Ask):
        return f"It needs {ask.place}."
    runs = [(len(list(run)), shape) for shape, run in groupby(sorted(ask.bundles))]
    bundles = listed([f"{count:,} x {shape}" if count > 1 else str(shape) for count, shape in runs])
    return f"It needs {bundles}" + (f" ({ask.strategy})." if len(ask.bundles) > 1 else ".")


def without_a_launch(ask: Ask | GroupAsk) -> str:
    """How it could get room that no node type can add."""
    pinned = all(shape.named_nodes for shape in ask.shapes)
    return "let it run on other nodes too" if pinned else "join another node"
