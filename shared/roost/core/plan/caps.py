"""How many nodes may still be launched or removed, how fast, and what each type costs.

The planner plans within these limits, and the GCS checks the autoscaler's proposals against them.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from roost.core.fit.group_search import LaunchBudget, Supply
from roost.core.fit.resources import FreeResources
from roost.core.model.labels import node_labels
from roost.core.model.providers import PROVIDERS, ProviderTraits
from roost.core.model.quantities import BYTE_RESOURCES, CPU, DEVICE_RESOURCES, MEMORY, ONE
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.states import DemandKind, InstanceState, NodeState
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance
from roost.internal.causes_pb2 import Cause

MIN_PENDING_LAUNCHES = 5
_CPUS_PER_DEVICE = 1000
_BYTES_PER_CPU = 8 * 2**30


@dataclass
class Headroom:
    """The counts of workers by node type, and what the spec's minimums and caps leave of them.

    A worker that is leaving still fills a cap, so it is in `existing`. It meets no minimum, so it
    is not in `staying`.
    """

    spec: ClusterSpec
    existing: Counter[str] = field(default_factory=Counter)
    staying: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, state: State) -> Self:
        instances = state.instances.live.values()
        existing = Counter([instance.node_type.name for instance in instances])
        going = Counter([each.node_type.name for each in instances if not stays(state, each)])
        return cls(state.spec, existing, existing - going)

    def copy(self) -> "Headroom":
        return Headroom(self.spec, self.existing.copy(), self.staying.copy())

    def add(self, name: str, nodes: int) -> None:
        """Count nodes as launched, or with a negative number as gone."""
        self.existing[name] += nodes
        self.staying[name] += nodes

    def owed(self, name: str) -> int:
        """Return the nodes missing from a type's minimum. Space under the caps is kept for them."""
        return max(self.spec.bounds[name].minimum - self.staying[name], 0)

    def nodes_left(self) -> int:
        """Return what the cluster-wide cap leaves beyond the minimums. It can be negative."""
        return self.spec.max_workers - self.existing.total() - sum(map(self.owed, self.spec.types))

    def replicas_left(self, name: str) -> int:
        """Return what a type's own cap leaves beyond its minimum."""
        nodes = self.spec.bounds[name].maximum - self.existing[name] - self.owed(name)
        return max(nodes // self.spec.types[name].hosts, 0)

    def replicas_due(self, name: str) -> int:
        """Return how many replicas of a type's unmet minimum the caps let it launch now."""
        nodes = min(
            self.owed(name),
            self.spec.bounds[name].maximum - self.existing[name],
            self.spec.max_workers - self.existing.total(),
        )
        return max(nodes // self.spec.types[name].hosts, 0)

    def may_launch(self, name: str) -> bool:
        """True if the caps allow one more replica of a type, for its minimum or beyond it."""
        under_caps = (
            self.replicas_left(name) > 0 and self.nodes_left() >= self.spec.types[name].hosts
        )
        return under_caps or self.replicas_due(name) > 0

    def may_lose(self, name: str, nodes: int) -> bool:
        """True if a type would still meet its minimum without so many nodes."""
        return self.staying[name] - nodes >= self.spec.bounds[name].minimum

    def launch_budget(self, node_types: Iterable[NodeType]) -> LaunchBudget:
        """Return what may be launched of these types, smallest first to settle ties in price."""
        supplies = [
            Supply(
                node_type.name,
                empty_resources(node_type),
                self.replicas_left(node_type.name),
                node_type.hosts,
                node_cost(self.spec, node_type),
            )
            for node_type in sorted(node_types, key=size_of)
        ]
        return LaunchBudget(tuple(supplies), max(self.nodes_left(), 0))


@dataclass
class LaunchRateLimit:
    """Keeps pending launches to the larger of 5 and `upscaling_speed` times the running workers.

    Where the provider may start the minimum as a gang, the minimum is outside that count: no member
    of a gang starts until all are launched, so a gang that was slowed would never start.
    """

    limit: int
    pending: int
    # By type: the nodes of such a minimum that are yet to be launched.
    owed: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, state: State) -> Self:
        """Return the limit on pending launches that `upscaling_speed` sets, and its use.

        Under a provider with gangs, launches that make up a node type's minimum do not count.
        """
        count = Counter(instance.state for instance in state.instances.live.values())
        by_speed = state.spec.upscaling_speed * count[InstanceState.RUNNING] // ONE
        limit = max(MIN_PENDING_LAUNCHES, by_speed)
        if not PROVIDERS.get(state.spec.provider, ProviderTraits()).gangs:
            return cls(limit, count[InstanceState.LAUNCHING])
        owed = Counter({name: each.minimum for name, each in state.spec.bounds.items()})
        starting: Counter[str] = Counter()
        for instance in state.instances.live.values():
            if instance.state is InstanceState.LAUNCHING:
                starting[instance.node_type.name] += 1
            elif stays(state, instance):
                owed[instance.node_type.name] -= 1
        return cls(limit, (starting - +owed).total(), owed - starting)

    def allows(self, name: str, hosts: int) -> bool:
        """True if a replica of this type, with so many hosts, may be launched now."""
        # A replica larger than the limit would otherwise never start.
        return self.owed[name] > 0 or self.pending + hosts <= self.limit or not self.pending

    def add(self, name: str, hosts: int) -> None:
        """Count the launch of one replica."""
        if self.owed[name] > 0:
            self.owed[name] -= hosts
        else:
            self.pending += hosts


def stays(state: State, instance: Instance) -> bool:
    """True if an instance is starting, or runs a node that is not draining."""
    if instance.state is InstanceState.RUNNING:
        return state.nodes.live[instance.node_id].state is NodeState.ALIVE
    return instance.state is InstanceState.LAUNCHING


def makes_room_for_group(cause: Cause | None) -> bool:
    """True of a node or instance that leaves so that a guaranteed group can have its place."""
    if cause is None or cause.code != Cause.MAKES_ROOM_FOR_GUARANTEE:
        return False
    return cause.subject.kind == DemandKind.GROUP


def backed_off(state: State, name: str, now_ms: int) -> bool:
    """True if a node type may not be launched now, because its launches have failed."""
    return name in state.back_offs and now_ms < state.back_offs[name].retry_at_ms


def empty_resources(node_type: NodeType) -> FreeResources:
    """Return the resources of an empty node of a type. They are shared: copy before taking."""
    return _empty_resources(
        node_type.name, (*node_type.expected_resources.items(),), (*node_type.labels.items(),)
    )


@lru_cache(maxsize=1024)
def _empty_resources(
    name: str, resources: tuple[tuple[str, int], ...], labels: tuple[tuple[str, str], ...]
) -> FreeResources:
    amounts = dict(resources)
    return FreeResources.of(amounts, node_labels(dict(labels), name, resources=amounts))


def node_cost(spec: ClusterSpec, node_type: NodeType) -> int:
    """Return a type's price if every type that can launch has one, and otherwise `size_of`."""
    return (node_type.price_micros or 0) if spec.is_priced else size_of(node_type)


def size_of(node_type: NodeType) -> int:
    """Return the stand-in for a type's price, in units of CPU.

    The node counts as 1 CPU, as does each 8 GiB of memory, and a device as 1,000. A custom resource
    adds the smallest unit, so that work with no use for it goes to a type without it.
    """
    offered = node_type.resources
    devices = sum(units for name, units in offered.items() if name in DEVICE_RESOURCES)
    memory = offered.get(MEMORY, 0) // _BYTES_PER_CPU
    custom = len(offered.keys() - {CPU} - BYTE_RESOURCES - DEVICE_RESOURCES)
    return ONE + offered.get(CPU, 0) + memory + devices * _CPUS_PER_DEVICE + custom


def most_of(spec: ClusterSpec, resource: str) -> int:
    """Return the most of a resource that the head and the workers can have within the caps."""
    offers = {each.name: each.expected_resources.get(resource, 0) for each in spec.node_types}
    total = offers[spec.head_type]
    total += sum(offers[name] * bounds.minimum for name, bounds in spec.bounds.items())
    nodes_left = Headroom(spec).nodes_left()
    for name in sorted(offers, key=offers.__getitem__, reverse=True):
        # With sets of hosts this can be too high, but it is never too low.
        nodes = min(spec.bounds[name].maximum - spec.bounds[name].minimum, max(nodes_left, 0))
        total, nodes_left = total + offers[name] * nodes, nodes_left - nodes
    return total


def could_offer(spec: ClusterSpec, amounts: Mapping[str, int]) -> bool:
    """True if the head and some mix of workers within the caps have all these amounts at once."""
    from roost.core.plan.highs import LinearProgram

    model, head = LinearProgram(), spec.types[spec.head_type].expected_resources
    rows = {name: model.row(low=1 - head.get(name, 0) / units) for name, units in amounts.items()}
    cap = model.row(high=spec.max_workers)
    for each in spec.node_types:
        bounds, offer = spec.bounds[each.name], each.expected_resources
        parts = {row: min(offer.get(n, 0) * each.hosts / amounts[n], 1) for n, row in rows.items()}
        own = model.row(bounds.minimum, bounds.maximum)
        model.column(0, parts | {cap: each.hosts, own: each.hosts}, integer=True)
    return model.solve() is not None
