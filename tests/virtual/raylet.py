"""A raylet's side of the protocol, with tasks that are only durations."""

from collections import deque
from dataclasses import dataclass, field

from roost.core.explain.cause_words import cause_words
from roost.internal import notices_pb2 as notices
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.types_pb2 import TaskClass
from roost.store.cluster_store import REPORT_FORMAT

PREEMPTION_GRACE_MS = 25_000


@dataclass
class Tasks:
    """The unfinished tasks of one class, at their home."""

    name: str
    task_class: TaskClass
    takes_ms: int
    queued: int = 0
    # When each task was submitted. The last `queued` of them have not begun.
    submitted_us: list = field(default_factory=list)
    finished: int = 0
    refusal: str = ""
    # Lease id to when its task ends.
    running: dict = field(default_factory=dict)
    recalled: set = field(default_factory=set)

    def oldest_submitted_us(self):
        return self.submitted_us[-self.queued] if self.queued else None


class Raylet:
    """A raylet that reads notices and makes reports. Tests set its fields to cause faults."""

    def __init__(self, info):
        self.info = info
        self.inbox = deque()
        self.applied = 0
        self.number = 0
        self.now_ms = 0
        self.hosted = {}
        self.tasks = {}
        self.drivers = set()
        # How many objects it has. A drain hands over one in each step.
        self.objects = 0
        self.pinned = False
        self.preempted = False
        self.drain = None
        self.leave_ms = None
        # By lease id.
        self.awaited = {}
        self.ready_ms = {}
        self.grants = {}
        self.gone_ms = {}
        # By lease id: the number of the try whose command was run.
        self.tries = {}
        # By lease id: the exit code and cause of a command that has ended.
        self.exits = {}
        # How long the processes of a revoked lease take to exit.
        self.exit_ms = 0
        # It reports, but its notices are late.
        self.behind = False
        # It neither reads its notices nor reports.
        self.cut_off = False
        # The ids of the nodes that it cannot reach, though it reaches the GCS.
        self.unreachable = set()
        # The ids of the actors that crash as they start here.
        self.crashing = set()
        self.dead = False

    def step(self, now_ms):
        while self.inbox and not (self.cut_off or self.behind):
            self.read(self.inbox.popleft(), now_ms)
        for lease in [id for id, ready_ms in self.ready_ms.items() if ready_ms <= now_ms]:
            del self.ready_ms[lease]
        for lease in [id for id, gone_ms in self.gone_ms.items() if gone_ms <= now_ms]:
            del self.gone_ms[lease], self.hosted[lease]
        self.now_ms, was_ms = now_ms, self.now_ms
        if self.drain and self.objects and now_ms > was_ms:
            self.objects -= 1
        for tasks in self.tasks.values():
            for lease, ends_ms in list(tasks.running.items()):
                if ends_ms <= now_ms:
                    del tasks.running[lease]
                    tasks.finished += 1
                    if lease not in tasks.recalled and not tasks.task_class.preference.spread:
                        self._start_task(tasks, lease, now_ms)

    def read(self, batch, now_ms):
        for notice in batch.notices:
            self._apply(notice, now_ms)
        self.applied = batch.sequence

    def timers_ms(self):
        """Return the times at which its report will change without any notice."""
        times = [*self.ready_ms.values(), *self.gone_ms.values()]
        times += [ends_ms for tasks in self.tasks.values() for ends_ms in tasks.running.values()]
        if self.drain and self.objects:
            times.append(self.now_ms + 1)
        return times if self.leave_ms is None else [*times, self.leave_ms]

    def report(self):
        self.number += 1
        backlogs = [
            reports.Backlog(
                id=id,
                task_class=tasks.task_class,
                wanted=wanted,
                name=tasks.name,
                oldest_submitted_us=tasks.oldest_submitted_us(),
            )
            for id, tasks in self.tasks.items()
            if (wanted := tasks.queued + len(tasks.running))
        ]
        report = reports.NodeReport(
            info=self.info,
            number=self.number,
            applied_sequence=self.applied,
            backlogs=backlogs,
            kept_leases=[lease for tasks in self.tasks.values() for lease in tasks.running],
            drivers=sorted(self.drivers),
            has_objects=self.objects > 0,
            pinned=self.pinned,
            unreachable=sorted(self.unreachable),
            preempted_within_ms=PREEMPTION_GRACE_MS if self.preempted else None,
            leaving=self.leave_ms is not None and self.leave_ms <= self.now_ms and not self.objects,
        )
        self._add_hosted(report)
        return reports.Report(node=report, format=REPORT_FORMAT)

    def _add_hosted(self, report):
        report.hosted.extend(self._hosted(id, phase) for id, phase in self.hosted.items())

    def _hosted(self, id, phase):
        if id in self.exits:
            exit_code, cause = self.exits[id]
            phase = reports.LEASE_PHASE_EXITED
            return reports.HostedLease(id=id, phase=phase, exit_code=exit_code, cause=cause)
        if phase == reports.LEASE_PHASE_EXITED and self.grants[id].demand_id in self.crashing:
            cause = Cause(code=Cause.UNRECOGNISED, text="its worker was killed by SIGSEGV")
            return reports.HostedLease(id=id, phase=phase, cause=cause, crashed_early=True)
        if id in self.ready_ms:
            phase = reports.LEASE_PHASE_PREPARING
            return reports.HostedLease(id=id, phase=phase, step="installing: Building torch")
        return reports.HostedLease(id=id, phase=phase, awaited=self.awaited.get(id))

    def end_job(self, job_id):
        self.drivers.discard(job_id)
        self.tasks = {id: t for id, t in self.tasks.items() if t.task_class.job_id != job_id}

    def _apply(self, notice, now_ms):
        match notice.WhichOneof("kind"):
            case "node" if notice.node.id == self.info.id:
                self.dead = notice.node.state == "DEAD"
                self.drain = notice.node if notice.node.state == "DRAINING" else None
                if notice.node.HasField("deadline_in_ms"):
                    self.leave_ms = now_ms + notice.node.deadline_in_ms
            case "lease":
                self._lease(notice.lease, now_ms)
            case "job_ended":
                self.end_job(notice.job_ended.id)
            case "backlog_refused" if tasks := self.tasks.get(notice.backlog_refused.id):
                tasks.queued, tasks.running = 0, {}
                tasks.refusal = cause_words(notice.backlog_refused.cause)

    def _lease(self, lease, now_ms):
        live = lease.state in (notices.LEASE_STATE_GRANTED, notices.LEASE_STATE_RECALLED)
        if lease.node_id == self.info.id:
            if live and lease.try_number:
                self.tries[lease.id] = lease.try_number
            if live and lease.id not in self.hosted:
                self.hosted[lease.id], self.grants[lease.id] = reports.LEASE_PHASE_RUNNING, lease
                if lease.demand_id in self.crashing:
                    self.hosted[lease.id] = reports.LEASE_PHASE_EXITED
                else:
                    self._prepare(lease, now_ms)
            elif not live and lease.id in self.hosted:
                self.gone_ms.setdefault(lease.id, now_ms + self.exit_ms)
        tasks = self.tasks.get(lease.demand_id) if lease.home_id == self.info.id else None
        if tasks is None:
            return
        if lease.state == notices.LEASE_STATE_GRANTED:
            self._start_task(tasks, lease.id, now_ms)
        elif live:
            tasks.recalled.add(lease.id)
        elif tasks.running.pop(lease.id, None) is not None:
            tasks.queued += 1

    def _prepare(self, lease, now_ms):
        """Start to build the lease's environment, which here is just its build time in seconds."""
        if setup_s := lease.environment or lease.actor.payload:
            self.ready_ms[lease.id] = now_ms + int(setup_s) * 1000

    def _start_task(self, tasks, lease, now_ms):
        if tasks.queued:
            tasks.queued -= 1
            tasks.running[lease] = now_ms + tasks.takes_ms
