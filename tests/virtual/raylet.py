"""The virtual raylet with slow processes, objects to hand over, and faults."""

from collections import deque

from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.simulation.raylet import VirtualRaylet
from roost.store.cluster_store import REPORT_FORMAT

PREEMPTION_GRACE_MS = 25_000


class Raylet(VirtualRaylet):
    """A raylet that acts only in `step`. Tests set its fields to cause faults."""

    def __init__(self, info):
        super().__init__(info)
        self.inbox = deque()
        self.now_ms = 0
        # How many objects it has. A drain hands over one in each step.
        self.objects = 0
        self.pinned = False
        self.preempted = False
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
                    self.finish_task(tasks, lease, now_ms)

    def timers_ms(self):
        """Return the times at which its report will change without any notice."""
        times = [*self.ready_ms.values(), *self.gone_ms.values()]
        times += [ends_ms for tasks in self.tasks.values() for ends_ms in tasks.running.values()]
        if self.drain and self.objects:
            times.append(self.now_ms + 1)
        return times if self.leave_ms is None else [*times, self.leave_ms]

    def report(self):
        whole = super().report()
        whole.format, report = REPORT_FORMAT, whole.node
        report.has_objects, report.pinned = self.objects > 0, self.pinned
        report.unreachable.extend(sorted(self.unreachable))
        if self.preempted:
            report.preempted_within_ms = PREEMPTION_GRACE_MS
        is_due = self.leave_ms is not None and self.leave_ms <= self.now_ms
        report.leaving = is_due and not self.objects
        return whole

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

    def _apply(self, notice, now_ms):
        super()._apply(notice, now_ms)
        if notice.node.id == self.info.id and notice.node.HasField("deadline_in_ms"):
            self.leave_ms = now_ms + notice.node.deadline_in_ms

    def _host(self, lease, live, now_ms):
        if live and lease.try_number:
            self.tries[lease.id] = lease.try_number
        if live and lease.id not in self.hosted:
            super()._host(lease, live, now_ms)
            self.grants[lease.id] = lease
            if lease.demand_id in self.crashing:
                self.hosted[lease.id] = reports.LEASE_PHASE_EXITED
            else:
                self._prepare(lease, now_ms)
        elif not live and lease.id in self.hosted:
            self.gone_ms.setdefault(lease.id, now_ms + self.exit_ms)

    def _prepare(self, lease, now_ms):
        """Start to build the lease's environment, which here is just its build time in seconds."""
        if setup_s := lease.environment or lease.actor.payload:
            self.ready_ms[lease.id] = now_ms + int(setup_s) * 1000
