"""Finds the work that is in a deadlock, or waits behind one.

It starts by taking everything that waits for stuck. Then it lets go of whatever could move if all
that is not stuck were to end, until nothing more can. What is left never moves.
"""

from collections.abc import Collection, Iterable

from roost.core.fit.resources import FreeResources, copies
from roost.core.model.spec import ClusterSpec
from roost.core.plan.caps import Headroom, empty_room, stays
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.plan.forecast import minimum_lots
from roost.core.plan.in_isolation import seats_alone
from roost.core.plan.problem import Origin, PlannedNodes, Problem, Request
from roost.core.state.awaited import awaited_by
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, BundleKey, Demand, Group, GroupAsk
from roost.core.state.job_limits import charge, times_allowed
from roost.core.state.nodes import InstanceState, Lease, NodeState


def half_placed(state: State) -> list[Group]:
    """Groups that have lost a bundle, and keep the others."""
    queues = (q for ask, q in state.queues.items() if isinstance(ask, GroupAsk) and ask.kept)
    groups = (state.groups.live[demand.id] for queue in queues for demand in queue)
    return sorted((g for g in groups if not g.is_letting_go), key=lambda group: group.rank)


class DeadlockDetector:
    """`asks` are the queues that may be stuck. The node types in `failing` cannot be launched."""

    def __init__(
        self, state: State, asks: Iterable[Ask | GroupAsk], failing: Collection[str] = ()
    ) -> None:
        self.state, self._failing = state, failing
        self.asks = set(asks)
        self.leases = {id: state.leases[id] for id, each in state.awaited.items() if each.untimed}
        self.groups: dict[str, Group] = {}
        self._half_placed = half_placed(state)
        while self.asks:
            self._settle_holders()
            if not (self.leases or self.groups):
                self.asks.clear()
            if not (free := self._that_could_run(self.asks)):
                break
            self.asks -= free

    def is_stuck(self, each: Demand | Lease) -> bool:
        if isinstance(each, Lease):
            return each.id in self.leases
        return each.queued is not None and each.queued.ask in self.asks

    def blockers(self, lease: Lease) -> list[Demand | Lease]:
        return [each for each in awaited_by(self.state, lease.id) if self.is_stuck(each)]

    def could_run(self, ask: Ask | GroupAsk, without: Collection[str] = ()) -> bool:
        """Once all has ended but the stuck holders. The groups in `without` have let go too."""
        return bool(self._that_could_run([ask], without))

    def _that_could_run(
        self, asks: Iterable[Ask | GroupAsk], without: Collection[str] = ()
    ) -> set[Ask | GroupAsk]:
        groups = [group for id, group in self.groups.items() if id not in without]
        found, outside = set[Ask | GroupAsk](), []
        for ask in asks:
            if isinstance(ask, Ask) and ask.bundle:
                found.update([ask] * self._could_run_inside(ask, ask.bundle))
            elif self.is_under_caps(ask, groups):
                outside.append(ask)
        return found | self._with_room(outside, groups, self.state.spec)

    def is_under_caps(self, ask: Ask | GroupAsk, groups: Iterable[Group]) -> bool:
        jobs = (job for id in ask.accounts if (job := self.state.jobs.live.get(id)))
        rooms = {job.id: FreeResources(dict(job.spec.max_resources), {}, {}) for job in jobs}
        if rooms:
            held = [(lease.accounts, lease.held) for lease in self.leases.values()]
            held += [(g.accounts, r.allocation.amounts) for g in groups for r in g.placed.values()]
            for accounts, amounts in held:
                charge({id: rooms[id] for id in accounts if id in rooms}, amounts)
        return times_allowed(rooms, ask) > 0

    def _settle_holders(self) -> None:
        # The youngest first, as children come after their parents.
        changed = True
        while changed:
            changed = False
            for id in sorted(self.leases, reverse=True):
                if not self.blockers(self.leases[id]):
                    del self.leases[id]
                    changed = True
        groups = self.state.groups.live
        inside = sorted({x.bundle.group_id for x in self.leases.values() if x.bundle})
        self.groups = {group.id: group for group in self._half_placed if self.is_stuck(group)}
        for group in (groups[id] for id in inside):
            if all(self.leases.keys() >= each.leases for each in group.placed.values()):
                self.groups[group.id] = group

    def _could_run_inside(self, ask: Ask, bundle: BundleKey) -> bool:
        group = self.state.groups.live[bundle.group_id]
        for position in group.named(bundle.position):
            if reservation := group.usable(position):
                room = reservation.room.copy()
                for id in reservation.leases - self.leases.keys():
                    self.state.leases[id].give_back(room)
                if copies(room, ask.place):
                    return True
            elif not self.is_stuck(group):
                return True
        return False

    def has_room(self, ask: Ask | GroupAsk, groups: Collection[Group], spec: ClusterSpec) -> bool:
        return bool(self._with_room([ask], groups, spec))

    def _with_room(
        self, asks: Iterable[Ask | GroupAsk], groups: Collection[Group], spec: ClusterSpec
    ) -> set[Ask | GroupAsk]:
        rooms, found = self._rooms(groups), set[Ask | GroupAsk]()
        by_nodes: dict[frozenset[str], list[Ask | GroupAsk]] = {}
        for ask in asks:
            named = {id for shape in ask.shapes for id in shape.named_nodes}
            if isinstance(ask, GroupAsk):
                named.update(ask.kept)
            elif any(self._fits_on(id, ask, rooms) for id in named):
                found.add(ask)
                continue
            by_nodes.setdefault(frozenset(named - rooms.keys()), []).append(ask)
        for ids, alike in by_nodes.items():
            found |= self._with_room_beside(alike, rooms, {*rooms, *ids}, spec)
        return found

    def _fits_on(self, node_id: str, ask: Ask, rooms: dict[str, FreeResources]) -> bool:
        node = self.state.nodes.live.get(node_id)
        if node is None or node.state is not NodeState.ALIVE:
            return False
        return copies(rooms.get(node_id, node.empty), ask.place) > 0

    def _with_room_beside(
        self,
        asks: list[Ask | GroupAsk],
        rooms: dict[str, FreeResources],
        needed: set[str],
        spec: ClusterSpec,
    ) -> set[Ask | GroupAsk]:
        """A worker that is not needed may make way for a launch, or stay.

        Staying is not the same as being launched again: stuck nodes may be past a lowered cap.
        """
        instances = self.state.instances.live.values()
        launchable = spec.types.keys() - self._failing
        staying = {
            instance.replica_id
            for instance in instances
            if instance.node_id in needed
            or (
                instance.state is InstanceState.RUNNING
                and instance.node_type.name not in launchable
            )
        }
        found = self._fitting_beside(asks, rooms, staying, spec)
        if rest := [ask for ask in asks if ask not in found]:
            all_stay = staying | {each.replica_id for each in instances if stays(self.state, each)}
            if all_stay != staying:
                found |= self._fitting_beside(rest, rooms, all_stay, spec)
        return found

    def _fitting_beside(
        self,
        asks: list[Ask | GroupAsk],
        rooms: dict[str, FreeResources],
        replicas: set[str],
        spec: ClusterSpec,
    ) -> set[Ask | GroupAsk]:
        """On the head, the nodes joined by hand, these replicas, and what may then be launched."""
        state, headroom, lots = self.state, Headroom(spec), []
        nodes = [node for node in state.nodes.live.values() if not node.info.instance_id]
        for host in (each for each in state.instances.live.values() if each.replica_id in replicas):
            name = host.node_type.name
            headroom.add(name, 1)
            if host.state is InstanceState.RUNNING:
                nodes.append(state.nodes.live[host.node_id])
            elif host.state is InstanceState.LAUNCHING and name not in self._failing:
                lots.append(
                    PlannedNodes(Origin.STARTING, name, empty_room(host.node_type), host.id)
                )
        lots += [
            PlannedNodes(
                Origin.RUNNING, node.info.node_type, rooms.get(node.id, node.empty), node.id
            )
            for node in nodes
            if node.state is NodeState.ALIVE
        ]
        node_types = [each for each in spec.node_types if each.name not in self._failing]
        lots += minimum_lots(headroom, node_types)
        wants, thrift = [Request(ask, 1) for ask in asks], DeviceNodeRule(state, spec, node_types)
        problem = Problem(lots, headroom.stock(node_types), wants, thrift=thrift)
        seats = zip(asks, seats_alone(problem), strict=True)
        return {ask for ask, (seated, gave_up) in seats if seated or gave_up}

    def _rooms(self, groups: Collection[Group]) -> dict[str, FreeResources]:
        """Of the nodes that have a stuck holder, with nothing else on them."""
        nodes, rooms = self.state.nodes.live, {}
        held = [
            (lease.node_id, lease.allocation._replace(amounts=lease.held))
            for lease in self.leases.values()
            if not lease.bundle
        ]
        held += [(r.node_id, r.allocation) for group in groups for r in group.placed.values()]
        for node_id, allocation in held:
            if node_id not in rooms:
                rooms[node_id] = nodes[node_id].empty.copy()
            rooms[node_id].take_what_is_free(allocation)
        return rooms
