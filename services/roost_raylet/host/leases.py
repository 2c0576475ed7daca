"""Keeps the leases that were granted on this node, and routes pushed tasks to them.

`node` feeds it the GCS's notices, and puts its leases in each report. Homes send it tasks and
cancellations, and ask it which of their tasks have begun. This is the per-task path.
"""

from collections.abc import Collection
from typing import NamedTuple

from roost import protocol as p
from roost.core.model.causes import cause_of
from roost.core.model.reasons import ReasonCode
from roost.core.model.states import DemandKind
from roost.internal import notices_pb2 as notices
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import HostedLease
from roost.protocol import NodeRef
from roost_raylet.host.actor_lease import ActorLease
from roost_raylet.host.job_lease import JobLease
from roost_raylet.host.lease import HostParts, LocalLease
from roost_raylet.host.task_lease import TaskLease
from roost_raylet.host.worker_lease import WorkerLease
from roost_raylet.reasons.call_queues import host_reason, queued_calls

_LEASE_CLASSES: dict[str, type[LocalLease]] = {
    DemandKind.TASK: TaskLease,
    DemandKind.ACTOR: ActorLease,
    DemandKind.JOB: JobLease,
}
_ACTIVE_STATES = (notices.LEASE_STATE_GRANTED, notices.LEASE_STATE_RECALLED)


class _EarlyPush(NamedTuple):
    """A push that arrived before the GCS's notice of its lease did."""

    home: NodeRef
    push: p.Push


class Host:
    """All the leases on this node, from their grant until they are freed."""

    def __init__(self, parts: HostParts) -> None:
        self._parts = parts
        self._leases: dict[int, LocalLease] = {}
        # The leases that run workers, by the demand id and grant number that a push names.
        self._grants: dict[tuple[str, int], WorkerLease] = {}
        self._applied_sequence = 0
        # Set once the node evicts its work. A lease that arrives later is evicted at once.
        self._eviction: Cause | None = None
        # Pushes that wait for their lease, by grant number. Their references are counted meanwhile.
        self._early_pushes: dict[int, list[_EarlyPush]] = {}

    @property
    def is_busy(self) -> bool:
        """True if any work is under way here. An idle actor or lease does not count."""
        return bool(self._early_pushes) or any(lease.is_busy for lease in self._leases.values())

    @property
    def leases(self) -> Collection[LocalLease]:
        return self._leases.values()

    @property
    def has_leases(self) -> bool:
        return bool(self._leases)

    @property
    def have_all_exited(self) -> bool:
        return all(lease.exited for lease in self._leases.values())

    def evict(self, cause: Cause) -> None:
        """End all work as a crash would, with this as the cause, and start no more."""
        self._eviction = cause
        for lease in list(self._leases.values()):
            lease.evict(cause)

    def describe(self) -> list[HostedLease]:
        """Return the entry of each lease for the next report."""
        for lease in self._leases.values():
            lease.status.pid = lease.pid
        return [lease.describe() for lease in self._leases.values()]

    def on_lease(self, notice: notices.LeaseNotice) -> None:
        """Start or revoke a lease, as the GCS's notice says."""
        lease = self._leases.get(notice.id)
        if notice.state not in _ACTIVE_STATES:
            if lease:
                lease.revoke(cause_of(notice), notice.state == notices.LEASE_STATE_ENDED)
            self._parts.reporter.urgent()
        elif lease is None:
            lease = _LEASE_CLASSES[notice.kind](self._parts, notice, self._free)
            self._leases[notice.id] = lease
            if isinstance(lease, WorkerLease):
                self._grants[lease.demand_id, lease.grant] = lease
            if self._eviction:
                lease.evict(self._eviction)
            elif notice.HasField("preemption"):
                lease.on_notice(notice)
        else:
            lease.on_notice(notice)

    def on_applied(self, sequence: int) -> None:
        """Note how far the log is applied, and deliver the pushes that waited for that."""
        self._applied_sequence = sequence
        due = [
            grant
            for grant, early in self._early_pushes.items()
            if early[0].push.sequence <= sequence
        ]
        for grant in due:
            for home, push in self._early_pushes.pop(grant):
                self.on_push(home, push)
                self._parts.home.objects.remove_refs(push.task.refs)

    def _free(self, lease_id: int) -> None:
        lease = self._leases.pop(lease_id)
        if isinstance(lease, WorkerLease):
            del self._grants[lease.demand_id, lease.grant]

    def on_push(self, home: NodeRef, push: p.Push) -> None:
        """Run a task, keep it until its grant is known, or say that the grant has ended."""
        lease = self._grants.get((push.demand, push.grant))
        if lease and not lease.exited:
            # Under a revoked lease, the task is reported lost when the worker has exited.
            lease.run(home, push.task)
        elif push.sequence > self._applied_sequence:
            # The home heard of the grant before this host did. The push waits until the notices up
            # to its log sequence have been applied.
            self._parts.home.objects.add_refs(push.task.refs)
            self._early_pushes.setdefault(push.grant, []).append(_EarlyPush(home, push))
        else:
            self._parts.peers.send(
                home, p.GrantLost(push.demand, push.grant, [], "its lease has ended")
            )

    def on_interrupt(self, home: NodeRef, interrupt: p.Interrupt) -> None:
        """Cancel a task that was pushed here, or give it back if its lease has yet to arrive."""
        demand, grant, task_id = interrupt.demand, interrupt.grant, interrupt.cancel.id
        if lease := self._grants.get((demand, grant)):
            lease.interrupt(interrupt.cancel)
            return
        # A new lease takes one task until that has proved short, so only that one can be early.
        early = self._early_pushes.get(grant)
        if early and early[0].push.task.id == task_id:
            del self._early_pushes[grant]
            self._parts.home.objects.remove_refs(early[0].push.task.refs)
            self._parts.peers.send(home, p.TasksReturned(demand, grant, [task_id]))

    async def answer_progress(self, question: p.GetProgress) -> p.GrantProgress:
        return p.GrantProgress(tuple(map(self._progress, question.grants)))

    def _progress(self, grant: tuple[str, int]) -> p.Progress:
        """Say which tasks under a grant have not begun, and why."""
        lease = self._grants.get(grant)
        if isinstance(lease, TaskLease):
            progress = lease.progress()
        elif isinstance(lease, ActorLease) and lease.limits and len(lease.unfinished) > 1:
            calls = (pushed.task for pushed in lease.unfinished.values())
            title = f"actor {lease.notice.actor.name or lease.notice.actor.class_name}"
            progress = queued_calls(title, calls, lease.limits, lease.status.awaited.paused)
        elif lease:
            progress = p.Progress()
        else:
            detail = f"node {p.id_of(self._parts.peers.me)} has yet to hear of its lease"
            return p.Progress({p.ANY_GROUP: host_reason(ReasonCode.STARTING, detail)})
        progress.pid = lease.worker.pid if lease.worker else 0
        if lease.status.HasField("awaited"):
            progress.blocked_lease = lease.notice.id
        return progress
