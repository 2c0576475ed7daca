"""Answer `GetCost`: who spent what in a stretch of the log, by the rules of `core.bill`.

The log is cut at its snapshots, and the bill between two of them is worked out once. So a poll
folds only what is new at either end of its window, and a trimmed log needs no new fold.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from roost.core.bill.meter import Meter
from roost.core.bill.spend import NOTHING, Bill, Spend
from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import counted, listed
from roost.history.log_source import LogSource, fold_until, resolve
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.v1.cost_pb2 import CostRow, GetCostRequest, GetCostResponse, IdleCost

MAX_ROWS = 10_000
# Each has a whole state. One follows the present, and the others the starts of viewers' windows.
_MAX_METERS = 4


class _Row(NamedTuple):
    """A row of the answer, with exact sums."""

    name: str
    kind: str
    spend: Spend
    id: str = ""
    idle: Spend | None = None


def _job_rows(bill: Bill) -> list[_Row]:
    return [_Row(each.name, each.kind, spend, each.id) for each, spend in bill.by_job().items()]


def _queue_rows(bill: Bill) -> list[_Row]:
    return [_Row(name, "queue", spend) for name, spend in bill.by_queue().items()]


def _type_rows(bill: Bill) -> list[_Row]:
    held, idle = bill.by_type(), bill.idle_by_type()
    return [
        _Row(name, "type", held.get(name, NOTHING), idle=idle.get(name, NOTHING))
        for name in held | idle
    ]


_ROWS = {"job": _job_rows, "queue": _queue_rows, "type": _type_rows}


class CostReader:
    """The bills of one log. It stays valid as that log grows and is trimmed."""

    def __init__(self) -> None:
        # By the dates of two snapshots in a row.
        self._bills: dict[tuple[int, int], Bill] = {}
        # Each with the date that it counts from. The least recently used comes first.
        self._meters: list[tuple[int, Meter]] = []

    def answer(
        self, source: LogSource, request: GetCostRequest, snapshots: Sequence[SnapshotInfo] = ()
    ) -> GetCostResponse:
        by = request.by or "job"
        if by not in _ROWS:
            choices = listed(list(_ROWS), last=" or ")
            raise InvalidInput(f"the cost can be by {choices}, and not by {by[:60]!r}")
        first_ms, last_ms = source.first_ms, source.last_ms
        asked_ms = resolve(source, request.since, first_ms), resolve(source, request.until, last_ms)
        if asked_ms[0] > asked_ms[1] and request.HasField("since") and request.HasField("until"):
            raise InvalidInput("the cost's since must not be after its until")
        since_ms, until_ms = (min(max(ms, first_ms), last_ms) for ms in asked_ms)
        self._drop_before(first_ms)
        cuts = {first_ms: 0} | {s.time_ms: s.sequence for s in snapshots if s.time_ms > first_ms}
        reply = _reply(self._between(source, cuts, since_ms, until_ms), by, request.limit)
        reply.since_ms, reply.until_ms, reply.kept_since_ms = since_ms, until_ms, first_ms
        reply.starts_before_history = asked_ms[0] < first_ms
        return reply

    def _drop_before(self, first_ms: int) -> None:
        self._bills = {dates: bill for dates, bill in self._bills.items() if dates[0] >= first_ms}
        self._meters = [each for each in self._meters if each[0] >= first_ms]

    def _between(
        self, source: LogSource, cuts: dict[int, int], since_ms: int, until_ms: int
    ) -> Bill:
        """Return the bill between two dates. `cuts` has the sequence of each snapshot, by date."""
        bill, dates = Bill(), sorted(date for date in cuts if date <= until_ms)
        for start_ms, end_ms in zip(dates, [*dates[1:], until_ms], strict=True):
            if end_ms <= max(since_ms, start_ms):
                continue
            if start_ms < since_ms:
                bill.add(self._meter_at(source, start_ms, since_ms).bill(since_ms), -1)
            if (part := self._bills.get((start_ms, end_ms))) is None:
                meter = self._meter_at(source, start_ms, end_ms)
                part = meter.bill(end_ms)
                # A snapshot may be newer than the last batch that the source has.
                if end_ms in cuts and meter.state.sequence >= cuts[end_ms]:
                    self._bills[start_ms, end_ms] = part
                    self._meters.pop()
            bill.add(part)
        return bill

    def _meter_at(self, source: LogSource, start_ms: int, date_ms: int) -> Meter:
        """Return a meter that counts from `start_ms`, and has folded up to `date_ms`."""
        meters = (meter for from_ms, meter in self._meters if from_ms == start_ms)
        if usable := [meter for meter in meters if meter.state.date_ms <= date_ms]:
            # It is out of the list during the fold, so that a fault halfway spoils nothing.
            meter = max(usable, key=lambda each: each.state.sequence)
            self._meters.remove((start_ms, meter))
        else:
            fold_until(source, state := source.start(start_ms), start_ms)
            meter = Meter(state, start_ms)
        for batch in source.batches(meter.state.sequence):
            if batch.time_ms > date_ms:
                break
            meter.apply(batch)
        self._meters = [*self._meters[1 - _MAX_METERS :], (start_ms, meter)]
        return meter


def _reply(bill: Bill, by: str, limit: int) -> GetCostResponse:
    total, idle = bill.total, bill.idle
    reply = GetCostResponse(
        by=by,
        total=total.cost,
        idle=idle.cost,
        total_gpu_hours=total.gpu_hours,
        idle_gpu_hours=idle.gpu_hours,
        total_node_hours=total.node_hours,
        idle_node_hours=idle.node_hours,
        unpriced_types=sorted({k.node_type for k, v in bill.lines.items() if v.unpriced_nodes}),
    )
    rows, limit = sorted(_ROWS[by](bill), key=_dearest_first), min(limit or MAX_ROWS, MAX_ROWS)
    if rest := rows[limit:]:
        spend = reduce(Spend.plus, (row.spend for row in rest))
        rest_idle = reduce(Spend.plus, (r.idle for r in rest if r.idle)) if rest[0].idle else None
        rows[limit:] = [_Row(f"({counted(len(rest), 'other')})", "rest", spend, idle=rest_idle)]
    for row in rows:
        its_idle = IdleCost(**_numbers(row.idle)) if row.idle else None
        reply.rows.append(
            CostRow(name=row.name, kind=row.kind, id=row.id, idle=its_idle, **_numbers(row.spend))
        )
    return reply


def _dearest_first(row: _Row) -> tuple[int, int, int, str, str]:
    spend = row.spend.plus(row.idle or NOTHING)
    return -spend.money, -spend.gpu_units, -spend.nodes, row.name, row.id


def _numbers(spend: Spend) -> dict[str, Any]:
    return {name: getattr(spend, name) for name in IdleCost.DESCRIPTOR.fields_by_name}
