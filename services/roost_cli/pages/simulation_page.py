"""The page of `roost simulate`: a picture over time, the waits, the bill, and what never ran."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from roost.config.cluster_config import ClusterConfig
from roost.core.bill.spend import NOTHING, Spend
from roost.core.model.phrases import counted
from roost.core.model.spec import DEFAULT_QUEUE
from roost.simulation.outcome import NeverRan, Outcome, Span, WaitSummary
from roost_cli.output.display import (
    MAX_ROWS,
    console,
    duration,
    in_order,
    labelled,
    price,
    reason_title,
    table,
    text,
)

_COLUMNS = 48
_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " .:-=+*%#"
_MAX_REASONS = 5
_MAX_TYPES = 6
_HOUR_MS = 3_600_000
_WAIT_HEADINGS = ("MEAN WAIT", "95% WITHIN", "LONGEST")


class SimulationPage:
    """The layout of one run. Unless `everything` is set, long lists are cut short."""

    def __init__(
        self, cluster: ClusterConfig, outcome: Outcome, real: Outcome | None, everything: bool
    ) -> None:
        self._cluster, self._outcome, self._real = cluster, outcome, real
        self._everything = everything
        self._max_rows = None if everything else MAX_ROWS

    def parts(self) -> Iterator[RenderableType]:
        outcome = self._outcome
        yield self._headline()
        if self._real:
            yield from ("", self._comparison(self._real))
        yield from ("", self._picture())
        if outcome.runs or outcome.never_ran:
            yield from self._waits()
        yield from self._queues()
        if outcome.bill.total != NOTHING:
            yield from self._bill()
        yield from self._never_ran()
        if notes := list(self._notes()):
            yield ""
            yield from (text(note, "dim") for note in notes)

    def _headline(self) -> Text:
        outcome = self._outcome
        started = outcome.waits().started
        summary = f" would start {started:,} of {started + _never(outcome):,} tasks and groups"
        summary += f" in {_time(outcome.end_ms)}"
        if outcome.bill.total.money:
            summary += f", and cost {_cost(outcome.bill.total)}"
        return Text.assemble("Cluster ", text(self._cluster.spec.name, "bold"), f"{summary}.")

    def _comparison(self, real: Outcome) -> Table:
        columns = [_figures(real), _figures(self._outcome)]
        names = columns[0] | columns[1]
        rows = ([name, *(column.get(name, "") for column in columns)] for name in names)
        return table(("", "REAL", "SIMULATED"), rows, free=("",))

    def _picture(self) -> Table:
        """Return a strip over time for the workers of each type, each resource, and what waits."""
        outcome, grid = self._outcome, Table.grid(padding=(0, 2))
        grid.add_column(overflow="fold")
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")

        def add_count(label: str, spans: Iterable[Span], style: str) -> None:
            if peak := _peak(spans := list(spans)):
                parts = [mean / peak for mean in outcome.means(spans, _COLUMNS)]
                grid.add_row(text(label), _strip(parts, style), text(f"up to {peak:,}"))

        by_type: dict[str, list[Span]] = {}
        # The head is the first node.
        for node in outcome.nodes[1:]:
            by_type.setdefault(node.node_type, []).append((node.joined_ms, node.left_ms, 1))
        if len(by_type) > _MAX_TYPES and not self._everything:
            by_type = {"all": [span for spans in by_type.values() for span in spans]}
        for name, spans in by_type.items():
            add_count(f"{name} nodes", spans, "green")
        use = outcome.use()
        for name in in_order(use)[: self._max_rows]:
            used, offered = (
                outcome.means(spans(name), _COLUMNS) for spans in (outcome.used, outcome.offered)
            )
            parts = [
                some / whole if whole else 0 for some, whole in zip(used, offered, strict=True)
            ]
            grid.add_row(text(f"{name} in use"), _strip(parts, "cyan"), text(f"{use[name]:.0%}"))
        add_count("waiting", outcome.waiting(), "yellow")
        grid.add_row("", text("0" + _time(outcome.end_ms).rjust(_COLUMNS - 1), "dim"), "")
        return grid

    def _waits(self) -> Iterator[RenderableType]:
        never: Counter[str] = Counter()
        for each in self._outcome.never_ran:
            never[each.demand] += each.times
        waits, stops = self._outcome.waits_by_demand(), self._outcome.preemptions()

        def row(name: str, summary: WaitSummary, never_ran: int) -> list[str]:
            times = _wait_cells(summary)
            if stops:
                times.append(f"{stops[name] if name in waits else stops.total():,}")
            return [name, f"{summary.started:,} of {summary.started + never_ran:,}", *times]

        worst_first = sorted(waits, key=lambda name: (-never[name], -waits[name].longest_ms))
        rows = [row(name, waits[name], never[name]) for name in worst_first[: self._max_rows]]
        hidden = len(waits) - len(rows)
        if hidden:
            rows.append(row("(all)", self._outcome.waits(), never.total()))
        headings = ("DEMAND", "STARTED", *_WAIT_HEADINGS, *(["GAVE WAY"] if stops else []))
        yield from ("", table(headings, rows, free=("DEMAND",)))
        yield from _more(hidden, "demand")

    def _queues(self) -> Iterator[RenderableType]:
        """Yield each queue's waits, with the real ones of the same jobs under them."""
        waits = self._outcome.waits_by_queue()
        if waits.keys() <= {DEFAULT_QUEUE}:
            return
        real = self._real.waits_by_queue() if self._real else {}
        names, rows = sorted(waits)[: self._max_rows], []
        for name in names:
            for label, summary in ((name, waits[name]), ("  real", real.get(name))):
                if summary:
                    rows.append([label, f"{summary.started:,}", *_wait_cells(summary)])
        yield from ("", table(("QUEUE", "STARTED", *_WAIT_HEADINGS), rows, free=("QUEUE",)))
        yield from _more(len(waits) - len(names), "queue")

    def _bill(self) -> Iterator[RenderableType]:
        bill = self._outcome.bill
        columns: dict[str, Callable[[Spend], str]] = {}
        if bill.total.money:
            columns["COST"] = _cost
        columns["NODE-HOURS"] = lambda spend: f"{spend.node_hours:,.2f}"
        if bill.total.gpu_units:
            columns["GPU-HOURS"] = lambda spend: f"{spend.gpu_hours:,.2f}"
        jobs = sorted(bill.by_job().items(), key=lambda pair: pair[1], reverse=True)
        shown = [(payer.name, spend) for payer, spend in jobs[: self._max_rows]]
        lines = [*shown, ("(idle)", bill.idle), ("(all)", bill.total)]
        rows = ([name, *(cell(spend) for cell in columns.values())] for name, spend in lines)
        yield from ("", table(("JOB", *columns), rows, free=("JOB",)))
        yield from _more(len(jobs) - len(shown), "job")

    def _never_ran(self) -> Iterator[RenderableType]:
        """Yield the reasons. If they must be cut short, each code is shown before any repeats."""
        never_ran = self._outcome.never_ran
        seen: Counter[str] = Counter()

        def turn_of(never: NeverRan) -> int:
            seen[never.reason.code] += 1
            return seen[never.reason.code]

        shown = sorted(never_ran, key=turn_of)[: None if self._everything else _MAX_REASONS]
        for never in shown:
            reason, fate = never.reason, "still waited at the end"
            if never.withdrawn_ms is not None:
                fate = f"gave up at {_time(never.withdrawn_ms)}"
            subject = f"{never.times:,} x ", text(never.demand, "bold"), f" {fate}"
            title = reason_title(reason.code, reason.outlook, *subject)
            yield from ("", labelled(title, {"why": reason.detail, "fix": reason.fix}))
        yield from _more(len(never_ran) - len(shown), "reason")

    def _notes(self) -> Iterator[str]:
        outcome, types = self._outcome, self._cluster.spec.types
        if any(types[node.node_type].price_micros is None for node in outcome.nodes[1:]):
            yield "For the whole bill, give every type a price with --prices FILE."
        launched = {node.node_type for node in outcome.nodes if node.joined_ms}
        if not self._real and launched.difference(self._cluster.launch_ms):
            yield "A node type with no launch_s is taken to start at once."
        if outcome.paced:
            yield "In a run this large, some plans and reviews were late or rough."


def _figures(outcome: Outcome) -> dict[str, str]:
    """Return the figures by which two runs are compared."""
    bill, waits, use = outcome.bill, outcome.waits(), outcome.use()
    figures = {"cost": _cost(bill.total), "of that, idle": _cost(bill.idle)}
    return (figures if bill.total.money else {}) | {
        "node-hours": f"{bill.total.node_hours:,.2f}",
        "started": f"{waits.started:,}",
        "never started": f"{_never(outcome):,}",
        "running at the end": f"{sum(r.end_ms is None and not r.bundle for r in outcome.runs):,}",
        "mean wait": _time(waits.mean_ms),
        "95% within": _time(waits.p95_ms),
        "longest wait": _time(waits.longest_ms),
        **{f"{name} in use": f"{use[name]:.0%}" for name in in_order(use)},
    }


def _wait_cells(summary: WaitSummary) -> list[str]:
    return [_time(ms) if summary.started else "" for ms in summary[1:]]


def _strip(parts: Sequence[float], style: str) -> Text:
    """Return a block for each part from 0 to 1. Only 0 is blank."""
    blocks = _ASCII_BLOCKS if console().options.ascii_only else _BLOCKS
    top = len(blocks) - 1
    return Text("".join(blocks[min(math.ceil(part * top), top)] for part in parts), style)


def _peak(spans: Iterable[Span]) -> int:
    """Return the most that some spans add up to at once."""
    changes: Counter[int] = Counter()
    for start_ms, end_ms, amount in spans:
        changes[start_ms] += amount
        if end_ms is not None:
            changes[end_ms] -= amount
    level = peak = 0
    for time_ms in sorted(changes):
        peak = max(peak, level := level + changes[time_ms])
    return peak


def _never(outcome: Outcome) -> int:
    return sum(each.times for each in outcome.never_ran)


def _cost(spend: Spend) -> str:
    return price(round(spend.cost, 2 if spend.cost >= 0.1 else 4))


def _time(time_ms: float) -> str:
    if time_ms >= 2 * _HOUR_MS:
        return f"{time_ms / _HOUR_MS:,.1f} h"
    return duration(time_ms / 1000) if time_ms else "0 s"


def _more(count: int, noun: str) -> Iterator[Text]:
    if count:
        yield text(f"and {counted(count, f'more {noun}')}: add --all to see them", "dim")
