"""The pieces that output for people is made of."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from roost.core.quantities import BYTE_RESOURCES, CPU, GPU, MEMORY, ONE, format_amount
from roost_cli.messages import printable

BAR_WIDTH = 12

_FIRST = (CPU, GPU, MEMORY)
_STYLES = {
    **dict.fromkeys(("ALIVE", "RUNNING", "CREATED", "SUCCEEDED"), "green"),
    **dict.fromkeys(("LAUNCHING", "STARTING", "coming"), "cyan"),
    **dict.fromkeys(("PENDING", "DRAINING", "STOPPING", "queued"), "yellow"),
    **dict.fromkeys(("RESCHEDULING", "RESTARTING"), "yellow"),
    **dict.fromkeys(("FAILED", "DEAD", "never", "stuck"), "red"),
}

Cell = str | Text


@cache
def console(stderr: bool = False) -> Console:
    return Console(
        file=sys.stderr if stderr else sys.stdout, markup=False, emoji=False, highlight=False
    )


def show(*parts: RenderableType, stderr: bool = False, indent: int = 0) -> None:
    """Print, without the spaces that pad a table's lines to its width."""
    target = console(stderr)
    for part in parts:
        lines = target.render_lines(Padding(part, (0, 0, 0, indent), expand=False), pad=False)
        segments: list[Segment] = []
        for line in lines or [[]]:
            while line and not line[-1].text.strip():
                line.pop()
            if line:
                line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
            segments += [*line, Segment.line()]
        target.print(Segments(segments), end="")


def note(line: str) -> None:
    """A remark of Roost's own, on stderr. It stays one line in a log."""
    target = console(stderr=True)
    target.print(text(f"roost: {line}", "dim"), soft_wrap=not target.is_terminal)


@contextlib.contextmanager
def spinner(line: str) -> Iterator[Callable[[str], None]]:
    """Shows on a terminal alone, and leaves nothing behind. Gives a way to change its text."""
    if not console(stderr=True).is_terminal:
        yield lambda _: None
        return
    with console(stderr=True).status(text(line)) as status:
        yield lambda line: status.update(text(line))


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style, overflow="fold")


def state(name: str, style_of: str = "") -> Text:
    return text(name, _STYLES.get(style_of or name, "dim"))


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], free: Sequence[str]) -> Table:
    """The `free` columns wrap when room is short, so that ids and states stay whole."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold", no_wrap=heading not in free)
    for row in rows:
        grid.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


def bar(used: float, total: float) -> Text:
    """Looks empty only when nothing is used, and full only when nothing is free."""
    filled = BAR_WIDTH
    if used < total:
        filled = min(max(round(BAR_WIDTH * used / total), used > 0), BAR_WIDTH - 1)
    full, empty = "#." if console().options.ascii_only else "█░"
    return Text.assemble((full * filled, "cyan"), (empty * (BAR_WIDTH - filled), "dim"))


def amount(resource: str, number: float) -> str:
    if resource in BYTE_RESOURCES and number >= 2**20:
        size, suffix = (2**30, "Gi") if number >= 2**30 else (2**20, "Mi")
        return f"{round(number / size, 1):g}{suffix}"
    return format_amount(resource, round(number * ONE))


def in_order(resources: Iterable[str]) -> list[str]:
    return sorted(resources, key=lambda name: ((*_FIRST, name).index(name), name))


def amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount(name, resources[name])} {name}" for name in in_order(resources))


def duration(seconds: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
