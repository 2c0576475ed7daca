"""The base class of the leases that run on this node, and the parts of the node that they use.

A lease's `status` goes into the node's reports. The GCS frees its resources once it is missing from
them, so a lease stays until its processes are gone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import msgpack

from roost import protocol as p
from roost.core.model.quantities import to_numbers
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.store.cluster_store import ClusterStore
from roost_raylet.clients.client import HomeParts
from roost_raylet.environments.preparation import PreparedEnvironment
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.host.workers import WorkerPool
from roost_raylet.links.peers import Peers
from roost_raylet.machine.devices import NodeDevices

_LEASE_ENDED = Cause(code=Cause.LEASE_ENDED)
_CAUSE_BY_EXIT_KIND = {
    p.ExitKind.EXIT_ACTOR: Cause.CALLED_EXIT_ACTOR,
    p.ExitKind.SYS_EXIT: Cause.CALLED_SYS_EXIT,
    p.ExitKind.CONSTRUCTOR_RAISED: Cause.CONSTRUCTOR_RAISED,
    p.ExitKind.FOLDER_UNUSABLE: Cause.FOLDER_UNUSABLE,
    p.ExitKind.COMMAND_NOT_RUN: Cause.COMMAND_NOT_RUN,
}


def announced_cause(message: p.Exiting) -> Cause:
    """Return the cause that a process gave for its own exit."""
    code = _CAUSE_BY_EXIT_KIND[message.kind]
    return Cause(code=code, text=message.text, failed_ids=message.failed_ids)


@dataclass(frozen=True)
class HostParts:
    """The parts of a node that its leases use."""

    home: HomeParts
    peers: Peers
    reporter: Reporter
    workers: WorkerPool
    cluster_store: ClusterStore
    token: str = field(repr=False)
    devices: NodeDevices


class LocalLease:
    """A lease that was granted on this node. Subclasses start and stop its processes.

    It is in the node's reports until it is both revoked and exited, and then calls `on_freed`.
    """

    def __init__(
        self, host: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        self.host = host
        self.notice = notice
        self.status = reports.HostedLease(id=notice.id, phase=reports.LEASE_PHASE_RUNNING)
        # Why the GCS revoked the lease, once it has.
        self.revoked: Cause | None = None
        # Why this node ended the lease itself: at a drain's deadline, or as it gave way early.
        self.evicted: Cause | None = None
        # The cause of its last warning to give way. It is kept, as a worker may leave just as the
        # preemption is called off.
        self.warning: Cause | None = None
        self._ended_in_log = False
        self._on_freed = on_freed

    @property
    def exited(self) -> bool:
        return self.status.phase == reports.LEASE_PHASE_EXITED

    @property
    def pid(self) -> int:
        """The id of the lease's process, or 0 while it has none."""
        raise NotImplementedError

    @property
    def is_busy(self) -> bool:
        """True if the lease has work under way, which a drain waits for."""
        return not self.exited

    @property
    def stop_cause(self) -> Cause | None:
        """Why Roost is stopping the lease, or None if it is not."""
        return self.evicted or self.revoked

    def describe(self) -> reports.HostedLease:
        """Return the lease's entry for the next report."""
        return self.status

    def on_notice(self, notice: LeaseNotice) -> None:
        """Follow a notice of a lease that is not revoked, which may start or end a warning."""
        if notice.HasField("preemption"):
            self.warning = notice.preemption
        if self.warning and not (self.stop_cause or self.exited):
            self.warn(self.warning, notice.HasField("preemption"))

    def warn(self, cause: Cause, is_warned: bool) -> None:
        """Tell the lease's process whether it must give way. One with none gives way at once."""
        raise NotImplementedError

    def evict(self, cause: Cause) -> None:
        """End the lease as a crash would, so that its work runs again elsewhere."""
        if not (self.evicted or self.exited):
            self.evicted = cause
            self.stop()

    def revoke(self, cause: Cause | None, ended_in_log: bool = False) -> None:
        """Stop the lease because the GCS has revoked or ended it. The first cause is kept."""
        must_stop = self.revoked is None and not self.exited
        if self.revoked is None:
            self.revoked = cause or _LEASE_ENDED
        self._ended_in_log = ended_in_log
        if must_stop:
            self.stop()
        else:
            self._free_if_over()

    def stop(self) -> None:
        """Begin to stop the lease's processes. The subclass calls `end` when they are gone."""
        raise NotImplementedError

    def end(self, exit_code: int = 0, cause: Cause | None = None) -> None:
        """Record that the lease's processes are gone, and report that at once."""
        status = self.status
        status.phase, status.exit_code, status.step = reports.LEASE_PHASE_EXITED, exit_code, ""
        if cause is None:
            status.ClearField("cause")
        else:
            status.cause.CopyFrom(cause)
        self._free_if_over()
        self.host.reporter.urgent()

    def _free_if_over(self) -> None:
        """Leave the reports once the lease is revoked and its processes are gone.

        A kill, or the end of the job or group, may reach the GCS just ahead of a crash. So a crash
        is reported until the lease has ended in the log, and replaces the recorded cause.
        """
        if self.exited and self.revoked and (self._ended_in_log or not self.status.crashed):
            self._on_freed(self.notice.id)

    def start_message(self) -> p.StartLease:
        """Return the message that tells a worker which resources and devices this lease has."""
        devices: dict[str, list[int | str]] = {}
        for share in self.notice.devices:
            device = self.host.devices.id_of(share.resource, share.index)
            devices.setdefault(share.resource, []).append(device)
        resources = to_numbers(self.notice.amounts.items())
        return p.StartLease(resources, devices, self.notice.bundle.group_id)

    def device_variables(self) -> dict[str, str]:
        """Return the variables that limit a process to the lease's accelerators."""
        return self.host.devices.variables(self.start_message().devices)

    def job(self) -> p.JobInfo:
        """Return the job that the lease belongs to."""
        spec = self.notice.job
        home = p.node_ref(spec.home_id, spec.home_address) if spec.home_id else ""
        return p.JobInfo(
            spec.id, spec.namespace, home, msgpack.decode(spec.payload, type=p.JobOptions)
        )

    async def _prepare(
        self, job: p.JobInfo, environment: p.Environment | None
    ) -> PreparedEnvironment:
        """Prepare a runtime environment. The lease keeps its resources, and reports each step."""
        status, reporter = self.status, self.host.reporter
        earlier_phase = status.phase

        def on_step(step: str) -> None:
            # This coroutine's cancellation takes effect a moment after the lease's end, and a step
            # in between must not overwrite the exit.
            if not self.exited:
                status.phase, status.step = reports.LEASE_PHASE_PREPARING, step
                reporter.changed()

        prepared = await self.host.workers.environments.prepare(job, environment, on_step)
        status.phase, status.step = earlier_phase, ""
        reporter.urgent()
        return prepared
