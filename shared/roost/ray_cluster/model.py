"""Builds a `State` from a reading of Ray: its nodes, groups, launches and running work.

It changes that state only by emitting events, as a GCS does, but nothing is logged. `waiting` then
adds the tasks and actors that wait.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import NamedTuple

from roost.core.fit.resources import FreeResources
from roost.core.fold.turn import Turn
from roost.core.model.causes import provider_says
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.shapes import ANY_BUNDLE, Shape, Strategy, check_bundles
from roost.core.model.spec import NO_FILE, ClusterSpec
from roost.core.model.states import DemandKind
from roost.core.state.cluster import State
from roost.core.state.demands import BundleKey
from roost.core.state.placement import device_shares
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event
from roost.internal.ray import wire_pb2 as ray
from roost.ray_cluster import requests
from roost.ray_cluster.node_types import type_of, with_what_runs
from roost.ray_cluster.occupancy import Occupancy, WorkerUse, occupancy
from roost.ray_cluster.reading import ACTOR_ALIVE, NODE_DEAD, NODE_DRAINING, RayReading
from roost.system.errors import ClusterError

# The id of the one job that owns all the work.
JOB = "ray"
# Ray's autoscaler runs this often, and does not back off.
_AUTOSCALER_PERIOD_MS = 5000
# A launch that failed longer ago than this is ignored.
_MAX_FAILURE_AGE_MS = 10 * 60_000
_MAX_DEAD_NODES = 100
_MAX_LAUNCHES = 10_000


class Unclaimed(NamedTuple):
    """Resources that a raylet has handed out, and that none of its workers holds."""

    node_id: str
    bundle: BundleKey | None
    free: FreeResources
    holder_id: str


class RayModel:
    """The state that one reading amounts to, and what had to be guessed or left out."""

    def __init__(self, reading: RayReading, spec: ClusterSpec | None) -> None:
        self.reading = reading
        self.nodes = {node.id.hex(): node for node in reading.live_nodes}
        self.head_id = self._find_head()
        self.mismatches: list[str] = []
        if spec is not None:
            workers = [node for id, node in self.nodes.items() if id != self.head_id]
            spec, self.mismatches = with_what_runs(spec, workers)
        self.state = State(knows_node_types=spec is not None)
        self.turn = Turn(self.state, reading.time_ms)
        # The nodes and bundles whose devices are shared out by a guess.
        self.guessed: set[tuple[str, BundleKey | None]] = set()
        self.unclaimed: list[Unclaimed] = []
        # By the id of running work: its kind, or "" if that is not known, and its name.
        self.holders: dict[str, tuple[str, str]] = {}
        # By group id: why it is not a valid group for Roost.
        self.unfit_groups: dict[str, str] = {}
        self._prefixes = Counter(id[:8] for id in self.nodes)
        self._running = {task.progress.worker_id: task for task in reading.running_tasks}
        self.turn.emit(Event(spec_applied=(spec or NO_FILE).to_proto()))
        self._add_dead_nodes()
        for id, node in self.nodes.items():
            self._add_node(id, node)
        self.turn.emit(Event(job_started=types.JobSpec(id=JOB, home_id=self.head_id)))
        self._add_groups_and_work()
        self._add_launches()

    def shape_of(self, request: ray.Request) -> Shape:
        return self.pinned(requests.wanted(request).shape)

    def pinned(self, shape: Shape) -> Shape:
        """Pin a shape that asks for a worker's own `node:` resource to that worker.

        Such a resource belongs to no node type, so the core must be told the node.
        """
        for name, _ in shape.amounts:
            if name.startswith(requests.NODE_RESOURCE) and not shape.named_nodes:
                ids = [id for id, node in self.nodes.items() if name in node.total]
                if any(self.state.nodes.live[id].info.instance_id for id in ids):
                    return shape.pinned_to(f"in({','.join(ids)})")
        return shape

    def node_title(self, id: str) -> str:
        node = self.state.nodes.live[id]
        return (
            node.title if node.info.head or node.info.instance_id else f"node {self.short_id(id)}"
        )

    def short_id(self, id: str) -> str:
        """Shorten a node's id. Ray's provider for tests numbers its nodes, so all start alike."""
        return id[:8] if self._prefixes[id[:8]] == 1 else f"{id[:4]}..{id[-4:]}"

    def _find_head(self) -> str:
        for id, node in self.nodes.items():
            raylet = self.reading.raylets.get(node.id)
            if (raylet and raylet.head) or "node:__internal_head__" in node.total:
                return id
        raise ClusterError("Ray's GCS answers, but its head node is not running")

    def _add_dead_nodes(self) -> None:
        dead = [node for node in self.reading.status.usage.nodes if node.condition == NODE_DEAD]
        for node in dead[-_MAX_DEAD_NODES:]:
            raylet, id = self.reading.raylets.get(node.id, ray.Raylet()), node.id.hex()
            info = types.NodeInfo(
                id=id, resources=requests.by_bundle(raylet.total)[None], labels={NODE_ID_LABEL: id}
            )
            cause = Cause(code=Cause.RAY_SAYS, text=raylet.death.message or "Ray gives no cause")
            self.turn.emit(Event(node_joined=info))
            self.turn.emit(Event(node_died=events.Ended(id=id, cause=cause)))

    def _add_node(self, id: str, node: ray.Node) -> None:
        """Add one of Ray's nodes to the state, with an instance if its type is in the file."""
        info = types.NodeInfo(
            id=id,
            head=id == self.head_id,
            node_type=type_of(node, self.state.spec),
            resources=requests.by_bundle(node.total)[None],
            labels={**node.labels, NODE_ID_LABEL: id},
        )
        if info.head:
            info.node_type = info.node_type or self.state.spec.head_type
        elif self._is_in_file(info.node_type):
            # On Kubernetes, the instance is the pod.
            name = self.short_id(id) if node.instance_id in ("", id) else node.instance_id
            is_taken = name in self.state.instances.live
            info.instance_id = self._launch(id if is_taken else name, info.node_type)
        self.turn.emit(Event(node_joined=info))
        if node.condition == NODE_DRAINING:
            cause = Cause(code=Cause.RAY_SAYS, text="Ray is draining it")
            drain = events.DrainStarted(id=id, cause=cause, requested=True)
            self.turn.emit(Event(drain_started=drain))

    def _is_in_file(self, node_type: str) -> bool:
        return self.state.knows_node_types and node_type in self.state.spec.types

    def _launch(self, id: str, node_type: str, launched_ms: int = 0) -> str:
        """Add an instance, and return its id. With no `launched_ms`, its age counts from now."""
        launched = events.InstanceLaunched(
            id=id, node_type=node_type, replica_id=id, launched_ms=launched_ms
        )
        self.turn.emit(Event(instance_launched=launched))
        return id

    def _add_groups_and_work(self) -> None:
        """Add Ray's groups to the state, and then the bundles and running work on each node."""
        placed: dict[str, dict[int, requests.Amounts]] = {}
        seen: set[BundleKey] = set()
        on_node: dict[str, list[BundleKey]] = {id: [] for id in self.nodes}
        for id, node in self.nodes.items():
            for key, amounts in requests.by_bundle(node.total).items():
                # A bundle that is moving can show on two nodes for a moment.
                if key and key.position != ANY_BUNDLE and key not in seen:
                    placed.setdefault(key.group_id, {})[key.position] = amounts
                    on_node[id].append(key)
                    seen.add(key)
        gangs = {requests.gang_details(g)[0]: g for g in self.reading.status.usage.gangs}
        known = self.reading.groups
        for id in sorted(placed | gangs, key=lambda id: known.get(id, ray.Group()).created_ms):
            try:
                self._add_group(id, placed.get(id, {}), gangs.get(id))
            except InvalidInput as error:
                self.unfit_groups[id] = str(error)
        occupancies = {id: self._occupancy_of(id, keys) for id, keys in on_node.items()}
        self._place_bundles(occupancies)
        for id, found in occupancies.items():
            self.guessed |= {(id, bundle) for bundle in found.guessed}
            for use in found.uses:
                self._add_running_work(id, use)

    def _add_group(
        self, id: str, placed: dict[int, requests.Amounts], gang: ray.Gang | None
    ) -> None:
        """Create a group from its placed bundles, by index, and from those that wait in `gang`."""
        shapes = {index: Shape.of(amounts) for index, amounts in placed.items()}
        free = (index for index in count() if index not in placed)
        unplaced = requests.bundles_of(gang) if gang else ()
        shapes |= {next(free): self.shape_of(bundle) for bundle in unplaced}
        if sorted(shapes) != list(range(len(shapes))):
            raise InvalidInput("Ray's status lacks some of its bundles")
        bundles = [shapes[index] for index in sorted(shapes)]
        check_bundles(bundles)
        group = types.GroupSpec(
            id=id,
            name=self.reading.groups.get(id, ray.Group()).name,
            bundles=[bundle.to_proto() for bundle in bundles],
            # Ray gives the strategy only of a group that waits, and only then does it matter.
            strategy=Strategy.parse(requests.gang_details(gang)[1]) if gang else Strategy.PACK,
        )
        self.turn.emit(Event(group_created=group))

    @cached_property
    def _only_groups_wait(self) -> bool:
        """True if nothing but groups waits, so that nothing is set aside for a worker to come.

        What looks set aside is then a group's failed try: Ray reserves some of its bundles and
        gives them back, again and again.
        """
        reading = self.reading
        asked = [each.request.amounts for each in reading.status.usage.requests]
        asked += [task.spec.amounts for task in reading.waiting_tasks]
        asked += [a.amounts for a in reading.actors.values() if a.state != ACTOR_ALIVE]
        outside = any(requests.plain_name(name)[1] is None for each in asked for name in each)
        all_is_known = not reading.unseen and not self.unfit_groups
        return bool(reading.status.usage.gangs) and not outside and all_is_known

    def _occupancy_of(self, node_id: str, keys: list[BundleKey]) -> Occupancy:
        """Work out who holds what on the node, which has these bundles."""
        node, groups = self.nodes[node_id], self.state.groups.live
        bundles = {
            key: groups[key.group_id].bundles[key.position]
            for key in keys
            if key.group_id in groups
        }
        return occupancy(node, bundles, self.reading.workers.get(node.id), self._only_groups_wait)

    def _place_bundles(self, occupancies: dict[str, Occupancy]) -> None:
        by_group: dict[str, list[events.BundlePlaced]] = {}
        for node_id, found in occupancies.items():
            for key, allocation in found.bundles.items():
                bundle = events.BundlePlaced(
                    index=key.position, node_id=node_id, devices=device_shares(allocation)
                )
                by_group.setdefault(key.group_id, []).append(bundle)
        for id, bundles in by_group.items():
            self.turn.emit(Event(group_placed=events.GroupPlaced(id=id, bundles=bundles)))

    def _add_running_work(self, node_id: str, use: WorkerUse) -> None:
        """Add a holder, with one lease of all that it uses."""
        lease_id, amounts = self.state.last_lease + 1, dict(use.allocation.amounts)
        id = f"holder/{lease_id}"
        self.holders[id] = self._kind_and_name(use.worker)
        holder = events.WorkObserved(
            id=id,
            title=" ".join(self.holders[id]).lstrip(),
            job_id=JOB,
            amounts=amounts,
            bundle=bundle_ref(use.bundle),
        )
        granted = events.LeaseGranted(
            id=lease_id,
            demand_id=holder.id,
            node_id=node_id,
            devices=device_shares(use.allocation),
            bundle=bundle_ref(use.bundle),
        )
        self.turn.emit(Event(work_observed=holder))
        self.turn.emit(Event(lease_granted=granted))
        if use.worker is None and self.nodes[node_id].id in self.reading.workers:
            free = FreeResources(amounts, {}, self.state.nodes.live[node_id].resources.labels)
            self.unclaimed.append(Unclaimed(node_id, use.bundle, free, holder.id))

    def _kind_and_name(self, worker: ray.Worker | None) -> tuple[str, str]:
        if worker and (actor := self.reading.actors.get(worker.actor_id)):
            return DemandKind.ACTOR, actor.name or actor.class_name
        if worker and (task := self._running.get(worker.id)):
            return DemandKind.TASK, task.spec.name
        return "", "unnamed work"

    def _add_launches(self) -> None:
        """Add the nodes that Ray is starting or has asked for, and its recent failures."""
        scaling, state = self.reading.status.scaling, self.state
        for instance in scaling.starting:
            if self._is_in_file(instance.node_type) and instance.id not in state.instances.live:
                self._launch(instance.id, instance.node_type)
                delayed = events.Ended(id=instance.id, cause=provider_says(instance.details))
                self.turn.emit(Event(instance_delayed=delayed))
        asked = (launch for launch in scaling.launches for _ in range(launch.count))
        for number, launch in zip(range(1, _MAX_LAUNCHES), asked, strict=False):
            if self._is_in_file(launch.node_type):
                id = f"{launch.node_type} (launch {number})"
                self._launch(id, launch.node_type, launch.asked_s * 1000)
        for failure in self.failures():
            if self._is_in_file(failure.node_type):
                backed_off = events.TypeBackedOff(
                    node_type=failure.node_type,
                    cause=provider_says(failure.error),
                    retry_at_ms=state.time_ms + _AUTOSCALER_PERIOD_MS,
                )
                self.turn.emit(Event(type_backed_off=backed_off))

    def failures(self) -> Iterator[ray.FailedLaunch]:
        """Yield the failed launches, oldest first, unless old or outdated by a later launch."""
        last_start_ms: Counter[str] = Counter()
        for node in self.nodes.values():
            started_ms = self.reading.raylets.get(node.id, ray.Raylet()).started_ms
            last_start_ms[node.node_type] = max(last_start_ms[node.node_type], started_ms)
        since_ms = self.reading.time_ms - _MAX_FAILURE_AGE_MS
        for failure in sorted(self.reading.status.scaling.failures, key=lambda f: f.failed_s):
            if failure.failed_s * 1000 >= max(since_ms, last_start_ms[failure.node_type]):
                yield failure


def bundle_ref(bundle: BundleKey | None) -> types.BundleRef | None:
    return types.BundleRef(group_id=bundle.group_id, index=bundle.position) if bundle else None
