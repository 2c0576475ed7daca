"""Reads the current values that the metrics show from the leader's state, between two turns."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from roost.core.feasibility.waits import waits
from roost.core.state.nodes import Node
from roost.core.views import status
from roost.core.views.answers import StateReader
from roost.core.views.holdings import add_holders
from roost.core.views.measured_use import has_long_idle_gpu, idle_gpus, latest_use
from roost.metrics.series import OTHER_TYPES, type_labels
from roost.v1 import status_pb2 as v1


@dataclass
class Gauges:
    """A copy of what the gauges need from the state. Resources are in fixed-point units."""

    node_types: list[str]
    price_per_hour: float
    # The count of waiting work, by reason and outlook.
    waiting: Counter[tuple[str, str]] = field(default_factory=Counter)
    # How long the oldest demand has waited, by outlook.
    oldest_ms: dict[str, int] = field(default_factory=dict)
    # By resource: first those that node types name, then those of nodes joined by hand.
    capacity: Counter[str] = field(default_factory=Counter)
    used: Counter[str] = field(default_factory=Counter)
    # The counts of nodes and of instances, by node type's label and state.
    nodes: Counter[tuple[str, str]] = field(default_factory=Counter)
    instances: Counter[tuple[str, str]] = field(default_factory=Counter)
    # By node type's label and resource: what nodes have measured, in cores, devices and bytes.
    measured: dict[tuple[str, ...], float] = field(default_factory=lambda: defaultdict(float))
    # By node type's label: the GPUs that their holders have left idle for long.
    idle_gpus: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    queues: list[v1.Queue] = field(default_factory=list)

    def add_wait(self, code: str, outlook: str, times: int, waited_ms: int) -> None:
        self.waiting[code, outlook] += times
        self.oldest_ms[outlook] = max(self.oldest_ms.get(outlook, 0), waited_ms)


def read_gauges(reader: StateReader, node_types: Iterable[str] = ()) -> Gauges:
    """Return the gauges' values.

    Reasons are the ones that the log has, since working them out afresh may plan the whole cluster.
    `node_types` are the types that get a label, if they are not those of the cluster file.
    """
    state = reader.state
    labels = type_labels(node_types or state.spec.types)
    gauges = Gauges(list(dict.fromkeys(labels.values())), status.price_per_hour(state))
    gauges.queues = status.queues(state)
    for demand in status.unserved(state, state.explained):
        for code, outlook, times in waits(state, demand):
            gauges.add_wait(code, outlook, times, reader.now_ms - demand.waiting_since_ms)
    for node_type in state.spec.node_types:
        gauges.capacity.update(dict.fromkeys(node_type.resources, 0))
    for node in state.nodes.live.values():
        label = labels.get(node.info.node_type, OTHER_TYPES)
        gauges.nodes[label, node.state] += 1
        _add_use(gauges, label, reader, node)
        for name, units in node.empty.amounts.items():
            gauges.capacity[name] += units
            gauges.used[name] += node.used(name)
    for instance in state.instances.live.values():
        gauges.instances[labels.get(instance.node_type.name, OTHER_TYPES), instance.state] += 1
    return gauges


def _add_use(gauges: Gauges, label: str, reader: StateReader, node: Node) -> None:
    """Add a node's last sample. Its holders are listed only if a GPU there may be left idle."""
    if (use := latest_use(reader.state, node.id, reader.now_ms)) is None:
        return
    for name, amount in use.used.items():
        gauges.measured[label, name] += amount
    if has_long_idle_gpu(use):
        add_holders(reader.state, node, shown := v1.Node(), reader.now_ms)
        gauges.idle_gpus[label] += sum(each.amount for each in idle_gpus([shown]))
