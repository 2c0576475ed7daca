"""Finds the work that is in a deadlock over resources, or waits behind one.

The search first assumes that everything which waits is stuck. Then it drops whatever could run if
all that is not stuck were to end, until it can drop no more. What is left never runs.
"""

from collections.abc import Collection, Iterable

from roost.core.fit.resources import FreeResources, copies
from roost.core.model.spec import ClusterSpec
from roost.core.model.states import InstanceState, NodeState
from roost.core.plan.caps import Headroom, empty_resources, stays
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.plan.forecast import nodes_for_minimums
from roost.core.plan.in_isolation import assign_in_isolation
from roost.core.plan.problem import Origin, PlannedNodes, Problem, Request
from roost.core.state.awaited import awaited_by
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, BundleKey, Demand, Group, GroupAsk
from roost.core.state.job_limits import charge, times_allowed, whole_caps
from roost.core.state.nodes import Lease
from roost.core.state.order import (
    rank,
)


def half_placed(state: State) -> list[Group]:
    """Return the groups that have lost a bundle and keep the others, the best rank first."""
    queues = (q for ask, q in state.queues.items() if isinstance(ask, GroupAsk) and ask.kept)
    groups = (state.groups.live[demand.id] for queue in queues for demand in queue)
    return sorted((g for g in groups if not g.has_ending_bundles), key=rank)


class DeadlockDetector:
    """Finds what is stuck, when it is made. Valid until the state next changes.

    It is given the asks that may be stuck, and the node types whose launches are `failing`. Then
    `asks` has those that are stuck, and `leases` and `groups` have the stuck holders of resources.
    """

    def __init__(
        self, state: State, asks: Iterable[Ask | GroupAsk], failing: Collection[str] = ()
    ) -> None:
        self.state, self._failing = state, failing
        self.asks = set(asks)
        self.leases = {id: state.leases[id] for id, each in state.awaited.items() if each.untimed}
        self.groups: dict[str, Group] = {}
        self._half_placed = half_placed(state)
        while self.asks:
            self._narrow_holders()
            if not (self.leases or self.groups):
                self.asks.clear()
            if not (runnable := self._that_could_run(self.asks)):
                break
            self.asks -= runnable

    def is_stuck(self, each: Demand | Lease) -> bool:
        if isinstance(each, Lease):
            return each.id in self.leases
        return each.queued is not None and each.queued.ask in self.asks

    def blockers(self, lease: Lease) -> list[Demand | Lease]:
        """Return the stuck demands and leases that a lease waits for."""
        return [each for each in awaited_by(self.state, lease.id) if self.is_stuck(each)]

    def could_run(self, ask: Ask | GroupAsk, without: Collection[str] = ()) -> bool:
        """True if the ask could run beside the stuck holders, less the groups in `without`."""
        return bool(self._that_could_run([ask], without))

    def _that_could_run(
        self, asks: Iterable[Ask | GroupAsk], without: Collection[str] = ()
    ) -> set[Ask | GroupAsk]:
        groups = [group for id, group in self.groups.items() if id not in without]
        found, outside = set[Ask | GroupAsk](), []
        for ask in asks:
            if isinstance(ask, Ask) and ask.bundle:
                if self._could_run_inside(ask, ask.bundle):
                    found.add(ask)
            elif self.is_under_caps(ask, groups):
                outside.append(ask)
        return found | self._fitting(outside, groups, self.state.spec)

    def is_under_caps(self, ask: Ask | GroupAsk, groups: Iterable[Group]) -> bool:
        """True if its caps allow the ask beside the stuck leases and these groups."""
        if left := whole_caps(self.state, ask.accounts):
            held = [(lease.accounts, lease.amounts_in_use) for lease in self.leases.values()]
            held += [(g.accounts, r.allocation.amounts) for g in groups for r in g.placed.values()]
            for accounts, amounts in held:
                charge({id: left[id] for id in accounts if id in left}, amounts)
        return times_allowed(left, ask) > 0

    def _narrow_holders(self) -> None:
        """Drop the leases that wait for nothing stuck, and find the groups that are stuck."""
        # Children are younger than their parents, so taking the youngest first saves passes.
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
        """True if the ask fits a bundle beside its stuck leases, or a bundle is yet to come."""
        group = self.state.groups.live[bundle.group_id]
        for position in group.named(bundle.position):
            if reservation := group.usable(position):
                free = reservation.resources.copy()
                for id in reservation.leases - self.leases.keys():
                    self.state.leases[id].give_back(free)
                if copies(free, ask.to_place):
                    return True
            elif not self.is_stuck(group):
                return True
        return False

    def would_fit(self, ask: Ask | GroupAsk, groups: Collection[Group], spec: ClusterSpec) -> bool:
        """True if under this spec some node has space for the ask beside the stuck holders."""
        return bool(self._fitting([ask], groups, spec))

    def _fitting(
        self, asks: Iterable[Ask | GroupAsk], groups: Collection[Group], spec: ClusterSpec
    ) -> set[Ask | GroupAsk]:
        """Return the asks that would fit beside the stuck leases and these groups alone."""
        free_by_node, found = self._free_by_node(groups), set[Ask | GroupAsk]()
        by_nodes: dict[frozenset[str], list[Ask | GroupAsk]] = {}
        for ask in asks:
            named = {id for shape in ask.shapes for id in shape.wanted_nodes}
            if isinstance(ask, GroupAsk):
                named.update(ask.kept)
            elif any(self._fits_on(id, ask, free_by_node) for id in named):
                found.add(ask)
                continue
            by_nodes.setdefault(frozenset(named - free_by_node.keys()), []).append(ask)
        for ids, same_nodes in by_nodes.items():
            found |= self._fitting_with_or_without_workers(
                same_nodes, free_by_node, {*free_by_node, *ids}, spec
            )
        return found

    def _fits_on(self, node_id: str, ask: Ask, free_by_node: dict[str, FreeResources]) -> bool:
        node = self.state.nodes.live.get(node_id)
        if node is None or node.state is not NodeState.ALIVE:
            return False
        return copies(free_by_node.get(node_id, node.empty), ask.to_place) > 0

    def _fitting_with_or_without_workers(
        self,
        asks: list[Ask | GroupAsk],
        free_by_node: dict[str, FreeResources],
        needed: set[str],
        spec: ClusterSpec,
    ) -> set[Ask | GroupAsk]:
        """Return the asks that fit if the workers that are not `needed` leave, or if they stay.

        A worker that leaves makes way for a launch. Yet staying is not the same as being launched
        again, as the nodes may be past a cap that was lowered.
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
                and stays(self.state, instance)
            )
        }
        found = self._fitting_beside(asks, free_by_node, staying, spec)
        if rest := [ask for ask in asks if ask not in found]:
            all_stay = staying | {each.replica_id for each in instances if stays(self.state, each)}
            if all_stay != staying:
                found |= self._fitting_beside(rest, free_by_node, all_stay, spec)
        return found

    def _fitting_beside(
        self,
        asks: list[Ask | GroupAsk],
        free_by_node: dict[str, FreeResources],
        replicas: set[str],
        spec: ClusterSpec,
    ) -> set[Ask | GroupAsk]:
        """Return the asks that fit the fixed nodes, these replicas, or what may then launch."""
        state, headroom, planned = self.state, Headroom(spec), []
        nodes = [node for node in state.nodes.live.values() if not node.info.instance_id]
        for host in (each for each in state.instances.live.values() if each.replica_id in replicas):
            name = host.node_type.name
            headroom.add(name, 1)
            if host.state is InstanceState.RUNNING:
                nodes.append(state.nodes.live[host.node_id])
            elif host.state is InstanceState.LAUNCHING and name not in self._failing:
                planned.append(
                    PlannedNodes(Origin.STARTING, name, empty_resources(host.node_type), host.id)
                )
        planned += [
            PlannedNodes(
                Origin.RUNNING, node.info.node_type, free_by_node.get(node.id, node.empty), node.id
            )
            for node in nodes
            if node.state is NodeState.ALIVE
        ]
        node_types = [each for each in spec.node_types if each.name not in self._failing]
        planned += nodes_for_minimums(headroom, node_types)
        requests, rule = [Request(ask, 1) for ask in asks], DeviceNodeRule(state, spec, node_types)
        problem = Problem(planned, headroom.launch_budget(node_types), requests, device_rule=rule)
        results = zip(asks, assign_in_isolation(problem), strict=True)
        return {ask for ask, (assigned, gave_up) in results if assigned or gave_up}

    def _free_by_node(self, groups: Collection[Group]) -> dict[str, FreeResources]:
        """Return what would be free on each node with a stuck holder, if all else ended."""
        nodes, free_by_node = self.state.nodes.live, {}
        held = [
            (lease.node_id, lease.allocation._replace(amounts=lease.amounts_in_use))
            for lease in self.leases.values()
            if not lease.bundle
        ]
        held += [(r.node_id, r.allocation) for group in groups for r in group.placed.values()]
        for node_id, allocation in held:
            if node_id not in free_by_node:
                free_by_node[node_id] = nodes[node_id].empty.copy()
            free_by_node[node_id].take_what_is_free(allocation)
        return free_by_node
