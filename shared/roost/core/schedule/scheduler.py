"""Serves waiting demand in the order of service, at the end of each turn of the GCS leader.

After a pass, nothing that is queued can be placed. So the next pass needs to look only at the asks,
nodes and groups that the fold has since put in `state.dirty`.
"""

from collections import Counter
from functools import cached_property
from itertools import islice

from roost.core.fit.resources import copies
from roost.core.fold.turn import Turn
from roost.core.schedule.placer import Placer, Target
from roost.core.schedule.targets import BestNodes, ListedTargets
from roost.core.state.cluster import DirtySet, State
from roost.core.state.demands import Ask, BundleKey, Demand, Group, GroupAsk, LeaseDemand
from roost.core.state.earmarked_nodes import current_earmarks
from roost.core.state.job_limits import allows
from roost.core.state.node_index import EVERY_NODE
from roost.core.state.nodes import Node
from roost.core.state.order import is_more_urgent
from roost.core.state.placement import open_nodes
from roost.core.state.waiting import ServiceOrder, rehearse


def schedule(turn: Turn) -> None:
    """Grant every lease and place every group that fits, and clear the dirty set."""
    state, turn.trigger_id = turn.state, "scheduler"
    if state.leader_local.withholds_grants(turn.now_ms):
        return
    if state.moves and state.queues:
        _honour_moves(turn)
    if state.dirty.arrivals:
        _honour_earmarks(turn, open_nodes(state, state.dirty.arrivals))
    # Placing a group opens its bundles and ends its earmarks, which calls for another round.
    while True:
        if state.nominations:
            _honour_nominations(turn)
        dirty, earmarked = state.dirty, current_earmarks(state)
        pairs = {(id, earmark.group.id) for id, each in earmarked.items() for earmark in each}
        # An earmark can lapse with no event, which frees its node for other work.
        dirty.nodes.update(id for id, _ in dirty.earmarked - pairs if id in state.nodes.live)
        if dirty.accounts:
            dirty.asks.update(a for a in state.queues if not dirty.accounts.isdisjoint(a.accounts))
        state.dirty = DirtySet(earmarked=pairs)
        if not (dirty.asks or dirty.nodes or dirty.groups):
            return
        Round(Placer(turn, earmarked), dirty).run()


class Round:
    """One pass over the queues, for one dirty set."""

    def __init__(self, placer: Placer, dirty: DirtySet) -> None:
        self.placer, self.state, self.dirty = placer, placer.state, dirty
        self.freed = open_nodes(self.state, dirty.nodes)
        # By ask, and by queue if something is earmarked or held, as that may bind only some queues.
        self.targets: dict[tuple[Ask, str], BestNodes | ListedTargets] = {}

    def run(self) -> None:
        """Serve demands in order, then earmarked groups and those exempt from the hold."""
        queues, dirty = self.state.queues, self.dirty
        asks = queues if self.freed or dirty.groups else dirty.asks
        order = ServiceOrder(
            self.state.waiting, self.state.shares, filter(self._worth_trying, asks)
        )
        while first := order.pop():
            ask, demand = first
            if self.serve(demand):
                order.served(ask, demand.share_key)
        # A group may use its earmarked nodes, so it can fit where an equal one ahead of it did not.
        with_earmarks = {
            earmark.group.id: earmark.group
            for each in self.placer.earmarked.values()
            for earmark in each
        }
        for group in sorted(with_earmarks.values(), key=self.state.shares.position):
            if group.unmet and self._worth_trying(group.ask):
                self.placer.place_group(group)
        # The same goes for the demand with the hold, and for what the work in its way waits for.
        for demand in sorted(self.placer.held.exempt.values(), key=self.state.shares.position):
            if demand.unmet and self._worth_trying(demand.ask):
                self.targets = {}
                while demand.unmet and self.serve(demand):
                    pass

    def _worth_trying(self, ask: Ask | GroupAsk) -> bool:
        """True if the ask is new, or if something that it could use has been freed."""
        if ask in self.dirty.asks:
            return True
        if isinstance(ask, Ask) and ask.bundle:
            return ask.bundle.group_id in self.dirty.groups
        return any(_has_use_for(ask, node) for node in self.freed)

    def serve(self, demand: Demand) -> bool:
        """Grant a demand one lease, or place it if it is a group. True if that was done."""
        if not self.placer.held.allows(demand):
            return False
        if not isinstance(demand, LeaseDemand):
            return isinstance(demand, Group) and self.placer.place_group(demand)
        ask = demand.ask
        key = ask, demand.queue if self.placer.earmarked or self.placer.held.claimant else ""
        if (targets := self.targets.get(key)) is None:
            targets = self.targets[key] = self._targets_for(ask)
        while target := targets.first():
            if self.placer.grant(demand, target):
                targets.note_grant()
                return True
            targets.drop_first()
        return False

    def _targets_for(self, ask: Ask) -> BestNodes | ListedTargets:
        """Return the bundles that the ask names, or else the nodes where it may fit."""
        state = self.state
        if ask.bundle:
            group = state.groups.live[ask.bundle.group_id]
            bundles = (
                Target(placed.node_id, placed.resources, BundleKey(group.id, position))
                for position in group.named(ask.bundle.position)
                if (placed := group.usable(position))
            )
            return ListedTargets(state, ask, bundles)
        index, shape = state.node_index, ask.to_place
        among = EVERY_NODE if ask in self.dirty.asks else self._freed_mask
        masks = [among]
        if ask.preferred_node_id:
            preferred = among & index.named(state.nodes.live, [ask.preferred_node_id])
            masks = [preferred, among & ~preferred]
        if ask.spread:
            nodes = (node for mask in masks for node in index.fitting(state, shape, mask))
            return ListedTargets(state, ask, (Target(node.id, node.resources) for node in nodes))
        return BestNodes(state, [(each, mask) for each in shape.by_choice() for mask in masks])

    @cached_property
    def _freed_mask(self) -> int:
        return self.state.node_index.named(self.state.nodes.live, self.dirty.nodes)


def _honour_nominations(turn: Turn) -> None:
    """Serve the demands whose victims have left, before any other."""
    state, placer = turn.state, Placer(turn, {})
    nodes, accounts = state.dirty.nodes, state.dirty.accounts
    if not (nodes or accounts):
        return
    for demand in filter(None, list(map(state.demand, state.nominations))):
        has_more_cap = not accounts.isdisjoint(demand.ask.accounts)
        for nomination in state.nominations[demand.id]:
            if has_more_cap or any(place.node_id in nodes for place in nomination.places):
                placer.serve_nominated(demand, nomination)


def _honour_moves(turn: Turn) -> None:
    """Send the leases of work that has left its node to where its move found room for them.

    They come one by one and in any order, so the scheduler's own choices might leave the last none.
    """
    state = turn.state
    for move in state.moves.values():
        for each in move.destinations if move.HasField("drained_ms") else ():
            demand, node = state.lease_demand(each.demand_id), state.target_node(each.target_id)
            if not (demand and demand.unmet and node) or node.drain:
                continue
            placer = Placer(turn, current_earmarks(state))
            moved = sum(id > move.last_lease and id in demand.leases for id in node.leases)
            for _ in range(min(each.count - moved, demand.unmet)):
                if placer.held.allows(demand):
                    placer.grant(demand, Target(node.id, node.resources))


def _honour_earmarks(turn: Turn, nodes: list[Node]) -> None:
    """Have new nodes first serve what they were launched for.

    An earmark goes before older demand, but not before more urgent demand.
    """
    state, groups = turn.state, {}
    placer = Placer(turn, current_earmarks(state, include_complete=True))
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
        placer.grant_together(_shared_out(state, leases), node)
    for group in groups.values():
        placer.place_group(group)


def _shared_out(state: State, leases: list[LeaseDemand]) -> list[LeaseDemand]:
    """Give a node's earmarked leases to the jobs that want the same, in the order of service.

    A plan serves each backlog whole, so its earmarks alone would give one job every new node.
    """
    if len(state.waiting.by_job) < 2:
        return leases
    shared: list[LeaseDemand] = []
    for wanted, count in Counter(each.ask._replace(accounts=()) for each in leases).items():
        asks = [ask for ask in state.queues if ask._replace(accounts=()) == wanted]
        earmarked = [each for each in leases if each.ask in asks]
        if sum(len(jobs) for ask in asks for jobs in state.waiting.by_ask[ask].values()) < 2:
            shared += earmarked
            continue
        turns = rehearse(state.waiting, state.shares, (ask for ask in asks if allows(state, ask)))
        shared += [each for _, each, _ in islice(turns, count) if isinstance(each, LeaseDemand)]
    return shared


def _outranked(state: State, demand: Demand, node: Node) -> bool:
    """True if more urgent demand waits that could use the node."""
    return any(
        is_more_urgent(first, demand) and _has_use_for(ask, node) and allows(state, ask)
        for ask, first in state.waiting.firsts(state.usage)
    )


def _has_use_for(ask: Ask | GroupAsk, node: Node) -> bool:
    if isinstance(ask, GroupAsk):
        return any(copies(node.resources, shape) for shape in set(ask.bundles))
    return not ask.bundle and copies(node.resources, ask.to_place) > 0
