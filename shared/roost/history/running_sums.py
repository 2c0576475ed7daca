"""Keep the sums that a timeline shows up to date, batch by batch.

Each node, instance and demand adds its parts to the sums. After a batch only those that its events
touched are counted again, so the cost follows the change and not the size of the cluster.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import Any

from roost.core.feasibility.waits import waits
from roost.core.fold import apply, open_stored_batch
from roost.core.model.event_kinds import for_every_kind
from roost.core.model.quantities import CPU, GPU, MEMORY
from roost.core.state.cluster import State
from roost.core.state.demands import BundleKey, Floor, LeaseDemand
from roost.core.views.status import everything
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.events_pb2 import Batch

# Users make up resource names, and each one takes memory in every step of a timeline.
MAX_RESOURCES = 24
# Names that are only asked for may be typos, so they may not use up the places that the
# resources of later nodes will need.
_MOST_TO_ADMIT_WANTED = MAX_RESOURCES // 2


class Series(StrEnum):
    """A line of the timeline, named after its field in `TimelinePoint`."""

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
# A node, instance or demand that adds to the sums: the function that says how much, and its id.
_Source = tuple[Callable[[State, str], _Parts], str]

_BY_RESOURCE = (Series.WANTED, Series.USED, Series.CAPACITY)


class RunningSums:
    """The sums of one state. It takes that state over: only `apply` may change it afterwards."""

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
        """Fold a batch into the state, and bring the sums up to date."""
        open_stored_batch(self.state, batch)
        touched: dict[_Source, None] = {}
        for event in batch.events:
            kind = event.WhichOneof("kind")
            if kind in _TOUCHED:
                for source in _TOUCHED[kind](self.state, getattr(event, kind)):
                    touched[source] = None
            apply(self.state, event)
        self._recount(touched)

    def _recount(self, sources: Iterable[_Source]) -> None:
        """Take each source's old parts out of the sums, and add its present ones."""
        sums = self.sums
        for source in sources:
            for key, number in self._parts.pop(source, ()):
                sums[key] -= number
                if not sums[key]:
                    del sums[key]
            parts_of, id = source
            parts = [(key, n) for key, n in parts_of(self.state, id) if n and self._admits(key)]
            if parts:
                self._parts[source] = parts
            for key, number in parts:
                sums[key] = sums.get(key, 0) + number

    def _admits(self, key: Key) -> bool:
        """True if a key is counted. A new resource is admitted while there are few enough."""
        series, name = key
        if name in self._resources or series not in _BY_RESOURCE:
            return True
        most = _MOST_TO_ADMIT_WANTED if series is Series.WANTED else MAX_RESOURCES
        if len(self._resources) < most:
            self._resources.add(name)
        return name in self._resources


def _node(state: State, id: str) -> _Parts:
    """Yield what a node adds: itself, its capacity and its use."""
    if node := state.nodes.live.get(id):
        yield (Series.NODES, ""), 1
        for name, units in node.empty.amounts.items():
            yield (Series.CAPACITY, name), units
            yield (Series.USED, name), node.used(name)


def _demand(state: State, id: str) -> _Parts:
    """Yield what a demand adds: how much of it waits, by outlook, and what that asks for."""
    if (demand := state.demand(id)) is None:
        return
    for wait in waits(state, demand):
        yield (Series.WAITING, wait.outlook), wait.times
    # What work inside a group wants is part of what the group wants, or has.
    if demand.queued and not (isinstance(demand, LeaseDemand) and demand.ask.bundle):
        ask = demand.queued.ask
        for shape in (demand.ask.to_run,) if isinstance(demand, LeaseDemand) else ask.shapes:
            for name, units in shape.amounts:
                yield (Series.WANTED, name), units * demand.unmet


def _instance(state: State, id: str) -> _Parts:
    """Yield an instance's price."""
    if instance := state.instances.live.get(id):
        yield (Series.PRICE, ""), instance.node_type.price_micros or 0


def _head(state: State, id: str) -> _Parts:
    """Yield the head's price."""
    yield (Series.PRICE, ""), state.spec.types[state.spec.head_type].price_micros or 0


def _its_node(state: State, event: Any) -> list[_Source]:
    return [(_node, event.id)]


def _its_instance(state: State, event: Any) -> list[_Source]:
    return [(_instance, event.id)]


def _its_demand(state: State, event: Any) -> list[_Source]:
    return [(_demand, event.id)]


def _its_lease(state: State, event: Any) -> list[_Source]:
    lease = state.leases[event.id]
    return [(_node, lease.node_id), (_demand, lease.demand_id)]


def _grant(state: State, event: events.LeaseGranted) -> list[_Source]:
    return [(_node, event.node_id), (_demand, event.demand_id)]


def _placed_group(state: State, event: events.GroupPlaced) -> list[_Source]:
    nodes: list[_Source] = [(_node, each.node_id) for each in event.bundles]
    return [*nodes, (_demand, event.id)]


def _freed_bundle(state: State, bundle: types.BundleRef) -> list[_Source]:
    reservation = state.reservation(BundleKey(bundle.group_id, bundle.index))
    return [(_node, reservation.node_id), (_demand, bundle.group_id)]


def _floor(state: State, event: events.FloorSet) -> list[_Source]:
    return [(_demand, Floor.id_of(event.job_id))]


def _all_prices(state: State, spec: types.ClusterSpec) -> list[_Source]:
    return [(_head, ""), *((_instance, id) for id in state.instances.live)]


# By kind of event: the sources whose parts it may change. Each function is called before its event
# is applied, while what the event ends can still be looked up.
_TOUCHED: dict[str, Callable[[State, Any], list[_Source]]] = for_every_kind(
    {
        "spec_applied": _all_prices,
        **dict.fromkeys(["node_joined", "node_died"], _its_node),
        **dict.fromkeys(["instance_launched", "instance_ended"], _its_instance),
        **dict.fromkeys(["job_started", "job_ended", "reason_changed"], _its_demand),
        **dict.fromkeys(["job_requeued", "actor_unscheduled"], _its_demand),
        **dict.fromkeys(["backlog_changed", "backlog_ended"], _its_demand),
        **dict.fromkeys(["actor_created", "actor_scheduled", "actor_started"], _its_demand),
        **dict.fromkeys(["actor_restarting", "actor_died", "actor_adopted"], _its_demand),
        **dict.fromkeys(["group_created", "group_removed", "group_yielded"], _its_demand),
        **dict.fromkeys(["lease_lent", "lease_recalled", "lease_revoked"], _its_lease),
        **dict.fromkeys(["lease_ended", "lease_preparing", "lease_blocked"], _its_lease),
        "lease_granted": _grant,
        "group_placed": _placed_group,
        "bundle_freed": _freed_bundle,
        "floor_set": _floor,
    },
    ignored="""nominations_set move_planned move_ended preemption_started preemption_called_off
        autoscaler_changed node_refused node_use_changed drain_started drain_called_off
        preference_dropped hold_started hold_ended instance_earmarked instance_delayed
        instance_stopping instance_stop_failed type_backed_off launches_deferred
        try_started job_deleted job_failed work_observed""",
)
