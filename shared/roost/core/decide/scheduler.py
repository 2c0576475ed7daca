"""The scheduler: serve waiting demand by rank, looking only at what changed since the last pass."""

import heapq
from bisect import insort
from collections import deque

from roost.core.allowances import allows
from roost.core.decide.placer import Place, Placer
from roost.core.decide.turn import Turn
from roost.core.demands import Ask, BundleKey, Demand, Group, GroupAsk, Leasing
from roost.core.fit import copies
from roost.core.holds import current_holds
from roost.core.nodes import Node
from roost.core.placement import open_nodes
from roost.core.state import Agenda, State


def schedule(turn: Turn) -> None:
    state, turn.cause = turn.state, "scheduler"
    if state.agenda.arrivals:
        _honour_earmarks(turn, open_nodes(state, state.agenda.arrivals))
    # Placing a group opens its bundles and ends its holds, which calls for another round.
    while True:
        agenda, placer = state.agenda, Placer(turn, current_holds(state))
        held = {(id, hold.group.id) for id, holds in placer.holds.items() for hold in holds}
        agenda.nodes.update(id for id, _ in agenda.held - held if id in state.nodes.live)
        if agenda.accounts:
            agenda.asks.update(
                a for a in state.queues if not agenda.accounts.isdisjoint(a.accounts)
            )
        state.agenda = Agenda(held=held)
        if not (agenda.asks or agenda.nodes or agenda.groups):
            return
        _Round(placer, agenda).run()


class _Round:
    """Capacity only shrinks during a round, so a place that has refused an ask is dropped."""

    def __init__(self, placer: Placer, agenda: Agenda) -> None:
        self.placer, self.state, self.agenda = placer, placer.state, agenda
        self.freed = open_nodes(self.state, agenda.nodes)
        self.places: dict[Ask, deque[Place]] = {}

    def run(self) -> None:
        queues, agenda = self.state.queues, self.agenda
        asks = queues if self.freed or agenda.groups else agenda.asks
        # No two demands have the same rank, so the asks are never compared.
        heads = [(queues[ask][0].rank, ask) for ask in asks if self._worth_trying(ask)]
        heapq.heapify(heads)
        while heads:
            _, ask = heapq.heappop(heads)
            if self._serve(queues[ask][0]) and ask in queues:
                heapq.heappush(heads, (queues[ask][0].rank, ask))
        # A group may use what is held for it, so it can fit where an equal one ahead of it did not.
        holding = {
            hold.group.id: hold.group for each in self.placer.holds.values() for hold in each
        }
        for group in sorted(holding.values(), key=lambda group: group.rank):
            if group.unmet and self._worth_trying(group.ask):
                self.placer.place_group(group)
        # So can the demand that capacity is held for, and what the work in its way waits for.
        for demand in sorted(self.placer.held.exempt.values(), key=lambda demand: demand.rank):
            if demand.unmet and self._worth_trying(demand.ask):
                self.places.clear()
                while demand.unmet and self._serve(demand):
                    pass

    def _worth_trying(self, ask: Ask | GroupAsk) -> bool:
        if ask in self.agenda.asks:
            return True
        if isinstance(ask, Ask) and ask.bundle:
            return ask.bundle.group_id in self.agenda.groups
        return any(_has_use_for(ask, node) for node in self.freed)

    def _serve(self, demand: Demand) -> bool:
        if not self.placer.held.allows(demand):
            return False
        if not isinstance(demand, Leasing):
            return isinstance(demand, Group) and self.placer.place_group(demand)
        if demand.ask not in self.places:
            self.places[demand.ask] = deque(self._places_for(demand.ask))
        places = self.places[demand.ask]
        while places:
            if self.placer.grant(demand, places[0]):
                if demand.ask.spread:
                    insort(places, places.popleft(), key=lambda place: self._turn(place.node_id))
                return True
            places.popleft()
        return False

    def _places_for(self, ask: Ask) -> list[Place]:
        if ask.bundle:
            group = self.state.groups.live[ask.bundle.group_id]
            return [
                Place(placed.node_id, placed.room, BundleKey(group.id, position))
                for position in group.named(ask.bundle.position)
                if (placed := group.usable(position))
            ]
        new = ask in self.agenda.asks
        nodes = open_nodes(self.state, self.state.nodes.live) if new else self.freed
        nodes = sorted(nodes, key=lambda n: (n.id != ask.favourite, n.preference(ask.place)))
        if ask.spread:
            nodes.sort(key=lambda node: self._turn(node.id))
        return [Place(node.id, node.room) for node in nodes]

    def _turn(self, node_id: str) -> tuple[int, int]:
        node = self.state.nodes.live[node_id]
        return node.spread_leases, node.last_spread


def _honour_earmarks(turn: Turn, nodes: list[Node]) -> None:
    """A new node first serves what it was bought for. That beats age, but not priority."""
    state, groups = turn.state, {}
    placer = Placer(turn, current_holds(state, complete_too=True))
    for node in nodes:
        leases: list[Leasing] = []
        for earmark in state.instances.live[node.info.instance_id].earmarks:
            demand = state.demand(earmark.demand_id)
            if demand is None or not demand.unmet or _outranked(state, demand, node):
                continue
            if isinstance(demand, Group):
                groups[demand.id] = demand
            elif isinstance(demand, Leasing) and not demand.ask.bundle:
                leases += [demand] * min(earmark.count, demand.unmet)
        placer.grant_together(leases, node)
    for group in groups.values():
        placer.place_group(group)


def _outranked(state: State, demand: Demand, node: Node) -> bool:
    return any(
        queue[0].priority > demand.priority and _has_use_for(ask, node) and allows(state, ask)
        for ask, queue in state.queues.items()
    )


def _has_use_for(ask: Ask | GroupAsk, node: Node) -> bool:
    if isinstance(ask, GroupAsk):
        return any(copies(node.room, shape) for shape in set(ask.bundles))
    return not ask.bundle and copies(node.room, ask.place) > 0
