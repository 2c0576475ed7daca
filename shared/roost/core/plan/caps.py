"""How many nodes may still come or go. The planner and the GCS's check of it both ask here."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from roost.core.fit.group_search import LaunchBudget, Supply
from roost.core.fit.resources import FreeResources
from roost.core.model.labels import node_labels
from roost.core.model.providers import PROVIDERS, ProviderTraits
from roost.core.model.quantities import BYTE_RESOURCES, CPU, DEVICE_RESOURCES, MEMORY, ONE
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.states import InstanceState, NodeState
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance

MIN_PENDING_LAUNCHES = 5
_CPUS_PER_DEVICE = 1000
_BYTES_PER_CPU = 8 * 2**30


@dataclass
class Headroom:
    """Counts of workers by type. One that is leaving fills a cap, and meets no minimum."""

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
        self.existing[name] += nodes
        self.staying[name] += nodes

    def owed(self, name: str) -> int:
        """Nodes missing from a type's minimum. Their places under the caps are kept for them."""
        return max(self.spec.bounds[name].minimum - self.staying[name], 0)

    def nodes_left(self) -> int:
        return self.spec.max_workers - self.existing.total() - sum(map(self.owed, self.spec.types))

    def replicas_left(self, name: str) -> int:
        nodes = self.spec.bounds[name].maximum - self.existing[name] - self.owed(name)
        return max(nodes // self.spec.types[name].hosts, 0)

    def replicas_due(self, name: str) -> int:
        """How much of a type's minimum can be launched now."""
        nodes = min(
            self.owed(name),
            self.spec.bounds[name].maximum - self.existing[name],
            self.spec.max_workers - self.existing.total(),
        )
        return max(nodes // self.spec.types[name].hosts, 0)

    def may_launch(self, name: str) -> bool:
        under_caps = (
            self.replicas_left(name) > 0 and self.nodes_left() >= self.spec.types[name].hosts
        )
        return under_caps or self.replicas_due(name) > 0

    def may_lose(self, name: str, nodes: int) -> bool:
        return self.staying[name] - nodes >= self.spec.bounds[name].minimum

    def launch_budget(self, node_types: Iterable[NodeType]) -> LaunchBudget:
        """Smallest first, which settles a tie in price."""
        usable = (t for t in self.spec.node_types if self.spec.bounds[t.name].maximum)
        priced = all(node_type.price_micros is not None for node_type in usable)
        supplies = [
            Supply(
                node_type.name,
                empty_resources(node_type),
                self.replicas_left(node_type.name),
                node_type.hosts,
                (node_type.price_micros or 0) if priced else size_of(node_type),
            )
            for node_type in sorted(node_types, key=size_of)
        ]
        return LaunchBudget(tuple(supplies), max(self.nodes_left(), 0))


@dataclass
class LaunchRateLimit:
    """Pending launches never pass the larger of 5 and the speed times the running workers.

    Where the minimum may be a gang, it is outside that count: held back, it would never be met.
    """

    limit: int
    pending: int
    # Nodes of such a minimum that are yet to be launched.
    owed: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, state: State) -> Self:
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
        # A replica larger than the limit would otherwise never start.
        return self.owed[name] > 0 or self.pending + hosts <= self.limit or not self.pending

    def add(self, name: str, hosts: int) -> None:
        if self.owed[name] > 0:
            self.owed[name] -= hosts
        else:
            self.pending += hosts


def stays(state: State, instance: Instance) -> bool:
    if instance.state is InstanceState.RUNNING:
        return state.nodes.live[instance.node_id].state is NodeState.ALIVE
    return instance.state is InstanceState.LAUNCHING


def backed_off(state: State, name: str, now_ms: int) -> bool:
    return name in state.back_offs and now_ms < state.back_offs[name].retry_at_ms


def empty_resources(node_type: NodeType) -> FreeResources:
    """It is shared, so copy it before taking from it."""
    return _empty_resources(
        node_type.name, (*node_type.resources.items(),), (*node_type.labels.items(),)
    )


@lru_cache(maxsize=1024)
def _empty_resources(
    name: str, resources: tuple[tuple[str, int], ...], labels: tuple[tuple[str, str], ...]
) -> FreeResources:
    amounts = dict(resources)
    return FreeResources.of(amounts, node_labels(dict(labels), name, resources=amounts))


def size_of(node_type: NodeType) -> int:
    """The stand-in for a price, in CPUs: 1 for the node, 1 for 8 GiB, and 1,000 for a device.

    A custom resource adds a trifle, so that work which has no use for it goes to a plain type.
    """
    offered = node_type.resources
    devices = sum(units for name, units in offered.items() if name in DEVICE_RESOURCES)
    memory = offered.get(MEMORY, 0) // _BYTES_PER_CPU
    custom = len(offered.keys() - {CPU} - BYTE_RESOURCES - DEVICE_RESOURCES)
    return ONE + offered.get(CPU, 0) + memory + devices * _CPUS_PER_DEVICE + custom
