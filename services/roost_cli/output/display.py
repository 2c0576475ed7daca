"""The styled pieces that pages are made of, such as tables, bars, amounts and spinners.

`show` and `note` print them with Rich. Pass any text that came from a user through `text`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.console import Group as Stack
from rich.measure import Measurement
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from roost.core.model.escapes import escaped
from roost.core.model.quantities import BYTE_RESOURCES, CPU, GPU, MEMORY, ONE, format_amount
from roost.core.model.reasons import Outlook
from roost.core.model.spec import MAX_WORKERS
from roost.core.model.states import ActorState, GroupState, InstanceState, JobState, NodeState
from roost_cli.output.streams import unguarded

BAR_WIDTH = 12
MAX_ROWS = 20

_RESOURCES_SHOWN_FIRST = (CPU, "cpu", GPU, MEMORY)
# Kubernetes counts these in bytes too.
_BYTE_PREFIXES = ("ephemeral-storage", "hugepages-")
# By the name of a state, an outlook or a severity. States that share a name share a style.
_STYLES: dict[str, str] = {
    **dict.fromkeys((NodeState.ALIVE, JobState.RUNNING, JobState.SUCCEEDED), "green"),
    GroupState.CREATED: "green",
    **dict.fromkeys((InstanceState.LAUNCHING, ActorState.STARTING, Outlook.COMING), "cyan"),
    **dict.fromkeys((JobState.PENDING, NodeState.DRAINING, InstanceState.STOPPING), "yellow"),
    **dict.fromkeys((GroupState.RESCHEDULING, ActorState.RESTARTING, Outlook.QUEUED), "yellow"),
    **dict.fromkeys((JobState.FAILED, NodeState.DEAD, Outlook.NEVER, Outlook.STUCK), "red"),
    "warning": "yellow",
    "error": "red",
}

Cell = RenderableType


class _EscapingConsole(Console):
    """A console that escapes all that it draws, in case a name was not passed through `text`."""

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            if segment.control or segment.text.isprintable():
                yield segment
            else:
                yield Segment(escaped(segment.text, keep="\n"), segment.style)


@cache
def console(stderr: bool = False) -> Console:
    stream = unguarded(sys.stderr if stderr else sys.stdout)
    return _EscapingConsole(file=stream, markup=False, emoji=False, highlight=False)


def show(*parts: RenderableType, stderr: bool = False, indent: int = 0) -> None:
    """Print each part, without the spaces that pad a table's lines to its width."""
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


def show_beside(lines: Iterable[tuple[str, Text]]) -> None:
    """Print each line after its margin. On a terminal it wraps beside that, and elsewhere never."""
    target = console()
    for margin, line in lines:
        if not target.is_terminal:
            print(margin + line.plain)
            continue
        for index, part in enumerate(line.wrap(target, max(target.width - len(margin), 20))):
            start = " " * len(margin) if index else margin
            target.print(Text.assemble((start, "dim"), part), soft_wrap=True)


def note(line: str) -> None:
    """Print a remark of Roost's own on stderr. It wraps only on a terminal."""
    target = console(stderr=True)
    target.print(text(f"roost: {line}", "dim"), soft_wrap=not target.is_terminal)


@contextlib.contextmanager
def spinner(line: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner on stderr during the block, and yield a function that changes its text.

    It shows only on a terminal, and leaves nothing behind.
    """
    if not console(stderr=True).is_terminal:
        yield lambda _: None
        return
    with console(stderr=True).status(text(line)) as status:
        yield lambda line: status.update(text(line))


def text(content: str, style: str = "") -> Text:
    """Return the content escaped and styled.

    It is escaped before the layout, so that columns are measured as they will be shown.
    """
    return Text(escaped(content), style, overflow="fold")


def state(name: str, style_of: str = "") -> Text:
    """Return the name in the colour of that state, or of `style_of` if that is given."""
    return text(name, _STYLES.get(style_of or name, "dim"))


def reason_title(reason: str, outlook: str, *subject: Text | str) -> Text:
    """Return the first line of a reason, as in "BUSY (queued): task train"."""
    return Text.assemble(state(reason, outlook), text(f" ({outlook}): "), *subject)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], free: Sequence[str]) -> Table:
    """Return a table in which only the `free` columns wrap, so that ids and states stay whole."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold", no_wrap=heading not in free)
    for row in rows:
        grid.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


class Phrases:
    """A list with commas that wraps only after them, so that an amount stays with its name."""

    def __init__(self, line: str, style: str = "") -> None:
        self._line = text(line, style)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self._line)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line, *rest = self._line.split(", ", include_separator=True)
        for phrase in rest:
            if line.cell_len + phrase.cell_len > options.max_width:
                yield line
                line = phrase
            else:
                line += phrase
        yield line


def labelled(title: Text, lines: Mapping[str, str]) -> RenderableType:
    """Return the title, and under it each line that is not empty, wrapped beside its label."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", no_wrap=True, justify="right")
    grid.add_column(overflow="fold")
    for label, line in lines.items():
        if line:
            grid.add_row(f"  {label}:", text(line))
    return Stack(title, grid)


def bar(used: float, total: float) -> Text:
    """Return a usage bar. It is empty only if nothing is used, and full only if nothing is free."""
    filled = BAR_WIDTH
    if used < total:
        least = 1 if used > 0 else 0
        filled = min(max(round(BAR_WIDTH * used / total), least), BAR_WIDTH - 1)
    full, empty = "#." if console().options.ascii_only else "█░"
    return Text.assemble((full * filled, "cyan"), (empty * (BAR_WIDTH - filled), "dim"))


def amount(resource: str, number: float) -> str:
    """Format an amount as the API gives it. Bytes are rounded to a tenth of a Mi or Gi."""
    if resource in BYTE_RESOURCES and number >= 2**20:
        size, suffix = (2**30, "Gi") if number >= 2**30 else (2**20, "Mi")
        return f"{round(number / size, 1):g}{suffix}"
    return format_amount(resource, round(number * ONE))


def in_order(resources: Iterable[str]) -> list[str]:
    """Sort resources' names for display: CPU, GPU and memory, and then the others by name."""
    return sorted(resources, key=lambda name: ((*_RESOURCES_SHOWN_FIRST, name).index(name), name))


def amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount(name, resources[name])} {name}" for name in in_order(resources))


def exact_amount(resource: str, units: int) -> str:
    """Format an amount in fixed-point units.

    Bytes that must be rounded to be read get a ~, so that a near miss never looks equal.
    """
    if resource not in BYTE_RESOURCES and not resource.startswith(_BYTE_PREFIXES):
        return format_amount(resource, units)
    exact = format_amount(MEMORY, units)
    if exact.endswith("i") or units < 2**20 * ONE:
        return exact
    for size, suffix in ((10**9, "G"), (10**6, "M")):
        if units % (size * ONE) == 0:
            return f"{units // (size * ONE)}{suffix}"
    size, suffix = (2**30, "Gi") if units >= 2**30 * ONE else (2**20, "Mi")
    return f"~{round(units / ONE / size, 2):g}{suffix}"


def exact_amounts(resources: Mapping[str, int]) -> str:
    """Format amounts in fixed-point units as a list, each with the name of its resource."""
    return ", ".join(
        f"{exact_amount(name, resources[name])} {name}" for name in in_order(resources)
    )


def price(per_hour: float) -> str:
    """Format dollars with cents, and below $10 with any further digits, up to four in all."""
    digits = 2
    while per_hour < 10 and digits < 4 and round(per_hour, digits) != per_hour:
        digits += 1
    return f"${per_hour:,.{digits}f}"


def duration(seconds: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def worker_range(least: int, most: int) -> str:
    if most == MAX_WORKERS:
        return f"{least:,} or more"
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"
