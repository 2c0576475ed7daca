"""The page of `roost cost`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from roost.core.model.phrases import listed
from roost.history.clock import local_time
from roost.v1.cost_pb2 import CostRow, GetCostResponse, IdleCost
from roost_cli.output.display import Cell, duration, table, text

_NUMBERS = ("COST", "GPU-HOURS", "NODE-HOURS")
_NO_PRICE = "no price"


def page(cost: GetCostResponse) -> Iterator[RenderableType]:
    if cost.since_ms == cost.until_ms:
        yield text(f"No history covers that time. It is kept from {_date(cost.kept_since_ms)}.")
        return
    length = duration((cost.until_ms - cost.since_ms) / 1000)
    yield text(f"From {_date(cost.since_ms)} to {_date(cost.until_ms)} ({length}):")
    if cost.starts_before_history:
        yield text("That is later than you asked for, as no earlier history is kept.", "yellow")
    yield ""
    yield _table(cost)
    notes = []
    if cost.unpriced_types:
        names = listed(list(cost.unpriced_types))
        notes.append(f"No price is set for {names}, so the money leaves those nodes out.")
    if any(row.kind == "rest" for row in cost.rows):
        notes.append("Add --all to see the other rows.")
    if notes:
        yield ""
        yield from (text(note, "dim") for note in notes)


def _table(cost: GetCostResponse) -> Table:
    """Return the rows, and under them idle and the total."""
    is_by_type, is_by_job = cost.by == "type", cost.by == "job"

    def line(name: str, id: str, numbers: list[str], style: str = "") -> list[Cell]:
        return [text(cell, style) for cell in (name, *([id] if is_by_job else []), *numbers)]

    lines = []
    for row in cost.rows:
        id = row.kind if row.kind == "detached" else row.id
        numbers = _numbers(row)
        if row.idle.unpriced_node_hours and not (row.cost or row.idle.cost):
            numbers[0] = _NO_PRICE
        lines.append(line(row.name, id, numbers))
        if is_by_type:
            lines.append(line("  idle", "", _numbers(row.idle), "dim"))
    idle = [_money(cost.idle), _hours(cost.idle_gpu_hours), _hours(cost.idle_node_hours)]
    total = [_money(cost.total), _hours(cost.total_gpu_hours), _hours(cost.total_node_hours)]
    if cost.unpriced_types and not cost.total:
        idle[0] = total[0] = _NO_PRICE
    lines.append(line("All idle" if is_by_type else "Idle", "", idle))
    lines.append(line("Total", "", total, "bold"))
    headings = [cost.by.upper(), *(["ID"] if is_by_job else []), *_NUMBERS]
    grid = table(headings, lines, free=headings[:1])
    for column in grid.columns[-len(_NUMBERS) :]:
        column.justify = "right"
    return grid


def _numbers(row: CostRow | IdleCost) -> list[str]:
    money = _NO_PRICE if row.unpriced_node_hours and not row.cost else _money(row.cost)
    return [money, _hours(row.gpu_hours), _hours(row.node_hours)]


def _money(dollars: float) -> str:
    return "<$0.01" if 0 < dollars < 0.005 else f"${dollars:,.2f}"


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.005 else f"{hours:,.2f}"


def _date(time_ms: int) -> str:
    return f"{local_time(time_ms):%Y-%m-%d %H:%M:%S %Z}"
