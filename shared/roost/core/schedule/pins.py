"""Work that names its node. No launch can replace that node, so waiting for one would be a hang."""

from roost.core.explain.departed import why_not
from roost.core.fold.turn import Turn
from roost.core.model.phrases import listed
from roost.core.schedule.drains import call_off_drain
from roost.core.schedule.endings import REFUSED, end_actor, end_backlog
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Ask, Backlog, Demand, LeaseDemand
from roost.internal.events_pb2 import Ended, Event


def follow_pins(turn: Turn) -> None:
    """A soft pin is dropped, and a hard one fails, once none of its nodes will take the work."""
    state, turn.cause = turn.state, "scheduler"
    asks = state.queues if state.dirty.departures else state.dirty.asks
    pinned = [a for a in asks if isinstance(a, Ask) and not a.bundle and a.place.named_nodes]
    for ask in sorted(pinned):
        if obstacle := _obstacle(state, ask):
            for demand in list(state.queues.get(ask, ())):
                _give_up(turn, demand, obstacle)
            continue
        for id in ask.place.named_nodes:
            if (node := state.nodes.live.get(id)) and node.drain and node.drain.idle:
                call_off_drain(turn, node, "waiting work names it")


def _obstacle(state: State, ask: Ask) -> str:
    obstacles = [why_not(state, id, ask.place) for id in ask.place.named_nodes]
    return listed(obstacles, "; ", "; ") if all(obstacles) else ""


def _give_up(turn: Turn, demand: Demand, obstacle: str) -> None:
    if not isinstance(demand, LeaseDemand) or not demand.unmet:
        return
    detail = f"it is pinned, and {obstacle}"
    if demand.fallback:
        turn.emit(Event(preference_dropped=Ended(id=demand.id, detail=obstacle)))
    elif isinstance(demand, Actor):
        end_actor(turn, demand, detail, failure=REFUSED)
    # Tasks that still run on a draining node may finish there.
    elif isinstance(demand, Backlog) and not demand.leases:
        end_backlog(turn, demand, detail)
