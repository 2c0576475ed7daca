"""As host: the leases granted on this node, and the tasks that homes push to them."""

from roost import protocol as p
from roost.core.model.causes import cause_of
from roost.core.model.reasons import ReasonCode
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

_KINDS: dict[str, type[LocalLease]] = {"task": TaskLease, "actor": ActorLease, "job": JobLease}
_IN_FORCE = (notices.LEASE_STATE_GRANTED, notices.LEASE_STATE_RECALLED)


class Host:
    def __init__(self, site: HostParts) -> None:
        self._site = site
        self._leases: dict[int, LocalLease] = {}
        self._grants: dict[tuple[str, int], WorkerLease] = {}
        self._applied_sequence = 0
        self._eviction: Cause | None = None
        # Pushes under a lease that their home heard of first, by lease. Their references are held.
        self._early: dict[int, list[tuple[NodeRef, p.Push]]] = {}
        site.peers.handle(p.Push, self._on_push)
        site.peers.handle(p.Interrupt, self._on_interrupt)
        site.peers.answer(p.GetProgress, self._why)

    @property
    def is_busy(self) -> bool:
        """An idle actor or lease does not count."""
        return bool(self._early) or any(lease.is_busy for lease in self._leases.values())

    def evict(self, cause: Cause) -> None:
        """End all work as a crash would, with this as the cause, and start no more."""
        self._eviction = cause
        for lease in list(self._leases.values()):
            lease.evict(cause)

    def describe(self) -> list[HostedLease]:
        return [lease.describe() for lease in self._leases.values()]

    def on_lease(self, notice: notices.LeaseNotice) -> None:
        lease = self._leases.get(notice.id)
        if notice.state not in _IN_FORCE:
            if lease:
                lease.revoke(cause_of(notice), notice.state == notices.LEASE_STATE_ENDED)
            self._site.reporter.urgent()
        elif lease is None:
            lease = self._leases[notice.id] = _KINDS[notice.kind](self._site, notice, self._free)
            if isinstance(lease, WorkerLease):
                self._grants[lease.demand_id, lease.grant] = lease
            if self._eviction:
                lease.evict(self._eviction)

    def applied(self, sequence: int) -> None:
        self._applied_sequence = sequence
        for grant in [
            key for key, early in self._early.items() if early[0][1].sequence <= sequence
        ]:
            for home, push in self._early.pop(grant):
                self._on_push(home, push)
                self._site.home.objects.remove_refs(push.task.refs)

    def _free(self, lease_id: int) -> None:
        lease = self._leases.pop(lease_id)
        if isinstance(lease, WorkerLease):
            del self._grants[lease.demand_id, lease.grant]

    def _on_push(self, home: NodeRef, push: p.Push) -> None:
        lease = self._grants.get((push.demand, push.grant))
        if lease and not lease.exited:
            # Under a revoked lease it joins the tasks that are lost when the worker has gone.
            lease.run(home, push.task)
        elif push.sequence > self._applied_sequence:
            # The home heard of the grant before this host did. The push waits until the notices up
            # to its log sequence have been applied.
            self._site.home.objects.add_refs(push.task.refs)
            self._early.setdefault(push.grant, []).append((home, push))
        else:
            self._site.peers.send(
                home, p.GrantLost(push.demand, push.grant, [], "its lease has ended")
            )

    def _on_interrupt(self, home: NodeRef, interrupt: p.Interrupt) -> None:
        demand, grant, task_id = interrupt.demand, interrupt.grant, interrupt.cancel.id
        if lease := self._grants.get((demand, grant)):
            lease.interrupt(interrupt.cancel)
        # A new lease takes one task until that has proved short, so only that one can be early.
        elif (early := self._early.get(grant)) and early[0][1].task.id == task_id:
            self._site.home.objects.remove_refs(self._early.pop(grant)[0][1].task.refs)
            self._site.peers.send(home, p.TasksReturned(demand, grant, [task_id]))

    async def _why(self, question: p.GetProgress) -> p.GrantProgress:
        return p.GrantProgress(tuple(map(self._progress, question.grants)))

    def _progress(self, grant: tuple[str, int]) -> p.Progress:
        lease = self._grants.get(grant)
        if isinstance(lease, TaskLease):
            progress = lease.progress()
        elif isinstance(lease, ActorLease) and lease.limits and len(lease.visits) > 1:
            calls = (visit.task for visit in lease.visits.values())
            title = f"actor {lease.notice.actor.name or lease.notice.actor.class_name}"
            progress = queued_calls(title, calls, lease.limits, lease.status.awaited.paused)
        elif lease:
            progress = p.Progress()
        else:
            detail = f"node {p.id_of(self._site.peers.me)} has yet to hear of its lease"
            return p.Progress({p.ANY_GROUP: host_reason(ReasonCode.STARTING, detail)})
        if lease.status.HasField("awaited"):
            progress.blocked_lease = lease.notice.id
        return progress
