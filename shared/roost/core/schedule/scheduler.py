"""The scheduler: serve waiting demand by rank, looking only at what changed since the last pass."""

import heapq
from bisect import insort
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, islice

from roost.core.fit.resources import copies
from roost.core.fold.turn import Turn
from roost.core.schedule.placer import Place, Placer
from roost.core.state.cluster import DirtySet, State
from roost.core.state.demands import Ask, BundleKey, Demand, Group, GroupAsk, LeaseDemand
from roost.core.state.earmarked_nodes import current_holds
from roost.core.state.job_limits import allows
from roost.core.state.node_index import EVERY_NODE
from roost.core.state.nodes import Node
from roost.core.state.order import (
    is_more_urgent,
    rank,
)
from roost.core.state.placement import open_nodes


def schedule(turn: Turn) -> None:
    state, turn.trigger_id = turn.state, "scheduler"
    if state.dirty.arrivals:
        _honour_earmarks(turn, open_nodes(state, state.dirty.arrivals))
    # Placing a group opens its bundles and ends its holds, which calls for another round.
    while True:
        dirty, holds = state.dirty, current_holds(state)
        held = {(id, hold.group.id) for id, each in holds.items() for hold in each}
        dirty.nodes.update(id for id, _ in dirty.held - held if id in state.nodes.live)
        if dirty.accounts:
            dirty.asks.update(a for a in state.queues if not dirty.accounts.isdisjoint(a.accounts))
        state.dirty = DirtySet(held=held)
        if not (dirty.asks or dirty.nodes or dirty.groups):
            return
        _Round(Placer(turn, holds), dirty).run()


class _Places:
    """Where an ask is still to be tried, in order. Later places are found only when needed."""

    def __init__(self, known: Iterable[Place] = (), later: Iterable[Place] = ()) -> None:
        self.known, self._later = deque(known), iter(later)

    def first(self) -> Place | None:
        if not self.known:
            self.known.extend(islice(self._later, 1))
        return self.known[0] if self.known else None


class _Round:
    """Capacity only shrinks during a round, so a place that has refused an ask is dropped."""

    def __init__(self, placer: Placer, dirty: DirtySet) -> None:
        self.placer, self.state, self.dirty = placer, placer.state, dirty
        self.freed = open_nodes(self.state, dirty.nodes)
        self.places: dict[Ask, _Places] = {}

    def run(self) -> None:
        queues, dirty = self.state.queues, self.dirty
        asks = queues if self.freed or dirty.groups else dirty.asks
        # No two demands have the same rank, so the asks are never compared.
        heads = [(rank(queues[ask][0]), ask) for ask in asks if self._worth_trying(ask)]
        heapq.heapify(heads)
        while heads:
            _, ask = heapq.heappop(heads)
            if self._serve(queues[ask][0]) and (queue := queues.get(ask)):
                heapq.heappush(heads, (rank(queue[0]), ask))
        # A group may use what is held for it, so it can fit where an equal one ahead of it did not.
        holding = {
            hold.group.id: hold.group for each in self.placer.holds.values() for hold in each
        }
        for group in sorted(holding.values(), key=rank):
            if group.unmet and self._worth_trying(group.ask):
                self.placer.place_group(group)
        # So can the demand that capacity is held for, and what the work in its way waits for.
        for demand in sorted(self.placer.held.exempt.values(), key=rank):
            if demand.unmet and self._worth_trying(demand.ask):
                self.places.clear()
                while demand.unmet and self._serve(demand):
                    pass

    def _worth_trying(self, ask: Ask | GroupAsk) -> bool:
        if ask in self.dirty.asks:
            return True
        if isinstance(ask, Ask) and ask.bundle:
            return ask.bundle.group_id in self.dirty.groups
        return any(_has_use_for(ask, node) for node in self.freed)

    def _serve(self, demand: Demand) -> bool:
        if not self.placer.held.allows(demand):
            return False
        if not isinstance(demand, LeaseDemand):
            return isinstance(demand, Group) and self.placer.place_group(demand)
        ask = demand.ask
        if (places := self.places.get(ask)) is None:
            places = self.places[ask] = self._places_for(ask)
        while place := places.first():
            if self.placer.grant(demand, place):
                if ask.spread:
                    insort(places.known, places.known.popleft(), key=self._turn)
                return True
            places.known.popleft()
        return False

    def _places_for(self, ask: Ask) -> _Places:
        if ask.bundle:
            group = self.state.groups.live[ask.bundle.group_id]
            return _Places(
                Place(placed.node_id, placed.room, BundleKey(group.id, position))
                for position in group.named(ask.bundle.position)
                if (placed := group.usable(position))
            )
        index, live = self.state.node_index, self.state.nodes.live
        among = EVERY_NODE if ask in self.dirty.asks else self._freed_bits
        favourite = among & index.named(live, [ask.favourite])
        nodes = index.fitting(live, ask.place, among & ~favourite)
        if favourite:
            nodes = chain(index.fitting(live, ask.place, favourite), nodes)
        places = (Place(node.id, node.room) for node in nodes)
        return _Places(sorted(places, key=self._turn)) if ask.spread else _Places(later=places)

    @cached_property
    def _freed_bits(self) -> int:
        return self.state.node_index.named(self.state.nodes.live, self.dirty.nodes)

    def _turn(self, place: Place) -> tuple[int, int]:
        node = self.state.nodes.live[place.node_id]
        return node.spread_leases, node.last_spread


def _honour_earmarks(turn: Turn, nodes: list[Node]) -> None:
    """A new node first serves what it was bought for. That beats age, but not priority."""
    state, groups = turn.state, {}
    placer = Placer(turn, current_holds(state, complete_too=True))
    for node in nodes:
        leases: list[LeaseDemand] = []
        for earmark in state.instances.live[node.info.instance_id].earmarks:
            demand = state.demand(earmark.demand_id)
            if demand is None or not demand.unmet or _outranked(state, demand, node):
                continue
            if isinstance(demand, Group):
                groups[demand.id] = demand
            elif isinstance(demand, LeaseDemand) and not demand.ask.bundle:
                leases += [demand] * min(earmark.count, demand.unmet)
        placer.grant_together(leases, node)
    for group in groups.values():
        placer.place_group(group)


def _outranked(state: State, demand: Demand, node: Node) -> bool:
    return any(
        is_more_urgent(queue[0], demand) and _has_use_for(ask, node) and allows(state, ask)
        for ask, queue in state.queues.items()
    )


def _has_use_for(ask: Ask | GroupAsk, node: Node) -> bool:
    if isinstance(ask, GroupAsk):
        return any(copies(node.room, shape) for shape in set(ask.bundles))
    return not ask.bundle and copies(node.room, ask.place) > 0
