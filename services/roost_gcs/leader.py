"""The leader's loop: gather reports and calls, decide, append, and only then answer."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import structlog

from roost.core.decide import Decision, Input, Tick, decide, review, review_is_due
from roost.core.fold import date_batch, open_batch
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.spec import ClusterSpec
from roost.core.state.cluster import State
from roost.core.views.answers import StateReader
from roost.core.views.descriptions import describe
from roost.internal.calls_pb2 import Answer, Call, ReportId
from roost.internal.events_pb2 import Batch
from roost.internal.reports_pb2 import Report
from roost.store.data_loss import HighWaterMark
from roost.store.leadership import LEADERSHIP_MS, Leadership, renew_leadership
from roost.store.log import LOG_FORMAT, Log
from roost.store.log_errors import Fenced
from roost.store.streams import ClusterStore
from roost.system.clock import JUMP_MS, cluster_clock, wall_ms
from roost.system.service import first_to_end
from roost_gcs.inbox import Inbox
from roost_gcs.metrics.counters import Counters
from roost_gcs.node_connections import NodeConnections
from roost_gcs.report_intake import ReportIntake
from roost_gcs.retention import Retention
from roost_gcs.snapshotter import Snapshotter
from roost_gcs.waiting_calls import Caller, OpenCall, WaitingCalls

NOT_LEADING = "this GCS is not the leader"

TICK_S = 0.25
REVIEW_PAUSE_S = 0.02
# In a large cluster reviews come less often, so that they take at most a tenth of the time.
_PAUSE_PER_REVIEW_TIME = 9
_REVIEW_S_AFTER_FAULT = 1.0
_RECORDS_ENDED_PER_MS = 50
# A new leader first hears each raylet's heartbeat, which shows if Redis has lost the last batch.
_WITNESSES_MS = 700
# The rest are too many for a service's own log; WatchEvents has them all.
_NOTABLE = ("node_joined", "node_died", "node_refused", "type_backed_off", "autoscaler_changed")

T = TypeVar("T")

log = structlog.get_logger()


class _Question(NamedTuple):
    read: Callable[[StateReader], Any]
    future: asyncio.Future[Any]


class _Review:
    """The reasons are due to be brought up to date."""


_Item = Report | OpenCall | _Review | _Question


class Leader:
    """Only the loop touches the state: while an append is under way, it is ahead of the log."""

    def __init__(
        self,
        store: ClusterStore,
        state: State,
        leadership: Leadership,
        mark: HighWaterMark,
        retention: Retention,
    ) -> None:
        self._store, self._state, self._leadership, self._mark = store, state, leadership, mark
        self._log = Log(store)
        cluster_clock.advance_to(state.time_ms)
        # When it took the lead, until the log shows that.
        self._took_over_ms: int | None = cluster_clock.now_ms()
        self._snapshots = Snapshotter(self._log, leadership.epoch, retention)
        self._log_bytes, self._date_ms = 0, state.date_ms
        self.counters = Counters(store, state, leadership.epoch)
        self._inbox = Inbox[_Item]()
        self._intake = ReportIntake(store, state)
        self._waiting = WaitingCalls()
        self._connections = NodeConnections()
        self._tick_due: Tick | None = None
        self._review_due = asyncio.Event()
        self._review_s = 0.0
        self._last_wording_fault = ""
        self._decided = asyncio.Event()
        self._owed: set[asyncio.Future[Any]] = set()
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, first_spec: ClusterSpec) -> None:
        try:
            if not self._state.sequence:
                first = Call(apply_spec=first_spec.to_proto())
                await self._append(decide(self._state, [first], cluster_clock.now_ms()))
            self._review_due.set()
            await first_to_end(
                self._loop(),
                self._read_reports(),
                self._tick(),
                self._pace_reviews(),
                self.counters.run(),
            )
        finally:
            self._snapshots.abandon()
            self.ended.set_result(None)
            for future in self._owed:
                if not future.done():
                    future.set_exception(Refused(RefusalCode.UNAVAILABLE, NOT_LEADING))

    async def submit(self, caller: Caller, calls: Sequence[Call]) -> None:
        """Waits for room, and for reports that go first. Cancel it when `ended` is done."""
        for call in calls:
            if call.attend:
                self._connections.arrived(caller, call.attend)
            if self._is_to_come(call.after):
                await self._wait_for(call.after)
        await self._inbox.put_calls([OpenCall(call, caller) for call in calls if not call.attend])

    def _is_to_come(self, report: ReportId) -> bool:
        if not report.number or report.node_id not in self._state.nodes.live:
            return False
        heard = self._state.leader_local.nodes.get(report.node_id)
        return heard is None or heard.number < report.number

    async def _wait_for(self, report: ReportId) -> None:
        """It ends, since a node that sends no report is declared dead."""
        while self._is_to_come(report):
            self._decided.clear()
            await self._decided.wait()

    def forget(self, caller: Caller) -> None:
        self._waiting.forget(caller)
        self._connections.left(caller)

    async def call(self, call: Call) -> Answer:
        """One call that does not wait. Raises `Refused`."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        caller = Caller(lambda answer: None if future.done() else future.set_result(answer))
        answer = await self._ask(OpenCall(call, caller), future)
        if answer.HasField("refusal"):
            raise Refused(answer.refusal.code, answer.refusal.message)
        return answer

    async def read(self, read: Callable[[StateReader], T]) -> T:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        return await self._ask(_Question(read, future), future)

    async def _ask(self, item: _Item, future: asyncio.Future[T]) -> T:
        """With no task in between, as each would wait for a turn of its own under load."""
        if self.ended.done():
            raise Refused(RefusalCode.UNAVAILABLE, NOT_LEADING)
        self._owed.add(future)
        try:
            if not self._inbox.offer([item]):
                await first_to_end(self._inbox.put([item]), asyncio.shield(self.ended))
            return await future
        finally:
            self._owed.discard(future)
            future.cancel()

    async def _loop(self) -> NoReturn:
        while True:
            calls, items = await self._inbox.take()
            calls += [item for item in items if isinstance(item, OpenCall)]
            reports = [item for item in items if isinstance(item, Report)]
            tick, self._tick_due = self._tick_due, None
            await self._check_nothing_is_lost(reports)
            if questions := [item for item in items if isinstance(item, _Question)]:
                # The state has all that anyone was told of, so they need not wait for this turn.
                _answer_questions(StateReader(self._state, cluster_clock.now_ms()), questions)
                await asyncio.sleep(0)
            sequence = self._state.sequence
            await self._take_turn(calls, reports, tick)
            if tick:
                await self._date_the_log()
            if any(isinstance(item, _Review) for item in items):
                await self._review_now()
            if self._state.sequence != sequence:
                await self._snapshots.after_append(self._state, self._log_bytes)
            self._mark.advance_to(self._state.sequence)

    async def _check_nothing_is_lost(self, reports: list[Report]) -> None:
        """A raylet that has applied a later batch shows it, even to a GCS that is new."""
        applied = max((report.node.applied_sequence for report in reports), default=0)
        # It may only show that another GCS has led since, so the log itself is asked.
        if applied > self._state.sequence:
            await self._mark.check(await self._log.end(), applied)
            raise Fenced("another GCS has added to the log")

    async def _take_turn(
        self, calls: list[OpenCall], reports: list[Report], tick: Tick | None
    ) -> None:
        """A call that the core fails on is refused. Its raylet would repeat it to every leader."""
        try:
            decision = self._decide(calls, reports, tick)
        except Exception:
            if not calls:
                raise
            log.exception("cannot decide a turn", calls=len(calls))
            await self._fold_again()
            if reports or tick:
                await self._take_turn([], reports, tick)
                await self._take_turn(calls, [], None)
            elif half := len(calls) // 2:
                await self._take_turn(calls[:half], [], None)
                await self._take_turn(calls[half:], [], None)
            else:
                calls[0].reply_fault()
            return
        self._decided.set()
        await self._append(decision)
        self._waiting.answer(StateReader(self._state, cluster_clock.now_ms()), calls, decision)

    async def _fold_again(self) -> None:
        """Undo half a turn. The state is changed in place, as the leader's other parts share it."""
        self._snapshots.abandon()
        stored = await self._log.start()
        await self._log.catch_up(stored)
        vars(self._state).update(vars(stored))

    async def _date_the_log(self) -> None:
        """Append a batch with no events, if no other has shown a new leader or a new date."""
        state, now_ms = self._state, cluster_clock.now_ms()
        if self._took_over_ms is None:
            jump_ms = cluster_clock.date_offset_ms() - state.clock_offset_ms
            is_due = abs(jump_ms) >= JUMP_MS and wall_ms() > state.date_ms
        else:
            is_due = now_ms >= self._took_over_ms + _WITNESSES_MS
        if is_due:
            open_batch(state, state.sequence + 1, self._took_over_ms or now_ms)
            await self._write_batch(Decision([], {}, set(), {}))

    def _decide(self, calls: list[OpenCall], reports: list[Report], tick: Tick | None) -> Decision:
        inputs: list[Input] = [each.call for each in calls]
        inputs += [*_latest(reports), *([tick] if tick else ())]
        decision = decide(self._state, inputs, cluster_clock.now_ms())
        if decision.events or (tick and review_is_due(self._state, cluster_clock.now_ms())):
            self._review_due.set()
        return decision

    async def _review_now(self) -> None:
        started, sequence = time.monotonic(), self._state.sequence
        try:
            decision = review(self._state, cluster_clock.now_ms())
        except Exception:
            if self._state.sequence != sequence:
                raise
            # Every new leader would meet the same fault, and a lost reason must not stop all work.
            log.exception("cannot work out the reasons")
            self._review_s = _REVIEW_S_AFTER_FAULT
            return
        self._review_s = time.monotonic() - started
        # The same fault can recur in every review, so a repeat is not logged.
        if (fault := decision.wording_fault) and repr(fault) != self._last_wording_fault:
            self._last_wording_fault = repr(fault)
            log.error("cannot put a reason into words", exc_info=fault)
        await self._append(decision)
        self._waiting.answer(StateReader(self._state, cluster_clock.now_ms()), [], decision)

    async def _append(self, decision: Decision) -> None:
        if decision.events:
            await self._write_batch(decision)

    async def _write_batch(self, decision: Decision) -> None:
        date_ms = self._state.time_ms + cluster_clock.date_offset_ms()
        # The log's dates never go backwards, even if the wall clock does.
        self._date_ms, self._took_over_ms = max(date_ms, self._date_ms), None
        date_batch(self._state, self._date_ms)
        batch = Batch(
            format=LOG_FORMAT,
            sequence=self._state.sequence,
            epoch=self._leadership.epoch,
            time_ms=self._date_ms,
            clock_offset_ms=self._state.clock_offset_ms,
            events=decision.events,
        )
        started = time.monotonic()
        self._log_bytes = await self._log.append(batch, decision.notices, decision.dead)
        self.counters.appended(decision.events, time.monotonic() - started)
        self._mark.advance_to(batch.sequence)
        for event in decision.events:
            if event.WhichOneof("kind") in _NOTABLE:
                described = describe(event)
                log.info(described.description, subject=described.subject, sequence=batch.sequence)

    async def _read_reports(self) -> None:
        async for reports in self._intake.reports():
            await self._inbox.put(reports)

    async def _tick(self) -> NoReturn:
        # Ticks stop when Redis does, so that its outage is not taken for the nodes' silence.
        while await renew_leadership(self._store, self._leadership, _lead_lifetime_ms(self._state)):
            # Nor are they silent while their reports lie unread.
            if not self._intake.is_behind:
                self._tick_due = Tick(self._connections.closed(self._state.nodes.live))
                self._inbox.wake()
            await asyncio.sleep(TICK_S)
        raise Fenced("another GCS has taken the lead, or Redis has lost data")

    async def _pace_reviews(self) -> NoReturn:
        while True:
            await self._review_due.wait()
            await asyncio.sleep(max(REVIEW_PAUSE_S, self._review_s * _PAUSE_PER_REVIEW_TIME))
            self._review_due.clear()
            await self._inbox.put([_Review()])


def _lead_lifetime_ms(state: State) -> int:
    """It outlasts the longest turn, in which every lease ends or every node fills.

    Otherwise a standby would take over, meet the same turn, and lose the lead in its turn.
    """
    records = len(state.leases) + len(state.actors.live)
    return max(LEADERSHIP_MS, len(state.nodes.live) + records // _RECORDS_ENDED_PER_MS)


def _latest(reports: list[Report]) -> list[Report]:
    """A node's report states levels, so its newest says all that the earlier ones do."""
    nodes, others = {}, []
    for report in reports:
        if report.HasField("node"):
            nodes[report.node.info.id] = report
        else:
            others.append(report)
    return [*nodes.values(), *others]


def _answer_questions(reader: StateReader, questions: list[_Question]) -> None:
    for read, future in questions:
        if not future.done():
            try:
                future.set_result(read(reader))
            except Exception as error:  # It is the asker's to handle, and must not stop the loop.
                future.set_exception(error)
