"""Runs the GCS leader's loop: gather reports and calls, decide, append to the log, and then answer.

`roost.core.decide` makes every decision. This module gives it input and time, stores what it
decides in Redis, and renews the leadership. Besides turns it runs reviews, which bring the reasons
of waiting work up to date.
"""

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
from roost.internal.events_pb2 import Batch, Event
from roost.internal.reports_pb2 import Report
from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark, check_log_reaches
from roost.store.leadership import LEADERSHIP_MS, Leadership, renew_leadership
from roost.store.log import LOG_FORMAT, Log
from roost.store.log_errors import Fenced
from roost.system.clock import JUMP_MS, cluster_clock, wall_ms
from roost.system.concurrency import first_to_end
from roost_gcs.inbox import Inbox
from roost_gcs.jobs.uploads import UploadKeeper
from roost_gcs.log_copy import KeptBatch, LogCopy
from roost_gcs.memory.keeper import MemoryKeeper
from roost_gcs.metrics.counters import Counters
from roost_gcs.metrics.programs import ProgramMetrics
from roost_gcs.node_connections import NodeConnections
from roost_gcs.report_intake import ReportIntake
from roost_gcs.retention import Retention
from roost_gcs.roll_call import position_of
from roost_gcs.snapshotter import Snapshotter
from roost_gcs.waiting_calls import Caller, OpenCall, WaitingCalls

NOT_LEADING = "this GCS is not the leader"

TICK_S = 0.25
REVIEW_PAUSE_S = 0.02
# In a large cluster reviews come less often, so that they take at most a tenth of the time.
_PAUSE_PER_REVIEW_TIME = 9
# A review that fails counts as having taken this long, which spaces out the next ones.
_REVIEW_S_AFTER_FAULT = 1.0
# A low estimate of how many leases and actors one turn can end in a millisecond.
_RECORDS_ENDED_PER_MS = 50
# A new leader with nothing to append waits this long before it writes an empty batch. It hears each
# raylet's heartbeat meanwhile, which shows if Redis has lost the last batch.
_FIRST_BATCH_DELAY_MS = 700
# The events that also go to the service's own log. The rest are too many: WatchEvents has them all.
_LOGGED_EVENTS = (
    "node_joined",
    "node_died",
    "node_refused",
    "type_backed_off",
    "autoscaler_changed",
)

T = TypeVar("T")

log = structlog.get_logger()


class _ReadRequest(NamedTuple):
    """A function that the loop is to run on the state, and the future of its result."""

    read: Callable[[StateReader], Any]
    future: asyncio.Future[Any]


class _ReviewRequest:
    """An item that has the loop bring the reasons of waiting work up to date."""


_Item = Report | OpenCall | _ReviewRequest | _ReadRequest


class Leader:
    """One term of leadership, from winning the election until `run` ends.

    Only the loop changes the state, and others read it through `read`: while an append is under
    way, the state is ahead of the log.

    Appends and renewals go through `unbroken`, the connection on which the election was won. So a
    leader that wakes from a pause writes nothing to a Redis that has come back with its old epoch.
    """

    def __init__(
        self,
        store: ClusterStore,
        unbroken: ClusterStore,
        copy: LogCopy,
        leadership: Leadership,
        mark: HighWaterMark,
        retention: Retention,
    ) -> None:
        self._unbroken, self._log, self._copy = unbroken, Log(unbroken), copy
        self._leadership, self._high_water_mark = leadership, mark
        self._state = state = copy.state
        cluster_clock.advance_to(state.time_ms)
        # When this leader took over. It is None once a batch in the log has its epoch.
        self._took_over_ms: int | None = None
        if copy.position.epoch != leadership.epoch:
            self._took_over_ms = cluster_clock.now_ms()
        self._snapshotter = Snapshotter(Log(store), leadership.epoch, retention)
        self._memory = MemoryKeeper(
            store, state, leadership.epoch, retention.size_bytes, self._snapshotter.limit_history
        )
        self.uploads = UploadKeeper(
            store, state, leadership.epoch, self._memory.uploads_budget_bytes
        )
        self._log_bytes, self._date_ms = 0, state.date_ms
        self.counters = Counters(store, state, leadership.epoch)
        self.program_metrics = ProgramMetrics(store, leadership.epoch)
        self._inbox = Inbox[_Item]()
        self._intake = ReportIntake(store, state)
        self._waiting = WaitingCalls()
        self._connections = NodeConnections()
        self._tick_due: Tick | None = None
        self._review_due = asyncio.Event()
        self._last_review_took_s = 0.0
        self._last_wording_fault = ""
        self._decided = asyncio.Event()
        self._pending_futures: set[asyncio.Future[Any]] = set()
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, first_spec: ClusterSpec) -> None:
        """Lead until fenced, cancelled or cut off from Redis. An empty log gets `first_spec`."""
        try:
            if not self._state.sequence:
                first = Call(apply_spec=first_spec.to_proto())
                await self._append(decide(self._state, [first], cluster_clock.now_ms()))
            await self._memory.check()
            self._review_due.set()
            await first_to_end(
                self._loop(),
                self._read_reports(),
                self._tick(),
                self._schedule_reviews(),
                self.counters.run(),
                self.program_metrics.run(),
                self._memory.run(),
                self.uploads.run(),
            )
        finally:
            self._snapshotter.abandon()
            self.ended.set_result(None)
            for future in self._pending_futures:
                if not future.done():
                    future.set_exception(Refused(RefusalCode.UNAVAILABLE, NOT_LEADING))

    async def submit(self, caller: Caller, calls: Sequence[Call]) -> None:
        """Queue a raylet's calls, each once the report that it must follow has been read.

        It waits while the inbox or Redis is full, so cancel it when `ended` is done.
        """
        for call in calls:
            if call.identify_node:
                self._connections.stream_opened(caller, call.identify_node)
            if self._is_unread(call.after):
                await self._wait_for_report(call.after)
        await self._memory.wait_to_admit(calls)
        await self._inbox.put_calls(
            [OpenCall(call, caller) for call in calls if not call.identify_node]
        )

    def _is_unread(self, report: ReportId) -> bool:
        """True if this report, of a live node, has not been through a turn yet."""
        if not report.number or report.node_id not in self._state.nodes.live:
            return False
        heartbeat = self._state.leader_local.nodes.get(report.node_id)
        return heartbeat is None or heartbeat.number < report.number

    async def _wait_for_report(self, report: ReportId) -> None:
        """Wait until a report is read. It ends, as a silent node is declared dead."""
        while self._is_unread(report):
            self._decided.clear()
            await self._decided.wait()

    def forget(self, caller: Caller) -> None:
        """Drop the waiting calls of a caller whose stream has closed."""
        self._waiting.forget(caller)
        self._connections.stream_closed(caller)

    async def call(self, call: Call) -> Answer:
        """Decide one call that does not wait for anything, and return its answer or raise
        `Refused`.
        """
        self._memory.admit(call)
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()

        def resolve(answer: Answer) -> None:
            if not future.done():
                future.set_result(answer)

        answer = await self._enqueue_and_wait(OpenCall(call, Caller(resolve)), future)
        if answer.HasField("refusal"):
            raise Refused(answer.refusal.code, answer.refusal.message)
        return answer

    async def read(self, read: Callable[[StateReader], T]) -> T:
        """Run a function on the state between two turns, and return its result."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        return await self._enqueue_and_wait(_ReadRequest(read, future), future)

    async def _enqueue_and_wait(self, item: _Item, future: asyncio.Future[T]) -> T:
        """Queue an item and wait for its future.

        It starts no task unless the inbox is full, as under load each task would wait for a turn of
        its own.
        """
        if self.ended.done():
            raise Refused(RefusalCode.UNAVAILABLE, NOT_LEADING)
        self._pending_futures.add(future)
        try:
            if not self._inbox.offer([item]):
                await first_to_end(self._inbox.put([item]), asyncio.shield(self.ended))
            return await future
        finally:
            self._pending_futures.discard(future)
            future.cancel()

    async def _loop(self) -> NoReturn:
        """Take what has arrived, answer the reads, take a turn, and review or snapshot if due."""
        while True:
            calls, items = await self._inbox.take()
            calls += [item for item in items if isinstance(item, OpenCall)]
            reports = [item for item in items if isinstance(item, Report)]
            tick, self._tick_due = self._tick_due, None
            reports = await self._reports_on_log(reports)
            if self._memory.update_state():
                self._review_due.set()
            if reads := [item for item in items if isinstance(item, _ReadRequest)]:
                # Reads go before the turn, as the state already has all that any client was told.
                _run_reads(StateReader(self._state, cluster_clock.now_ms()), reads)
                await asyncio.sleep(0)
            sequence = self._state.sequence
            await self._take_turn(calls, reports, tick)
            if tick:
                await self._append_empty_batch_if_due()
            if any(isinstance(item, _ReviewRequest) for item in items):
                await self._review_now()
            # A lower budget for the history can make a snapshot due with no append.
            if self._state.sequence != sequence or (tick and self._log_bytes):
                await self._snapshotter.after_append(self._state, self._log_bytes)
            self._high_water_mark.advance_to(self._copy.position)

    async def _reports_on_log(self, reports: list[Report]) -> list[Report]:
        """Return the reports, less those of raylets that have applied a superseded batch.

        Such a raylet means other leases by the same numbers, and ends by itself. If one has applied
        a newer batch than this leader's last, Redis has lost data or another GCS leads, so this
        raises `Fenced`.
        """
        end, on_log = self._copy.position, []
        for report in reports:
            applied = position_of(report.node, end)
            if applied > end:
                await check_log_reaches(self._unbroken, applied)
                raise Fenced("a raylet has applied a batch that this GCS lacks")
            if not (report.node.applied_epoch and self._copy.supersedes(applied)):
                on_log.append(report)
        return on_log

    async def _take_turn(
        self, calls: list[OpenCall], reports: list[Report], tick: Tick | None
    ) -> None:
        """Decide on a turn's input, append the events, and answer the calls.

        If the core raises, the state is reloaded and the input is halved until the call at fault is
        found. That call is refused, as its raylet would otherwise repeat it to every new leader.
        """
        try:
            decision = self._decide(calls, reports, tick)
        except Exception:
            if not calls:
                raise
            log.exception("cannot decide a turn", calls=len(calls))
            await self._reload_state()
            if reports or tick:
                await self._take_turn([], reports, tick)
                await self._take_turn(calls, [], None)
            elif len(calls) > 1:
                half = len(calls) // 2
                await self._take_turn(calls[:half], [], None)
                await self._take_turn(calls[half:], [], None)
            else:
                calls[0].reply_fault()
            return
        self._decided.set()
        await self._append(decision)
        self._waiting.answer(StateReader(self._state, cluster_clock.now_ms()), calls, decision)

    async def _reload_state(self) -> None:
        """Undo a half-decided turn by folding the log again.

        The state object is updated in place, as the leader's other parts share it.
        """
        self._snapshotter.abandon()
        vars(self._state).update(vars(await self._copy.refolded()))
        self._memory.update_state()

    async def _append_empty_batch_if_due(self) -> None:
        """Append a batch with no events to record a new leader, or a jump of the wall clock.

        None is needed if an ordinary batch has recorded that already.
        """
        state, now_ms = self._state, cluster_clock.now_ms()
        if self._took_over_ms is None:
            jump_ms = cluster_clock.date_offset_ms() - state.clock_offset_ms
            is_due = abs(jump_ms) >= JUMP_MS and wall_ms() > state.date_ms
        else:
            is_due = now_ms >= self._took_over_ms + _FIRST_BATCH_DELAY_MS
        if is_due:
            open_batch(state, state.sequence + 1, self._took_over_ms or now_ms)
            await self._write_batch(Decision([], {}, set(), {}))

    def _decide(self, calls: list[OpenCall], reports: list[Report], tick: Tick | None) -> Decision:
        inputs: list[Input] = [each.call for each in calls]
        inputs += _newest_per_node(reports)
        if tick:
            inputs.append(tick)
        decision = decide(self._state, inputs, cluster_clock.now_ms())
        if decision.events or (tick and review_is_due(self._state, cluster_clock.now_ms())):
            self._review_due.set()
        return decision

    async def _review_now(self) -> None:
        """Review all that waits and append the result. A fault that changed nothing is logged."""
        started_s, sequence = time.monotonic(), self._state.sequence
        try:
            decision = review(self._state, cluster_clock.now_ms())
        except Exception:
            if self._state.sequence != sequence:
                raise
            # Every new leader would meet the same fault, and a lost reason must not stop all work.
            log.exception("cannot work out the reasons")
            self._last_review_took_s = _REVIEW_S_AFTER_FAULT
            return
        self._last_review_took_s = time.monotonic() - started_s
        await self._append(decision)
        self._waiting.answer(StateReader(self._state, cluster_clock.now_ms()), [], decision)

    async def _append(self, decision: Decision) -> None:
        if decision.wording_fault:
            self._log_wording_fault(decision.wording_fault)
        if decision.events:
            await self._write_batch(decision)

    def _log_wording_fault(self, fault: Exception) -> None:
        """Log a fault in making words, unless it repeats the last, as it can in every review."""
        if repr(fault) != self._last_wording_fault:
            self._last_wording_fault = repr(fault)
            log.error("cannot put a reason into words", exc_info=fault)

    async def _write_batch(self, decision: Decision) -> None:
        """Date the decision's events, and append them to the log with their notices."""
        date_ms = self._state.time_ms + cluster_clock.date_offset_ms()
        # The log's dates never go backwards, even if the wall clock does.
        self._date_ms = max(date_ms, self._date_ms)
        self._took_over_ms = None
        date_batch(self._state, self._date_ms)
        batch = Batch(
            format=LOG_FORMAT,
            sequence=self._state.sequence,
            epoch=self._leadership.epoch,
            time_ms=self._date_ms,
            clock_offset_ms=self._state.clock_offset_ms,
            events=decision.events,
        )
        started_s = time.monotonic()
        kept = self._copy.unconfirmed = KeptBatch.of(batch, batch.SerializeToString())
        self._log_bytes = await self._log.append(batch, decision.notices, decision.dead)
        self._copy.add(kept)
        self.counters.appended(decision.events, time.monotonic() - started_s)
        self._high_water_mark.advance_to(kept.position)
        for event in decision.events:
            if event.WhichOneof("kind") in _LOGGED_EVENTS:
                self._log_event(event, batch.sequence)

    def _log_event(self, event: Event, sequence: int) -> None:
        """Write an event to the service's own log. A fault in its words must not end the term."""
        try:
            described = describe(event)
        except Exception as fault:
            self._log_wording_fault(fault)
        else:
            log.info(described.description, subject=described.subject, sequence=sequence)

    async def _read_reports(self) -> None:
        async for reports in self._intake.reports():
            await self._inbox.put(reports)

    async def _tick(self) -> NoReturn:
        """Renew the leadership a few times a second, each time having the loop check deadlines."""
        # Ticks stop when Redis does, so that its outage is not taken for the nodes' silence.
        while await renew_leadership(
            self._unbroken,
            self._leadership,
            leadership_lifetime_ms(self._state),
            self._copy.position.sequence,
        ):
            # Ticks also stop while reports lie unread, as their nodes would look silent too.
            if not self._intake.is_behind:
                self._tick_due = Tick(self._connections.disconnected_nodes(self._state.nodes.live))
                self._inbox.wake()
            await asyncio.sleep(TICK_S)
        raise Fenced("another GCS has taken the lead, or Redis has lost data")

    async def _schedule_reviews(self) -> NoReturn:
        """Queue a review after one becomes due, with a pause that grows with its cost."""
        while True:
            await self._review_due.wait()
            await asyncio.sleep(
                max(REVIEW_PAUSE_S, self._last_review_took_s * _PAUSE_PER_REVIEW_TIME)
            )
            self._review_due.clear()
            await self._inbox.put([_ReviewRequest()])


def leadership_lifetime_ms(state: State) -> int:
    """Return how long the leader key must live to outlast the longest possible turn.

    That is one in which every lease ends or every node fills. If the key expired meanwhile, a
    standby would take over, meet the same turn, and lose its leadership too.
    """
    records = len(state.leases) + len(state.actors.live)
    return max(LEADERSHIP_MS, len(state.nodes.live) + records // _RECORDS_ENDED_PER_MS)


def _newest_per_node(reports: list[Report]) -> list[Report]:
    """Drop all but each node's newest report, which supersedes the earlier ones.

    A node reports its whole current status, and not changes to it. Only its sample of use is sent
    just once, and so is carried over.
    """
    nodes: dict[str, Report] = {}
    others = []
    for report in reports:
        if report.HasField("node"):
            if (earlier := nodes.get(report.node.info.id)) and not report.node.use:
                report.node.use = earlier.node.use
            nodes[report.node.info.id] = report
        else:
            others.append(report)
    return [*nodes.values(), *others]


def _run_reads(reader: StateReader, reads: list[_ReadRequest]) -> None:
    for read, future in reads:
        if not future.done():
            try:
                future.set_result(read(reader))
            except Exception as error:  # The asker handles the error, which must not stop the loop.
                future.set_exception(error)
