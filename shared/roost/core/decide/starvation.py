"""Smaller work may pass a demand for a time. Then the capacity that frees is held for it.

Work that was ahead of the demand is expected to stay, so nothing is held while such work is in the
way: the capacity would only idle. The hold clears the nodes of what has passed the demand.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

from roost.core.busy_hold import comes_after
from roost.core.decide.placer import device_shares
from roost.core.demands import Ask, Demand, Leasing
from roost.core.fit import Room, copies
from roost.core.nodes import LeaseState, Node
from roost.core.placement import open_nodes, search_on
from roost.core.reasons import Code
from roost.core.search import Placed
from roost.core.state import BusyHold, State
from roost.core.why.explain import Reason
from roost.core.why.phrases import duration
from roost.internal.events_pb2 import BundlePlaced, Event, HoldEnded, HoldStarted

MAY_BE_PASSED_MS = 5_000
# Or as long as the demand had waited, so that it outlasts work of any length in the end.
LEAST_PATIENCE_MS = 20_000
# Each costs a search.
_CANDIDATES = 8


def passed_over(state: State, reasons: Mapping[str, list[Reason]]) -> list[Demand]:
    """The first BUSY demands that have no lease to work through their tasks with."""
    heads = (queue[0] for queue in state.queues.values())
    busy = (d for d in heads if _is_busy(reasons, d) and not (isinstance(d, Leasing) and d.leases))
    return list(islice(sorted(busy, key=lambda demand: demand.rank), _CANDIDATES))


def hold_events(
    state: State, reasons: Mapping[str, list[Reason]], candidates: list[Demand], now_ms: int
) -> Iterator[Event]:
    hold = state.busy_hold
    holder = state.demand(hold.demand_id) if hold else None
    if hold and holder and now_ms >= (lapse_ms := _lapse_ms(hold, holder)):
        detail = f"nothing ended there for {duration(lapse_ms - hold.progress_ms)}"
        yield Event(hold_ended=HoldEnded(id=holder.id, detail=detail, lapsed=True))
        return
    if holder and not _is_busy(reasons, holder):
        yield Event(hold_ended=HoldEnded(id=holder.id, detail="it is no longer BUSY"))
        return
    for demand in candidates:
        if holder and demand.priority <= holder.priority:
            return
        if now_ms >= _due_ms(demand) and (places := _placement(state, demand)):
            if holder:
                detail = f"{demand.title} is more urgent"
                yield Event(hold_ended=HoldEnded(id=holder.id, detail=detail))
            yield Event(hold_started=HoldStarted(id=demand.id, places=places))
            return


def hold_times(state: State, candidates: list[Demand]) -> list[int]:
    """When a hold could start or lapse, with no event to show it."""
    hold = state.busy_hold
    holder = state.demand(hold.demand_id) if hold else None
    return [*map(_due_ms, candidates), *([_lapse_ms(hold, holder)] if hold and holder else ())]


def _is_busy(reasons: Mapping[str, list[Reason]], demand: Demand) -> bool:
    return reasons[demand.id][0].code is Code.BUSY


def _due_ms(demand: Demand) -> int:
    return demand.passed_since.time_ms + MAY_BE_PASSED_MS


def _lapse_ms(hold: BusyHold, holder: Demand) -> int:
    return hold.progress_ms + max(hold.started.time_ms - holder.waiting_since_ms, LEAST_PATIENCE_MS)


def _placement(state: State, demand: Demand) -> list[BundlePlaced]:
    ask, shapes = demand.ask, set(demand.ask.shapes)
    nodes = open_nodes(state, state.nodes.live)
    nodes = [node for node in nodes if any(copies(node.empty, shape) for shape in shapes)]
    # Those with the least to wait for come first.
    nodes.sort(key=lambda node: len(node.leases) + len(node.bundles))
    found = search_on(ask, nodes, [_cleared(state, node, demand) for node in nodes])
    if not isinstance(found, Placed):
        return []
    positions = [0] if isinstance(ask, Ask) else state.groups.live[demand.id].unplaced
    return [
        BundlePlaced(index=i, node_id=nodes[spot.node].id, devices=device_shares(spot.allocation))
        for i, spot in zip(positions, found.spots, strict=True)
    ]


def _cleared(state: State, node: Node, demand: Demand) -> Room:
    """A node's room without the work that is ending, or has passed a demand."""
    room = node.room.copy()
    for lease in (state.leases[id] for id in node.leases if not state.leases[id].bundle):
        holder = state.leasing(lease.demand_id) if lease.state is not LeaseState.REVOKED else None
        if holder is None or _has_passed(holder, lease.sequence, demand):
            lease.give_back(room)
    for bundle in node.bundles:
        group, reservation = state.groups.live[bundle.group_id], state.reservation(bundle)
        if reservation.ending or _has_passed(group, reservation.sequence, demand):
            room.give(reservation.allocation)
    return room


def _has_passed(holder: Demand, since_sequence: int, demand: Demand) -> bool:
    return since_sequence >= demand.passed_since.sequence and comes_after(holder, demand)
