"""Tells an owner of actors which of them to stop, so that another of its actors can start.

Serve's controller asks this when an update or a drain finds the cluster full. It changes nothing.
"""

from collections.abc import Iterable

from roost.core.model.states import LeaseState
from roost.core.schedule.drains import hosts_of
from roost.core.schedule.what_if import what_if
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Demand, Group
from roost.core.state.nodes import Lease, Node
from roost.core.state.victims import places_of

_Holdings = dict[str, list[Lease | Group]]


def actors_to_stop(
    state: State,
    waiting_ids: Iterable[str],
    stoppable_ids: Iterable[str],
    draining_ids: Iterable[str],
    now_ms: int,
) -> list[str]:
    """Return the ids of the stoppable actors that must end for a waiting one to start.

    Earlier ones are preferred. It is empty if all of them would not be enough, or if other work
    that waits would get their room. If their own room is of no use, it may have all those on one of
    the draining nodes, whose place under a cap a new node needs.
    """
    actors = state.actors.live
    demands = (_group_of(state, actors[id]) or actors[id] for id in waiting_ids if id in actors)
    first: Demand | None = min(
        (each for each in demands if each.unmet), key=state.shares.position, default=None
    )
    if first is None or state.leader_local.withholds_grants(now_ms):
        return []
    holdings = {id: _holdings(state, actors[id]) for id in stoppable_ids if id in actors}
    draining = [x for x in map(state.nodes.live.get, draining_ids) if x and x.drain]
    return _in_the_way(state, first, holdings) or _in_the_way_of_a_launch(
        state, first, holdings, draining, now_ms
    )


def _in_the_way(state: State, first: Demand, holdings: _Holdings) -> list[str]:
    """Return the actors whose room a demand would get."""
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


def _in_the_way_of_a_launch(
    state: State, first: Demand, holdings: _Holdings, draining: list[Node], now_ms: int
) -> list[str]:
    """Return the actors on the first of these nodes whose leaving would get a demand a new one."""
    tried_types: set[str] = set()
    for node in draining:
        hosts = hosts_of(state, node)
        on = {host.id: _actors_on(host.id, holdings) for host in hosts}
        chosen = [id for id in holdings if any(id in ids for ids in on.values())]
        is_offered = all(host in draining or not on[host.id] for host in hosts)
        if not (chosen and is_offered) or node.info.node_type in tried_types:
            continue
        if any(_is_kept(state, host, chosen) for host in hosts):
            continue
        # Each try is a whole plan, and nodes of one type have the same place under the caps.
        tried_types.add(node.info.node_type)
        with what_if(state) as trial:
            if trial.is_planned(first, now_ms):
                return []
            for each in (*hosts, *(held for id in chosen for held in holdings[id])):
                trial.remove(each)
            if trial.is_planned(first, now_ms):
                return chosen
    return []


def _actors_on(node_id: str, holdings: _Holdings) -> set[str]:
    """Return those of the actors that have a lease or a bundle on a node."""
    return {
        id
        for id, held in holdings.items()
        if any(place.node_id == node_id for each in held for place in places_of(each))
    }


def _is_kept(state: State, node: Node, stopping_ids: list[str]) -> bool:
    """True if a draining node has work that would neither end by itself nor go with these actors.

    An actor that was created from this node may belong to one of them, so it does not count.
    """
    stopping = [state.actors.live[id] for id in stopping_ids]
    leases = (state.leases[id] for id in node.leases)
    work: list[Demand | None] = [state.groups.live[id] for id, _ in node.bundles]
    work += [
        state.lease_demand(lease.demand_id)
        for lease in leases
        if not lease.bundle and lease.state is not LeaseState.REVOKED
    ]
    leaving = {(_group_of(state, actor) or actor).id for actor in stopping}
    return bool(node.drivers) or any(
        isinstance(each, Actor | Group) and not each.spec.replaceable
        for each in work
        if each and each.id not in leaving and each.id not in node.actors
    )


def _group_of(state: State, actor: Actor) -> Group | None:
    return state.groups.live[actor.ask.bundle.group_id] if actor.ask.bundle else None


def _holdings(state: State, actor: Actor) -> list[Lease | Group]:
    """Return what is freed when an actor ends, and its owner removes its group."""
    group = _group_of(state, actor)
    return [group] if group else [state.leases[id] for id in actor.leases]
