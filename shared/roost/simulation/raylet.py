"""A raylet's side of the protocol with the GCS, with tasks that are only durations."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from roost.core.explain.cause_words import cause_words
from roost.core.model.states import NodeState
from roost.internal import notices_pb2 as notices
from roost.internal import reports_pb2 as reports
from roost.internal.types_pb2 import NodeInfo, TaskClass

_LIVE = (notices.LEASE_STATE_GRANTED, notices.LEASE_STATE_RECALLED)


@dataclass
class VirtualTasks:
    """The unfinished tasks of one class, at their home."""

    name: str
    task_class: TaskClass
    takes_ms: int = 0
    queued: int = 0
    # When each task was submitted. The last `queued` of them have not begun.
    submitted_us: list[int] = field(default_factory=list)
    finished: int = 0
    # Why the GCS refused them, if it did.
    refusal: str = ""
    # By lease id: when its task ends.
    running: dict[int, int] = field(default_factory=dict)
    recalled: set[int] = field(default_factory=set)

    def oldest_submitted_us(self) -> int | None:
        return self.submitted_us[-self.queued] if self.queued else None


class VirtualRaylet:
    """A raylet that reads notices and makes reports. Its processes start and exit at once."""

    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.applied = 0
        self.number = 0
        # As host, by lease id.
        self.hosted: dict[int, reports.LeasePhase.ValueType] = {}
        # As home, by backlog id.
        self.tasks: dict[str, VirtualTasks] = {}
        self.drivers: set[str] = set()
        self.drain: notices.NodeNotice | None = None
        self.dead = False

    def read(self, batch: notices.NodeBatch, now_ms: int) -> None:
        for notice in batch.notices:
            self._apply(notice, now_ms)
        self.applied = batch.sequence

    def report(self) -> reports.Report:
        return self.report_on(self.tasks, sorted(self.drivers))

    def report_on(self, backlog_ids: Iterable[str], drivers: Iterable[str]) -> reports.Report:
        """Return a report that has all that is hosted here, and these backlogs and drivers."""
        self.number += 1
        whole = reports.Report()
        report = whole.node
        report.info.CopyFrom(self.info)
        report.number, report.applied_sequence = self.number, self.applied
        report.drivers.extend(drivers)
        for id in backlog_ids:
            tasks = self.tasks[id]
            if wanted := tasks.queued + len(tasks.running):
                report.backlogs.add(
                    id=id,
                    task_class=tasks.task_class,
                    wanted=wanted,
                    name=tasks.name,
                    oldest_submitted_us=tasks.oldest_submitted_us(),
                    streaming=bool(tasks.finished and tasks.queued),
                )
                report.kept_leases.extend(tasks.running)
        self._add_hosted(report)
        return whole

    def finish_task(self, tasks: VirtualTasks, lease_id: int, now_ms: int) -> None:
        """End the task under a lease, and start the next there unless the lease must go back."""
        del tasks.running[lease_id]
        tasks.finished += 1
        if lease_id not in tasks.recalled and not tasks.task_class.preference.spread:
            self._start_task(tasks, lease_id, now_ms)

    def end_job(self, job_id: str) -> None:
        self.drivers.discard(job_id)
        self.tasks = {id: t for id, t in self.tasks.items() if t.task_class.job_id != job_id}

    def _add_hosted(self, report: reports.NodeReport) -> None:
        for id, phase in self.hosted.items():
            report.hosted.add(id=id, phase=phase)

    def _apply(self, notice: notices.Notice, now_ms: int) -> None:
        match notice.WhichOneof("kind"):
            case "node" if notice.node.id == self.info.id:
                self.dead = notice.node.state == NodeState.DEAD
                self.drain = notice.node if notice.node.state == NodeState.DRAINING else None
            case "lease":
                self._lease(notice.lease, now_ms)
            case "job_ended":
                self.end_job(notice.job_ended.id)
            case "backlog_refused" if tasks := self.tasks.get(notice.backlog_refused.id):
                tasks.queued, tasks.running = 0, {}
                tasks.refusal = cause_words(notice.backlog_refused.cause)

    def _lease(self, lease: notices.LeaseNotice, now_ms: int) -> None:
        live = lease.state in _LIVE
        if lease.node_id == self.info.id:
            self._host(lease, live, now_ms)
        tasks = self.tasks.get(lease.demand_id) if lease.home_id == self.info.id else None
        if tasks is None:
            return
        if lease.state == notices.LEASE_STATE_GRANTED:
            self._start_task(tasks, lease.id, now_ms)
        elif live:
            tasks.recalled.add(lease.id)
        elif tasks.running.pop(lease.id, None) is not None:
            tasks.queued += 1

    def _host(self, lease: notices.LeaseNotice, live: bool, now_ms: int) -> None:
        """Start or end the process of a lease on this node."""
        if live:
            self.hosted.setdefault(lease.id, reports.LEASE_PHASE_RUNNING)
        else:
            self.hosted.pop(lease.id, None)

    def _start_task(self, tasks: VirtualTasks, lease_id: int, now_ms: int) -> None:
        if tasks.queued:
            tasks.queued -= 1
            tasks.running[lease_id] = now_ms + tasks.takes_ms
