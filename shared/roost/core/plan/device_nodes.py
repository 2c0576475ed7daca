"""The rule that a cap alone is no reason to buy devices for work that uses none.

A node type is *plain* for some work if it has no kind of device that the work would leave unused.
Work that the plain types can run waits for them when they are at their caps. It still gets a type
with devices where that is the cheaper one, and it may use any such node that is there anyway.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

from roost.core.fit.group_search import Candidate, Placed, search
from roost.core.fit.resources import FreeResources, copies
from roost.core.model.shapes import Shape
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.states import NodeState
from roost.core.plan.caps import Headroom, empty_resources
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk


def wastes_devices(free: FreeResources, shapes: Sequence[Shape]) -> bool:
    """True if a node has a kind of device that none of the shapes asks for."""
    return any(not any(shape.amount(name) for shape in shapes) for name in free.devices)


class DeviceNodeRule:
    """Tells which node types some work can wait for. It is valid until the state next changes.

    `node_types` are those whose launches can be counted on, so work never waits for one that fails.
    """

    def __init__(self, state: State, spec: ClusterSpec, node_types: Iterable[NodeType]) -> None:
        self._state, self._spec = state, spec
        self._node_types = [each for each in node_types if spec.bounds[each.name].maximum]
        self._with_devices = [t for t in spec.node_types if empty_resources(t).devices]
        self._answers: dict[Ask | GroupAsk, frozenset[str]] = {}

    def waits_for(self, ask: Ask | GroupAsk) -> frozenset[str]:
        """Return the plain types that would fit the ask once other work had ended.

        The set is empty if the ask needs a type with devices, or no type has devices that it would
        waste.
        """
        if not self._with_devices:
            return frozenset()
        if ask not in self._answers:
            self._answers[ask] = self._plain_types(ask)
        return self._answers[ask]

    def avoids(self, ask: Ask | GroupAsk) -> set[str]:
        """Return the types that are not bought for the ask just because the plain ones are full."""
        if not self.waits_for(ask):
            return set()
        return {
            t.name for t in self._with_devices if wastes_devices(empty_resources(t), ask.shapes)
        }

    def _plain_types(self, ask: Ask | GroupAsk) -> frozenset[str]:
        """Return the types with no device that the ask would leave unused, if it can use them.

        The set is empty if no type has such a device, as there is then nothing to avoid.
        """
        shapes = list(set(ask.shapes))
        if not any(wastes_devices(empty_resources(each), shapes) for each in self._with_devices):
            return frozenset()
        plain = [
            each
            for each in self._node_types
            if not wastes_devices(free := empty_resources(each), shapes)
            and any(copies(free, shape) for shape in shapes)
        ]
        if isinstance(ask, Ask):
            plain = [each for each in plain if self._empty_cluster.may_launch(each.name)]
        elif plain and not self._group_fits(ask, plain):
            return frozenset()
        return frozenset(each.name for each in plain)

    def _group_fits(self, ask: GroupAsk, plain: list[NodeType]) -> bool:
        """True if the bundles fit an empty cluster that buys only `plain` beyond its minimums.

        A node that has some of the group's other bundles counts as full.
        """
        headroom, empty_nodes, kept = Headroom(self._spec), [], set(ask.kept)
        for node in self._state.nodes.live.values():
            if node.info.instance_id and node.id in kept:
                headroom.add(node.info.node_type, 1)
            elif not (node.info.instance_id or node.id in kept) and node.state is NodeState.ALIVE:
                empty_nodes.append(node.empty)
        for each in self._node_types:
            nodes = headroom.replicas_due(each.name) * each.hosts
            headroom.add(each.name, nodes)
            empty_nodes += [empty_resources(each)] * min(nodes, len(ask.bundles))
        budget = headroom.launch_budget(plain)
        found = search(ask.bundles, ask.strategy, [Candidate(free) for free in empty_nodes], budget)
        return isinstance(found, Placed)

    @cached_property
    def _empty_cluster(self) -> Headroom:
        return Headroom(self._spec)
