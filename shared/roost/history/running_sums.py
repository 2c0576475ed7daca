"""The sums that a timeline shows, kept up batch by batch at a cost that follows the change."""

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum

from roost.core.feasibility.waits import waits
from roost.core.fold import apply, open_stored_batch
from roost.core.model.quantities import CPU, GPU, MEMORY
from roost.core.state.cluster import State
from roost.core.state.demands import BundleKey, Floor, LeaseDemand
from roost.core.views.status import everything
from roost.internal.events_pb2 import Batch, Event

# Users name resources, and every name takes room in every step.
MAX_RESOURCES = 24
# Names that are only asked for may be typos, which must leave room for what nodes bring later.
_MOST_TO_ADMIT_WANTED = MAX_RESOURCES // 2


class Series(StrEnum):
    WAITING = "waiting"
    WANTED = "wanted"
    USED = "used"
    CAPACITY = "capacity"
    NODES = "nodes"
    PRICE = "price"


# A series, and the outlook or resource if it has several. Amounts are units, and prices micros.
Key = tuple[Series, str]
Sums = dict[Key, int]
_Parts = Iterator[tuple[Key, int]]
# What adds to the sums: an id, and the function that says how much.
_Source = tuple[Callable[[State, str], _Parts], str]

_BY_RESOURCE = (Series.WANTED, Series.USED, Series.CAPACITY)


class RunningSums:
    """It takes over a state, which only `apply` may change from then on."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.sums: Sums = {}
        self._parts: dict[_Source, list[tuple[Key, int]]] = {}
        self._resources = {CPU, GPU, MEMORY}
        self._recount([(_head, "")])
        self._recount((_node, id) for id in state.nodes.live)
        self._recount((_instance, id) for id in state.instances.live)
        self._recount((_demand, demand.id) for demand in everything(state))

    def apply(self, batch: Batch) -> None:
        open_stored_batch(self.state, batch)
        touched: dict[_Source, None] = {}
        for event in batch.events:
            for source in _touched(self.state, event):
                touched[source] = None
            apply(self.state, event)
        self._recount(touched)

    def _recount(self, sources: Iterable[_Source]) -> None:
        sums = self.sums
        for source in sources:
            for key, number in self._parts.pop(source, ()):
                sums[key] -= number
                if not sums[key]:
                    del sums[key]
            count, id = source
            if parts := [(k, n) for k, n in count(self.state, id) if n and self._admits(k)]:
                self._parts[source] = parts
            for key, number in parts:
                sums[key] = sums.get(key, 0) + number

    def _admits(self, key: Key) -> bool:
        series, name = key
        if name in self._resources or series not in _BY_RESOURCE:
            return True
        most = _MOST_TO_ADMIT_WANTED if series is Series.WANTED else MAX_RESOURCES
        if len(self._resources) < most:
            self._resources.add(name)
        return name in self._resources


def _touched(state: State, event: Event) -> list[_Source]:
    """Asked before the event is applied, while what it ends can still be looked up."""
    kind = event.WhichOneof("kind") or ""
    match kind.partition("_")[0]:
        case "lease" if kind == "lease_granted":
            return [(_node, event.lease_granted.node_id), (_demand, event.lease_granted.demand_id)]
        case "lease":
            lease = state.leases[getattr(event, kind).id]
            return [(_node, lease.node_id), (_demand, lease.demand_id)]
        case "group" if kind == "group_placed":
            nodes: list[_Source] = [(_node, each.node_id) for each in event.group_placed.bundles]
            return [*nodes, (_demand, event.group_placed.id)]
        case "bundle":
            bundle = BundleKey(event.bundle_freed.group_id, event.bundle_freed.index)
            return [(_node, state.reservation(bundle).node_id), (_demand, bundle.group_id)]
        case "job" | "backlog" | "actor" | "group" | "reason":
            return [(_demand, getattr(event, kind).id)]
        case "floor":
            return [(_demand, Floor.id_of(event.floor_set.job_id))]
        case "node":
            return [(_node, getattr(event, kind).id)]
        case "instance":
            return [(_instance, getattr(event, kind).id)]
        case "spec":
            return [(_head, ""), *((_instance, id) for id in state.instances.live)]
    return []


def _node(state: State, id: str) -> _Parts:
    if node := state.nodes.live.get(id):
        yield (Series.NODES, ""), 1
        for name, units in node.empty.free.items():
            yield (Series.CAPACITY, name), units
            yield (Series.USED, name), node.used(name)


def _demand(state: State, id: str) -> _Parts:
    if (demand := state.demand(id)) is None:
        return
    for wait in waits(state, demand):
        yield (Series.WAITING, wait.outlook), wait.times
    # What work inside a group wants is part of what the group wants, or has.
    if demand.queued and not (isinstance(demand, LeaseDemand) and demand.ask.bundle):
        ask = demand.queued.ask
        for shape in (demand.ask.hold,) if isinstance(demand, LeaseDemand) else ask.shapes:
            for name, units in shape.amounts:
                yield (Series.WANTED, name), units * demand.unmet


def _instance(state: State, id: str) -> _Parts:
    if instance := state.instances.live.get(id):
        yield (Series.PRICE, ""), instance.node_type.price_micros or 0


def _head(state: State, id: str) -> _Parts:
    yield (Series.PRICE, ""), state.spec.types[state.spec.head_type].price_micros or 0
