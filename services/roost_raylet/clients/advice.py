"""Decides when to tell a driver why its work waits, and when `fail_impossible` withdraws that work.

A backlog's home decides for the backlog, as only it sees the tasks' progress. A job's home decides
for the job's actors and groups, and a task's home for what its wait scan finds.
"""

import asyncio
import math
from typing import NoReturn

from roost import protocol as p
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.states import DemandKind
from roost.internal.calls_pb2 import Call, KillActor
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import ReasonNotice
from roost.internal.reports_pb2 import TaskWait
from roost.rpc.leader_client import LeaderClient
from roost.v1.status_pb2 import Waiting
from roost_raylet.background import Background
from roost_raylet.clients.drivers import NEW_WORK, Drivers
from roost_raylet.gcs.waits import ignore_refusal
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.backlogs import Backlogs
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.withdrawals import Withdrawals, impossible
from roost_raylet.links.peers import Peers
from roost_raylet.reasons.why import NO_DEMAND, WhyResolver, outage_reason, reason_of

SHOW_REASON_AFTER_S = 10.0
_WATCH_GCS_S = 2.0
_ALARMING = (Outlook.NEVER, Outlook.STUCK)


class WaitAdvisor:
    """Shows an alarming reason at once, and any other once the work has long stalled."""

    def __init__(
        self,
        peers: Peers,
        leader: LeaderClient,
        backlogs: Backlogs,
        why: WhyResolver,
        withdrawals: Withdrawals,
        background: Background,
        drivers: Drivers,
    ) -> None:
        self._peers = peers
        self._leader = leader
        self._backlogs = backlogs
        self._why = why
        self._withdrawals = withdrawals
        self._background = background
        self._drivers = drivers
        self._watches: dict[str, asyncio.Task[None]] = {}
        # By task and reason: when its driver is to be told, or infinity once it has been.
        self._due_s: dict[tuple[p.ObjectId, str], float] = {}

    def on_reason(self, notice: ReasonNotice) -> None:
        """Act on the GCS's notice that a demand's reasons have changed."""
        demand_id, backlog = notice.demand_id, self._backlogs.get(notice.demand_id)
        if not notice.waiting:
            if watch := self._watches.pop(demand_id, None):
                watch.cancel()
            return
        job = backlog.job if backlog else self._drivers.job(notice.job_id)
        if job is None or (backlog is None and notice.of_backlog):
            return
        never = next((entry for entry in notice.waiting if entry.outlook == Outlook.NEVER), None)
        if never and job.options.fail_impossible and self._withdraw(never, backlog):
            return
        for entry in notice.waiting:
            if entry.outlook in _ALARMING:
                self._show(job, entry)
        if demand_id not in self._watches:
            watch = self._background.spawn(self._show_when_stalled(demand_id, job, backlog))
            self._watches[demand_id] = watch

    def on_scan(self, waits: list[tuple[PendingTask, TaskWait]]) -> None:
        """Take the oldest task of each entry of a scan. A queue that moves has a new oldest."""
        now_s, earlier = asyncio.get_running_loop().time(), self._due_s
        self._due_s = {}
        for pending, wait in waits:
            stuck = wait.reason.outlook == Outlook.STUCK
            if wait.input or not (stuck or wait.reason.code == ReasonCode.BEHIND_CALL):
                continue
            key = pending.task.id, wait.reason.code
            due_s = earlier.get(key, now_s if stuck else now_s + SHOW_REASON_AFTER_S)
            self._due_s[key] = math.inf if due_s <= now_s else due_s
            if due_s <= now_s and pending.job.home:
                self._background.spawn(self._show_task_reason(pending.job, wait))

    async def watch_gcs(self) -> NoReturn:
        """Tell this node's drivers when the GCS is away, since it then sends no reasons itself."""
        while True:
            await asyncio.sleep(_WATCH_GCS_S)
            if self._drivers.job_ids and await self._why.demand_reasons(NO_DEMAND) is None:
                reason = outage_reason(self._leader)
                for job_id in self._drivers.job_ids:
                    self._peers.send(self._peers.me, p.ShowReason(job_id, NEW_WORK, reason))

    def _withdraw(self, entry: Waiting, backlog: TaskBacklog | None) -> bool:
        """Fail or remove a demand that can never run. Return False if its kind is not withdrawn."""
        reason = reason_of(entry)
        if backlog:
            backlog.fail_waiting(impossible(reason))
            return True
        if entry.kind == DemandKind.ACTOR:
            cause = Cause(
                code=Cause.CAN_NEVER_RUN, reason_code=reason.reason, text=p.detail_and_fix(reason)
            )
            call = Call(kill_actor=KillActor(id=entry.id, cause=cause))
        elif entry.kind == DemandKind.GROUP:
            call = Call(remove_group=entry.id)
        else:
            return False
        self._withdrawals.record(entry.id, reason)
        self._leader.call(call).add_done_callback(ignore_refusal)
        return True

    async def _show_when_stalled(
        self, demand_id: str, job: p.JobInfo, backlog: TaskBacklog | None
    ) -> None:
        """Show a demand's reasons once it has waited long with no progress."""
        loop, left_s = asyncio.get_running_loop(), SHOW_REASON_AFTER_S
        try:
            while left_s > 0:
                await asyncio.sleep(left_s)
                left_s = backlog.progress_s + SHOW_REASON_AFTER_S - loop.time() if backlog else 0
            # A notice is sent only when the reason changes, so its detail may be old.
            for entry in await self._why.demand_reasons(demand_id) or ():
                self._show(job, entry)
        finally:
            if self._watches.get(demand_id) is asyncio.current_task():
                del self._watches[demand_id]

    async def _show_task_reason(self, job: p.JobInfo, wait: TaskWait) -> None:
        if reason := await self._why.reason_for(wait):
            self._peers.send(job.home, p.ShowReason(job.id, f"task {wait.name}", reason))

    def _show(self, job: p.JobInfo, entry: Waiting) -> None:
        if job.home:
            name = entry.name or entry.id
            subject = name if entry.kind == DemandKind.REQUEST else f"{entry.kind} {name}"
            self._peers.send(job.home, p.ShowReason(job.id, subject, reason_of(entry)))
