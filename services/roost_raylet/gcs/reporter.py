"""Sends a node's reports to the GCS, through Redis. They are also its heartbeat.

Any part of the raylet says when its state has changed. A report then goes out soon, and under load
one report covers many changes.
"""

import asyncio
from collections.abc import Callable
from typing import NoReturn

import structlog

from roost.internal.calls_pb2 import Call
from roost.internal.reports_pb2 import NodeReport, Report
from roost.store.cluster_store import ClusterStore
from roost.system.concurrency import wait_for_event
from roost.system.errors import Unavailable
from roost_raylet.background import Background

HEARTBEAT_S = 0.5
_COALESCE_S = 0.02
_URGENT_COALESCE_S = 0.001
_CUT_OFF_AFTER_S = 5.0
# A report lists every lease and backlog. With thousands, it is made less often.
_PAUSE_PER_COST = 10

log = structlog.get_logger()


class Reporter:
    """Decides when to report. `make_report` gives the node's whole state each time."""

    def __init__(
        self,
        cluster_store: ClusterStore,
        node_id: str,
        make_report: Callable[[], NodeReport],
        background: Background,
    ) -> None:
        self._cluster_store, self._node_id = cluster_store, node_id
        self._make_report = make_report
        self._now_s, self._cpu_s = background.now_s, background.cpu_s
        self._number = 0
        # The number of the report that first shows the newest task that wants a lease.
        self._backlog_report_number = 0
        self._changed = asyncio.Event()
        self._urgent = asyncio.Event()
        # Set once the next report to be made has been sent.
        self._next_sent = asyncio.Event()
        self._redis_away = False
        self._stored_at_s = self._now_s()

    @property
    def is_cut_off(self) -> bool:
        """True if no report has been stored for long, so the GCS knows nothing of new work here."""
        return self._now_s() - self._stored_at_s > _CUT_OFF_AFTER_S

    def changed(self) -> None:
        """Ask for a report soon. It waits a little, so that later changes go with it."""
        self._changed.set()

    def urgent(self) -> None:
        """Ask for a report at once, for a rare change that other work waits on."""
        self._changed.set()
        self._urgent.set()

    async def report_now(self) -> None:
        """Return once a report of the present state has been stored, or Redis has been missed."""
        self.urgent()
        await self._next_sent.wait()

    def order_after_backlogs(self, call: Call) -> Call:
        """Mark a call so that the GCS first reads of the tasks that want leases now.

        Reports go through Redis and calls go straight to the leader. Without this, a new actor or
        group could overtake the tasks that were submitted before it, and take their resources.
        """
        if self._backlog_report_number > self._number:
            self.urgent()
        call.after.node_id, call.after.number = self._node_id, self._backlog_report_number
        return call

    def backlog_grew(self) -> None:
        """Order later calls behind the next report, which shows a task that wants a lease."""
        self._backlog_report_number = self._number + 1

    async def run(self) -> NoReturn:
        """Send reports for ever: soon after each change, and otherwise as a heartbeat."""
        while True:
            self._changed.clear()
            self._urgent.clear()
            began_s = self._cpu_s()
            sent, self._next_sent = self._next_sent, asyncio.Event()
            report = self._make_report()
            pause_s = min(_PAUSE_PER_COST * (self._cpu_s() - began_s), HEARTBEAT_S)
            await self.send(report)
            sent.set()
            await asyncio.sleep(max(pause_s, _URGENT_COALESCE_S))
            await wait_for_event(self._urgent, _COALESCE_S)
            await wait_for_event(self._changed, HEARTBEAT_S - _COALESCE_S)

    async def send(self, report: NodeReport) -> None:
        """Number a report and store it. If Redis is away it is dropped, as the next replaces it."""
        report.number = self._number = self._number + 1
        try:
            await self._cluster_store.send_report(Report(node=report))
        except Unavailable as error:
            if not self._redis_away:
                log.warning("cannot report; running work goes on", error=str(error))
            self._redis_away = True
        else:
            self._redis_away, self._stored_at_s = False, self._now_s()
