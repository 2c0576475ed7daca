"""The page of `roost plan`: the launches, a bar for each node's resources, and what would wait.

Each demand has a letter in the bars, so that no colour is needed.
"""

import string
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle

from rich.console import Group as Stack
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from roost.core.model.phrases import counted, listed
from roost.core.model.spec import MAX_WORKERS, MICROS, ClusterSpec
from roost.core.model.workload import WorkloadGroups, WorkloadTasks
from roost.core.views.preview import Preview, PreviewWait
from roost_cli.output.display import (
    MAX_ROWS,
    Cell,
    exact_amount,
    exact_amounts,
    labelled,
    price,
    reason_title,
    table,
    text,
)
from roost_cli.pages.node_drawings import Drawing, Gauge, Tally, cells, drawings

_BAR_WIDTH = 24
_MAX_NAMES = 6
_LETTERS = string.ascii_letters
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue")


class PlanPage:
    """The layout of one plan. Unless `everything` is set, long lists are cut short."""

    def __init__(
        self,
        spec: ClusterSpec,
        workload: Sequence[WorkloadTasks | WorkloadGroups],
        result: Preview,
        everything: bool,
    ) -> None:
        self._spec, self._result = spec, result
        self._demands = {demand.name: demand for demand in workload}
        self._max_rows = None if everything else MAX_ROWS
        self._counts = drawings(result.nodes, self._demands)
        commonest = sorted(self._counts, key=lambda each: (not each.head, -self._counts[each]))
        self._drawings = commonest[: self._max_rows]
        # What is drawn comes first, both for a letter and for a row in the legend.
        drawn = {name for drawing in self._drawings for name, _ in drawing.holds}
        names = sorted(self._demands, key=lambda name: name not in drawn)
        self._marks = _marks(names)
        rows = self._max_rows
        if rows is not None:
            rows = max(rows, min(len(drawn), len(_LETTERS)))
        self._in_legend = set(names[:rows])

    def parts(self, own_workload: bool, errors: int) -> Iterator[RenderableType]:
        """Yield the page. `own_workload` is True if no workload file was given."""
        yield self._headline()
        if errors:
            yield text("The file has errors, so this plan may change once you fix them.", "red")
        if own_workload and self._demands:
            yield text("The workload is the one in the file.")
        elif own_workload:
            yield text("With no workload, this is its minimum.")
        if self._result.launch:
            yield from ("", self._launches())
        if self._demands:
            yield from ("", self._legend())
        if hidden := len(self._demands) - len(self._in_legend):
            yield _more(hidden, "demand")
        yield from self._nodes()
        if assumed := self._result.assumed_memory:
            note = f"The file states no memory for {listed(assumed)}, so this plan assumes enough."
            yield from ("", text(note, "yellow"))
        for waits in self._result.waiting[: self._max_rows]:
            yield from ("", self._waiting(waits))
        if self._max_rows and (hidden := len(self._result.waiting) - self._max_rows) > 0:
            yield from ("", _more(hidden, "waiting demand"))
        if self._demands and not self._result.waiting:
            yield from ("", text("Nothing would wait.", "bold"))

    def _nodes(self) -> Iterator[RenderableType]:
        order = {name: index for index, name in enumerate(self._spec.types)}
        shown = sorted(self._drawings, key=lambda each: (not each.head, order[each.node_type]))
        labels = [_label(gauge) for drawing in shown for gauge in drawing.gauges]
        label_width = min(max(map(len, labels), default=0), _BAR_WIDTH)
        for drawing in shown:
            yield from ("", self._node(drawing, self._counts[drawing], label_width))
        if hidden := self._counts.total() - sum(self._counts[drawing] for drawing in shown):
            yield from ("", _more(hidden, "node"))

    def _headline(self) -> Text:
        workers, micros = sum(self._result.launch.values()), self._result.price_micros
        summary = f" would launch {counted(workers, 'worker') if workers else 'no worker'}"
        if micros is not None and any(t.price_micros is not None for t in self._spec.node_types):
            summary += f", and cost {price(micros / MICROS)} an hour"
        return Text.assemble("Cluster ", text(self._spec.name, "bold"), f"{summary}.")

    def _launches(self) -> RenderableType:
        """Return the table of the node types that would launch, with their prices if known."""
        spec, rows = self._spec, []
        priced = any(node_type.price_micros is not None for node_type in spec.node_types)

        def costs(name: str, nodes: int) -> list[str]:
            if (each := spec.types[name].price_micros) is None:
                return ["", ""] if priced else []
            return [price(each / MICROS), price(each * nodes / MICROS)]

        if spec.types[spec.head_type].price_micros:
            rows.append([spec.head_type, "head", "", *costs(spec.head_type, 1)])
        for name, nodes in self._result.launch.items():
            most = spec.bounds[name].maximum
            limit = "none" if most == MAX_WORKERS else f"{most:,}"
            rows.append([name, f"{nodes:,}", limit, *costs(name, nodes)])
        headings = ["NODE TYPE", "LAUNCH", "LIMIT", *(["EACH", "PER HOUR"] if priced else [])]
        launches = table(headings, rows, free=("NODE TYPE",))
        if self._result.price_micros is None:
            hint = "For the price of an hour, give every type one with --prices FILE."
            return Stack(launches, text(hint, "dim"))
        return launches

    def _legend(self) -> Table:
        waiting = {waits.demand: waits.times for waits in self._result.waiting}

        def row(demand: WorkloadTasks | WorkloadGroups) -> list[Cell]:
            placed = f"{demand.times - waiting.get(demand.name, 0):,} of {demand.times:,}"
            mark = self._marks[demand.name]
            return [Text.assemble(mark, "  ", text(demand.name)), placed, _needs(demand)]

        rows = (row(demand) for name, demand in self._demands.items() if name in self._in_legend)
        return table(("   DEMAND", "PLACED", "EACH NEEDS"), rows, free=("   DEMAND", "EACH NEEDS"))

    def _node(self, drawing: Drawing, nodes: int, label_width: int) -> RenderableType:
        """Return the title and bars for a set of equal nodes."""
        title = text(f"{nodes:,} x {drawing.node_type}", "bold")
        if drawing.head:
            title = text("The head", "bold")
        holds = self._held(drawing.holds) or "nothing"
        title = Text.assemble(title, text(f"{' each hold' if nodes > 1 else ' holds'} {holds}"))
        grid = Table.grid(padding=(0, 2))
        grid.add_column(width=label_width, overflow="fold")
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for gauge in drawing.gauges:
            grid.add_row(text(_label(gauge)), self._bar(gauge), _usage(gauge))
        return Stack(title, Padding(grid, (0, 0, 0, 2), expand=False)) if drawing.gauges else title

    def _held(self, holds: Tally) -> str:
        return _listed(
            [
                f"{count:,} {name}"
                if isinstance(self._demands[name], WorkloadTasks)
                else f"{counted(count, 'bundle')} of {name}"
                for name, count in holds
            ]
        )

    def _bar(self, gauge: Gauge) -> Text:
        bar = Text("[")
        for name, width in cells(gauge, _BAR_WIDTH):
            bar.append(self._marks[name].plain * width, self._marks[name].style)
        return bar.append("." * (_BAR_WIDTH + 1 - len(bar)), "dim").append("]")

    def _waiting(self, waits: PreviewWait) -> RenderableType:
        demand = self._demands[waits.demand]
        title = reason_title(
            waits.code,
            waits.outlook,
            f"{waits.times:,} of {demand.times:,} ",
            text(waits.demand, "bold"),
            " would wait",
        )
        return labelled(title, {"why": waits.detail, "fix": waits.fix})


def _marks(names: Sequence[str]) -> dict[str, Text]:
    """Give each demand a coloured letter, from its own name where one is free.

    Once the alphabet runs out, the rest share #.
    """
    free, marks = dict.fromkeys(_LETTERS), {}
    for name, colour in zip(names, cycle(_COLOURS)):
        own = name.rpartition("/")[2].lower()
        letter = next((c for c in (*own, *free) if c in free), "#")
        free.pop(letter, None)
        marks[name] = Text(letter, colour)
    return marks


def _needs(demand: WorkloadTasks | WorkloadGroups) -> str:
    """Describe what one task or one group of this demand needs."""
    shapes = Counter([demand.shape] if isinstance(demand, WorkloadTasks) else demand.bundles)
    described = {}
    for shape, count in shapes.items():
        words = exact_amounts(dict(shape.amounts)) or "nothing"
        described[words + shape.conditions_text()] = count
    if isinstance(demand, WorkloadTasks):
        return next(iter(described))
    return f"{demand.strategy} of " + _listed([f"{n:,} x ({s})" for s, n in described.items()])


def _label(gauge: Gauge) -> str:
    if gauge.devices is None:
        return gauge.resource
    first, last = gauge.devices[0], gauge.devices[-1]
    return f"{gauge.resource} {first}-{last}" if last > first else f"{gauge.resource} {first}"


def _usage(gauge: Gauge) -> Text:
    used = exact_amount(gauge.resource, sum(units for _, units in gauge.taken))
    usage = text(f"{used}/{exact_amount(gauge.resource, gauge.total)}")
    if gauge.devices and len(gauge.devices) > 1:
        usage.append(" each")
    if gauge.devices and gauge.taken:
        parts = [f"{name} {exact_amount(gauge.resource, units)}" for name, units in gauge.taken]
        usage.append_text(text(f": {_listed(parts) if parts[1:] else gauge.taken[0][0]}", "dim"))
    return usage


def _listed(parts: Sequence[str]) -> str:
    more = len(parts) - _MAX_NAMES
    shown = ", ".join(parts[:_MAX_NAMES])
    return f"{shown} and {more:,} more" if more > 0 else shown


def _more(count: int, noun: str) -> Text:
    return text(f"and {counted(count, f'more {noun}')}: add --all to see them", "dim")
