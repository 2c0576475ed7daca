"""Tells an owner of actors which of them to stop, so that another of its actors can start.

Serve's controller asks this when an update finds the cluster full. It changes nothing.
"""

from collections.abc import Iterable

from roost.core.schedule.what_if import what_if
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Demand, Group
from roost.core.state.nodes import Lease


def actors_to_stop(
    state: State, waiting_ids: Iterable[str], stoppable_ids: Iterable[str], now_ms: int
) -> list[str]:
    """Return the ids of the stoppable actors that must end for a waiting one to start.

    Earlier ones are preferred. It is empty if all of them would not be enough, or if other work
    that waits would get their room.
    """
    actors = state.actors.live
    demands = (_group_of(state, actors[id]) or actors[id] for id in waiting_ids if id in actors)
    first: Demand | None = min(
        (each for each in demands if each.unmet), key=state.shares.position, default=None
    )
    if first is None or state.leader_local.withholds_grants(now_ms):
        return []
    holdings = {id: _holdings(state, actors[id]) for id in stoppable_ids if id in actors}
    with what_if(state) as trial:
        chosen: list[str] = []
        for id, held in holdings.items():
            if trial.fits(first):
                break
            chosen.append(id)
            for each in held:
                trial.remove(each)
        if not trial.fits(first):
            return []
        for id in chosen[::-1]:
            for each in holdings[id]:
                trial.put_back(each)
            if trial.fits(first):
                chosen.remove(id)
                continue
            for each in holdings[id]:
                trial.remove(each)
        trial.serve_ahead_of(first)
        return chosen if trial.fits(first) else []


def _group_of(state: State, actor: Actor) -> Group | None:
    return state.groups.live[actor.ask.bundle.group_id] if actor.ask.bundle else None


def _holdings(state: State, actor: Actor) -> list[Lease | Group]:
    """Return what is freed when an actor ends, and its owner removes its group."""
    group = _group_of(state, actor)
    return [group] if group else [state.leases[id] for id in actor.leases]
