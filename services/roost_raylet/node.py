"""One node: a raylet's life from joining the cluster until it leaves or is declared dead.

It builds the raylet's parts, applies the GCS's notices to them, and gathers their state into
reports. A raylet that joins again does so as a new node, with a new id and new parts.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.labels import node_labels
from roost.core.model.quantities import CPU, ONE
from roost.core.model.states import NodeState
from roost.internal.calls_pb2 import Call
from roost.internal.notices_pb2 import NodeBatch, NodeNotice, Notice
from roost.internal.reports_pb2 import NodeReport
from roost.internal.types_pb2 import NodeInfo
from roost.rpc.leader_client import LeaderClient
from roost.store.actor_backups import ActorBackupStore
from roost.store.cluster_store import ClusterStore
from roost.system.concurrency import first_to_end
from roost_raylet.background import Background
from roost_raylet.clients.advice import WaitAdvisor
from roost_raylet.clients.client import HomeParts
from roost_raylet.clients.drivers import Drivers
from roost_raylet.clients.kv import KvStore
from roost_raylet.clients.object_questions import ObjectQuestions
from roost_raylet.gcs.callbacks import GcsCallbacks
from roost_raylet.gcs.metrics_sender import MetricsSender
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.gcs.waits import GcsWaits
from roost_raylet.home.actor_calls import ActorCalls
from roost_raylet.home.backlogs import Backlogs
from roost_raylet.home.creations import Creations
from roost_raylet.home.reconstruction import Reconstruction
from roost_raylet.home.tasks import Tasks
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.host.lease import HostParts
from roost_raylet.host.leases import Host
from roost_raylet.host.workers import WorkerPool
from roost_raylet.inspection.stacks import NodeStacks
from roost_raylet.inspection.use_meter import UseMeter
from roost_raylet.inspection.use_reports import UseReports
from roost_raylet.leaving.departure import Departure
from roost_raylet.leaving.handover import Handover
from roost_raylet.leaving.ownership_transfer import OwnershipTransfer
from roost_raylet.leaving.transfer_receiver import TransferReceiver
from roost_raylet.links.peers import Peers
from roost_raylet.links.reachability import until_reachable
from roost_raylet.logs.keeper import LogKeeper
from roost_raylet.machine.devices import NodeDevices
from roost_raylet.machine.memory import MemoryReader
from roost_raylet.objects.actor_backups import ActorBackups
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.freeing import Freeing
from roost_raylet.objects.lineage import Lineage
from roost_raylet.objects.losses import Losses
from roost_raylet.objects.owners import Owners
from roost_raylet.objects.small_values import SmallValues
from roost_raylet.objects.store import ObjectStore
from roost_raylet.objects.table import ObjectTable
from roost_raylet.processes.forks import ForkClient
from roost_raylet.reasons.locating import WaitLocator
from roost_raylet.reasons.wait_scan import WaitScanner
from roost_raylet.reasons.why import WhyResolver
from roost_raylet.reasons.worker_waits import WorkerWaits
from roost_raylet.routing import routing_table
from roost_raylet.surroundings import Surroundings
from roost_raylet.task_writer import TaskWriter, WriteBatch

_MIN_IDLE_WORKERS = 4
_LAST_REPORT_TIMEOUT_S = 1.0


@dataclass(frozen=True)
class MachineParts:
    """The parts of a raylet process that outlast a node id."""

    cluster_store: ClusterStore
    backup_store: ActorBackupStore
    write_task_batch: WriteBatch
    leader: LeaderClient
    forks: ForkClient
    logs: LogKeeper
    folder: Path
    token: str = field(repr=False)
    devices: NodeDevices
    store_cap_bytes: int
    # None on a simulated machine, which has no processes to measure.
    meter: UseMeter | None = None
    memory: MemoryReader = field(default_factory=MemoryReader)
    surroundings: Surroundings = field(default_factory=Surroundings)


class RayletNode:
    """All the state that a raylet has under one node id."""

    def __init__(self, info: NodeInfo, machine: MachineParts) -> None:
        self.info = info
        self.joined = False
        self._machine = machine
        self._applied_sequence = self._applied_epoch = 0
        # Why the GCS declared this node dead, once it has.
        self._death: str | None = None
        # The address of the other node, if a broken link between the two caused that death.
        self._cut_off_from = ""
        self._background = background = Background(machine.surroundings)
        self._reporter = reporter = Reporter(
            machine.cluster_store, info.id, self._make_report, background
        )
        me, leader = p.node_ref(info.id, info.address), machine.leader
        self.peers = peers = Peers(me, machine.token, leader, background)
        owners = Owners(peers, background)
        object_store = ObjectStore(machine.folder, machine.store_cap_bytes)
        self.blobs = blobs = Blobs(object_store, peers, owners, reporter, background)
        values = SmallValues(object_store, peers, background)
        lineage = Lineage(machine.store_cap_bytes)
        objects = ObjectTable(peers, blobs.tracker, values, background, lineage, owners)
        tasks, withdrawals = Tasks(peers, objects, background), Withdrawals(peers)
        self._waits = waits = GcsWaits(leader)
        backlogs = Backlogs(peers, tasks, withdrawals, reporter)
        gcs = GcsCallbacks(leader, waits, background)
        calls = ActorCalls(peers, gcs, objects, tasks, withdrawals)
        actor_backups = ActorBackups(machine.backup_store, peers, waits, blobs, objects, background)
        creations = Creations(gcs, objects, actor_backups, withdrawals, reporter, background)
        losses = Losses(peers, objects, blobs.tracker)
        losses.watchers |= dict.fromkeys((backlogs.on_values_lost, creations.on_values_lost))
        blobs.tracker.on_lost = losses.on_blobs_lost
        freeing = Freeing(objects, losses, background)
        reruns = Reconstruction(
            peers, objects, freeing, tasks, creations, backlogs.submit, calls.submit
        )
        objects.on_missing = reruns.review_later
        locator = WaitLocator(peers, objects, creations, background)
        self.task_writer = TaskWriter(tasks, locator, machine.write_task_batch, background)
        why = WhyResolver(leader, locator, reporter)
        self._home = home = HomeParts(
            me,
            node_labels(info.labels, info.node_type, info.id, info.resources),
            leader,
            reporter,
            background,
            blobs,
            objects,
            losses,
            tasks,
            backlogs,
            calls,
            creations,
            actor_backups,
            why,
            WorkerWaits(peers, objects, reporter, background),
            ObjectQuestions(peers, objects, blobs, freeing),
            waits,
            KvStore(peers, leader, background, info.head),
            machine.cluster_store.cluster_id,
            MetricsSender(),
        )
        self.drivers = Drivers(home, peers, reporter, machine.logs, machine.token)
        self._advice = WaitAdvisor(
            peers, leader, backlogs, why, withdrawals, background, self.drivers
        )
        self._wait_scanner = WaitScanner(
            objects, tasks, creations, locator, self._advice.on_scan, reporter, background
        )
        max_idle = max(info.resources.get(CPU, 0) // ONE, _MIN_IDLE_WORKERS)
        self._workers = WorkerPool(
            home, peers, machine.forks, machine.logs, machine.memory, max_idle
        )
        self._host = Host(
            HostParts(
                home,
                peers,
                reporter,
                self._workers,
                machine.cluster_store,
                machine.token,
                machine.devices,
            )
        )
        self.stacks = NodeStacks(self._host, self.drivers)
        self._use = UseReports(self._host, self.drivers)
        self._transfer = OwnershipTransfer(
            peers,
            objects,
            blobs.tracker,
            creations,
            lambda: self.departure.is_staying_for_now(self._has_drivers()),
        )
        self._receiver = receiver = TransferReceiver(home, gcs, self._has_drivers, info.head)
        owners.listeners += [blobs, objects, receiver]
        owners.on_orphaned = receiver.on_orphaned
        self.departure = Departure(
            home, self._host, peers, machine.forks, reporter, self._start_handover
        )
        environments = self._workers.environments
        peers.set_routing(
            routing_table(
                peers, home, self._host, self.drivers, environments, receiver, locator, withdrawals
            )
        )

    async def run(self, on_joined: Callable[[], None], on_leaving: Callable[[], None]) -> str:
        """Serve until this node leaves or is declared dead. Return how it died, if it did."""
        self._background.spawn(self._home.metrics.run(self._machine.cluster_store, self.info.id))
        if meter := self._machine.meter:
            self._background.spawn(self._use.run(meter))
        try:
            await first_to_end(
                self._reporter.run(),
                self._follow(on_joined),
                self._advice.watch_gcs(),
                self._wait_scanner.run(),
                self.task_writer.run(on_stored=self._reporter.changed),
                *([self._home.actor_backups.sweep()] if self.info.head else []),
                self.departure.until_left(),
                # The GCS never answers this call. When its stream ends, the leader knows that this
                # raylet has crashed.
                self._machine.leader.call(Call(identify_node=self.info.id)),
            )
        finally:
            on_leaving()
            await self._stop()
        # An instance does not join again: its provider replaces it.
        if self._cut_off_from and not (self.info.instance_id or self.departure.is_final):
            await until_reachable(self.peers, self._cut_off_from)
        return self._death or ""

    async def _follow(self, on_joined: Callable[[], None]) -> None:
        """Apply the GCS's notices to this node, until one says that it is dead."""
        async for batch in self._machine.cluster_store.follow_node(self.info.id):
            was_joined = self.joined
            self._apply(batch)
            if self._death is not None:
                return
            if self.joined and not was_joined:
                on_joined()

    def _apply(self, batch: NodeBatch) -> None:
        """Apply the notices that one batch of the log has for this node."""
        ended = [notice.job_ended for notice in batch.notices if notice.HasField("job_ended")]
        # Drivers are dismissed first, so that each hears the cause and not what followed from it.
        for job in ended:
            cause = cause_words(job.cause)
            self.drivers.dismiss(job.id, f"this job has ended: {cause}")
            self._home.tasks.end_job(job.id, cause)
            self.task_writer.store_soon()
        for notice in batch.notices:
            self._apply_notice(notice, batch.sequence)
        # Workers are ended last, since the end of a job's leases has only now made them idle.
        for job in ended:
            self._workers.end_job(job.id)
        self._applied_sequence, self._applied_epoch = batch.sequence, batch.epoch
        self._host.on_applied(batch.sequence)

    def _apply_notice(self, notice: Notice, sequence: int) -> None:
        """Pass one notice to the part of the raylet that it concerns."""
        match notice.WhichOneof("kind"):
            case "node":
                self._on_node(notice.node)
            case "lease":
                if notice.lease.node_id == self.info.id:
                    self._host.on_lease(notice.lease)
                if notice.lease.home_id == self.info.id:
                    self._home.backlogs.on_lease(notice.lease, sequence)
            case "reason":
                self._advice.on_reason(notice.reason)
            case "backlog_refused":
                self._home.backlogs.on_refused(notice.backlog_refused)

    def _on_node(self, notice: NodeNotice) -> None:
        """Apply a change in the state of this node or of another."""
        if notice.id != self.info.id:
            if notice.state == NodeState.DEAD:
                self.peers.record_death(
                    p.node_ref(notice.id, notice.address), cause_words(notice.cause)
                )
        elif notice.state == NodeState.DEAD:
            self._death, self._cut_off_from = cause_words(notice.cause), notice.cut_off_from
        else:
            self.joined = True
            self.departure.on_notice(notice)
            self._home.tasks.records.is_leaving = notice.state == NodeState.DRAINING
            self.task_writer.store_soon()
            self._machine.logs.is_draining = notice.state == NodeState.DRAINING
            self._machine.logs.hurry()
            self._home.metrics.hurry()
            # A drain ends only when a report shows that it has been applied.
            self._reporter.urgent()

    def _has_drivers(self) -> bool:
        return bool(self.drivers.job_ids)

    def _start_handover(self) -> Handover:
        home = self._home
        return Handover(
            self._transfer, self.peers, home.blobs, home.objects, self._reporter, home.background
        )

    def _make_report(self) -> NodeReport:
        """Return the node's whole state, as the GCS needs it."""
        backlogs = list(self._home.backlogs)
        report = NodeReport(
            info=self.info,
            applied_sequence=self._applied_sequence,
            applied_epoch=self._applied_epoch,
            hosted=self._host.describe(),
            backlogs=[backlog.describe() for backlog in backlogs],
            kept_leases=[lease_id for backlog in backlogs for lease_id in backlog.leases],
            drivers=self.drivers.job_ids,
            drivers_away=self.drivers.away_job_ids,
            moved_from=self._receiver.creator_ids(),
            unreachable=sorted(map(p.id_of, self.peers.unreachable)),
        )
        self._wait_scanner.describe(report)
        self._use.describe(report)
        self.departure.describe(report)
        # A drain waits for records and metrics too, as the machine may end as soon as it is over.
        if self._home.tasks.records.is_leaving:
            report.has_objects |= self.task_writer.has_unstored or self._home.metrics.has_unsent
        return report

    async def _stop(self) -> None:
        """Dismiss the drivers, end the workers, send a last report, and delete the objects."""
        # Taken before the workers are ended, so that their exits are not reported as crashes.
        crashed = [lease for lease in self._host.describe() if lease.crashed]
        cause = cause_words(self.departure.cause) if self._death is None else self._death
        self.peers.stop()
        for job_id in self.drivers.job_ids:
            self.drivers.dismiss(
                job_id, f"the cluster's node at {self.info.address} is gone: {cause}"
            )
        await self._background.stop()
        self._waits.cancel_all()
        await self._machine.forks.end_children()
        self._workers.close()
        await self._machine.logs.flush()
        self._home.tasks.records.is_leaving = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_REPORT_TIMEOUT_S):
                await self.task_writer.store(asks_hosts=False)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_REPORT_TIMEOUT_S):
                await self._home.metrics.flush(self._machine.cluster_store, self.info.id)
        if self._death is None:
            last = NodeReport(info=self.info, leaving=True, hosted=crashed)
            self.departure.describe(last)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_REPORT_TIMEOUT_S):
                    await self._reporter.send(last)
        await asyncio.to_thread(self.blobs.object_store.clear)
