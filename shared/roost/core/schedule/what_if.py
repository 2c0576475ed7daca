"""The one what-if: where work would go if some leases, groups or nodes were gone.

Preemption, consolidation and Serve ask here, and the answers come from the scheduler's and the
planner's own code. A trial changes the state in place, so it costs only what it touches, and it
puts everything back when it ends. It emits no event.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from roost.core.fit.resources import FreeResources
from roost.core.fold.leases import granted_lease
from roost.core.fold.turn import Turn
from roost.core.model.states import GroupState, NodeState
from roost.core.plan.forecast import Forecast
from roost.core.plan.inputs import planning_inputs
from roost.core.plan.job_caps import counts_within_caps
from roost.core.schedule.pins import obstacle_to
from roost.core.schedule.placer import Placer
from roost.core.schedule.scheduler import Round
from roost.core.state.cluster import DirtySet, Nomination, Place, State
from roost.core.state.demands import (
    Ask,
    BundleKey,
    Demand,
    Group,
    GroupAsk,
    LeaseDemand,
    Reservation,
    ShareKey,
)
from roost.core.state.earmarked_nodes import current_earmarks
from roost.core.state.job_limits import allowances, charge
from roost.core.state.nodes import Drain, Lease, Node
from roost.core.state.placement import allocation_of
from roost.core.state.usage import Amounts
from roost.core.state.victims import places_of
from roost.core.state.waiting import ServiceOrder
from roost.internal import events_pb2 as events


class _RemovedBundle(NamedTuple):
    """A bundle that a trial has taken away, with the leases that were inside it."""

    position: int
    reservation: Reservation
    leases: list[Lease]


@contextmanager
def what_if(state: State, without: Iterable[Lease | Group | Node] = ()) -> Iterator["Trial"]:
    """Yield a trial in which these are gone.

    Inside it, the nodes, the shares and the caps of `state` show the hypothesis, and no event may
    be emitted. Trials may be nested.
    """
    trial = Trial(state)
    try:
        for each in list(without):
            trial.remove(each)
        yield trial
    finally:
        trial.roll_back()


class _UnloggedTurn(Turn):
    """A turn that only collects what the scheduler decides."""

    def emit(self, event: events.Event) -> None:
        self.events.append(event)


class Trial:
    """A hypothesis about the cluster, which can be extended and asked. `what_if` makes one."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._new_lease_ids: list[int] = []
        self._removed_leases: dict[int, Lease] = {}
        self._removed_bundles: dict[str, list[_RemovedBundle]] = {}
        # By a record's identity and a field's name: the record, and the field's real value.
        self._saved: dict[tuple[int, str], tuple[object, Any]] = {}
        self._changed_nodes: dict[str, Node] = {}
        self._changed_shares: set[ShareKey] = set()
        self._awaited, self._revoked = state.awaited, state.revoked

    def fits(self, demand: Demand) -> bool:
        """True if the scheduler would grant a demand one more lease, or place it if a group."""
        nominations = self.state.nominations.get(demand.id, ())
        if any(self._decision_in(demand, each) for each in nominations):
            return True
        return self._decision_on(self._as_served(demand)) is not None

    def place(self, demand: Demand) -> list[Place]:
        """Serve a demand once as the scheduler would, so that later questions find that taken.

        Return the place of its lease or of each unplaced bundle, or [] if it does not fit. The
        demand need not be waiting.
        """
        if places := self._serve_a_nomination(demand):
            return places
        demand = self._as_served(demand)
        if (event := self._decision_on(demand)) is None:
            return []
        if isinstance(demand, LeaseDemand):
            place = self._grant(demand, event.lease_granted)
            if (hold := self.state.busy_hold) and hold.demand_id == demand.id:
                self._own(self.state, "busy_hold")
                self.state.busy_hold = hold.after_grant(*place)
            if nominations := self.state.nominations.get(demand.id):
                self._set_nominations(demand.id, nominations[: self._still_unmet(demand)])
            return [place]
        self._keep_nothing_for(demand)
        return self._reserve(self.state.groups.live[demand.id], event.group_placed)

    def set_aside_holds(self) -> None:
        """Keep nothing for any demand: there is no hold, and no nomination."""
        self._own(self.state, "busy_hold", "nominations")
        self.state.busy_hold, self.state.nominations = None, {}

    def place_nominated(self, demand: Demand, nomination: Nomination) -> bool:
        """Serve a demand in just its nominated places. False if it cannot be."""
        if (event := self._decision_in(demand, nomination)) is None:
            return False
        if isinstance(demand, LeaseDemand):
            self._grant(demand, event.lease_granted)
        else:
            self._reserve(self.state.groups.live[demand.id], event.group_placed)
        return True

    def serve_ahead_of(self, demand: Demand) -> None:
        """Serve what fits of the waiting work that goes before a demand in the order of service."""
        state = self.state
        # The order must follow the sums that this trial goes on to change.
        self._own(state, "usage")
        shares = state.shares
        order = ServiceOrder(state.waiting, shares, state.queues)
        done, served = Counter[tuple[Ask | GroupAsk, ShareKey]](), Counter[str]()
        while (first := order.pop()) and shares.position(first[1]) < shares.position(demand):
            ask, ahead = first
            if (unmet := ahead.unmet) and self.place(ahead):
                served[ahead.id] += 1
                done[ask, ahead.share_key] += served[ahead.id] == unmet
                order.served(ask, ahead.share_key, done[ask, ahead.share_key])

    def is_planned(self, demand: Demand, now_ms: int) -> bool:
        """True if the autoscaler would find a waiting demand a node, once the removed have left.

        All waiting work is planned, as some of it may get the places under the caps first.
        """
        state = self.state
        inputs = planning_inputs(state, counts_within_caps(state, lambda _: True))
        unassigned = Forecast(state, now_ms, inputs).after_leaving.plan.unassigned
        for queue, left in zip(inputs.queues, unassigned, strict=True):
            for at, each in enumerate(queue.demands):
                if each is demand:
                    return left < sum(queue.counts[at:])
        return False

    def remove(self, what: Lease | Group | Node) -> None:
        """Take away a lease, a group's bundles, or a node and all that is on it.

        The leases inside a bundle go with it. What has been removed already is left alone.
        """
        if isinstance(what, Node):
            self._remove_node(what)
        elif isinstance(what, Group):
            for position in list(what.placed):
                self._remove_bundle(what, position)
        elif what.id in self.state.nodes.live[what.node_id].leases:
            self._count_lease(what, -1)
            self._removed_leases[what.id] = what

    def put_back(self, what: Lease | Group) -> None:
        """Undo the removal of a lease or a group, in whose room nothing has been placed."""
        if isinstance(what, Lease):
            if self._removed_leases.pop(what.id, None):
                self._count_lease(what, 1)
            return
        for position, reservation, leases in self._removed_bundles.pop(what.id, ()):
            self._count_bundle(what, position, reservation, 1)
            for lease in leases:
                self._count_lease(lease, 1)

    def removed_places(self, what: Lease | Group) -> list[Place] | None:
        """Return what a lease or group would take again if put back. None if it is not removed."""
        if isinstance(what, Lease):
            return places_of(what) if what.id in self._removed_leases else None
        removed = [each.reservation for each in self._removed_bundles.get(what.id, ())]
        return [Place(each.node_id, each.allocation) for each in removed] or None

    def roll_back(self) -> None:
        """Restore the state. `what_if` calls this."""
        state = self.state
        for (_, name), (record, value) in self._saved.items():
            setattr(record, name, value)
        for lease_id in self._new_lease_ids:
            del state.leases[lease_id]
        for node in self._changed_nodes.values():
            state.node_index.note_change(node)
        for key in self._changed_shares:
            state.waiting.note_use(key)

    def _as_served(self, demand: Demand) -> Demand:
        """Return a demand as the scheduler would get it, without a soft pin that cannot be met."""
        if not isinstance(demand, LeaseDemand) or not demand.fallback:
            return demand
        if obstacle_to(self.state, demand.ask):
            return replace(demand, lease_ask=demand.fallback, fallback=None)
        return demand

    def _decision_on(self, demand: Demand) -> events.Event | None:
        """Return the event by which the scheduler would serve a demand, or None."""
        state = self.state
        if isinstance(demand, Group) and not demand.unmet:
            return None
        turn = _UnloggedTurn(state, state.time_ms)
        Round(Placer(turn, current_earmarks(state)), DirtySet(asks={demand.ask})).serve(demand)
        return turn.events[0] if turn.events else None

    def _decision_in(self, demand: Demand, nomination: Nomination) -> events.Event | None:
        """Return the event that would serve a demand in its nominated places, or None."""
        turn = _UnloggedTurn(self.state, self.state.time_ms)
        return turn.events[0] if Placer(turn, {}).serve_nominated(demand, nomination) else None

    def _serve_a_nomination(self, demand: Demand) -> list[Place]:
        """Use up the first of a demand's nominations whose places are free, and return those."""
        nominations = self.state.nominations.get(demand.id, [])
        for at, nomination in enumerate(nominations):
            if self.place_nominated(demand, nomination):
                self._set_nominations(demand.id, nominations[:at] + nominations[at + 1 :])
                return list(nomination.places)
        return []

    def _set_nominations(self, demand_id: str, nominations: list[Nomination]) -> None:
        self._own(self.state, "nominations")
        self.state.nominations[demand_id] = nominations

    def _still_unmet(self, demand: LeaseDemand) -> int:
        """Return how many leases a demand lacks, after those that this trial took and granted."""
        lost = len(demand.leases & self._removed_leases.keys())
        granted = sum(self.state.leases[id].demand_id == demand.id for id in self._new_lease_ids)
        return max(demand.unmet + lost - granted, 0)

    def _grant(self, demand: LeaseDemand, event: events.LeaseGranted) -> Place:
        state, lease = self.state, granted_lease(self.state, demand, event)
        self._own(state, "last_lease")
        state.leases[lease.id], state.last_lease = lease, lease.id
        self._new_lease_ids.append(lease.id)
        self._count_lease(lease, 1)
        if lease.spread:
            state.nodes.live[lease.node_id].last_spread = lease.id
        return Place(lease.node_id, lease.allocation)

    def _reserve(self, group: Group, event: events.GroupPlaced) -> list[Place]:
        places = []
        for placed in event.bundles:
            allocation = allocation_of(group.bundles[placed.index].amounts, placed.devices)
            labels = self.state.nodes.live[placed.node_id].empty.labels
            free = FreeResources.within(allocation, labels)
            reservation = Reservation(placed.node_id, allocation, free, *self.state.moment)
            self._count_bundle(group, placed.index, reservation, 1)
            places.append(Place(placed.node_id, allocation))
        return places

    def _remove_node(self, node: Node) -> None:
        state = self.state
        self._own(self._node(node.id), "state", "drain", "pinned")
        node.pinned = False
        node.state, node.drain = NodeState.DRAINING, Drain(state.sequence, False, True, None)
        if state.busy_hold and node.id in state.busy_hold.allocations:
            self._own(state, "busy_hold")
            state.busy_hold = None
        for demand_id, nominations in list(state.nominations.items()):
            self._set_nominations(demand_id, [x for x in nominations if not x.is_on(node.id)])
        for group_id, position in sorted(node.bundles):
            self._remove_bundle(state.groups.live[group_id], position)
        for id in sorted(node.leases):
            self.remove(state.leases[id])

    def _remove_bundle(self, group: Group, position: int) -> None:
        reservation = group.placed[position]
        leases = [self.state.leases[id] for id in sorted(reservation.leases)]
        for lease in leases:
            self._count_lease(lease, -1)
        self._count_bundle(group, position, reservation, -1)
        removed = _RemovedBundle(position, reservation, leases)
        self._removed_bundles.setdefault(group.id, []).append(removed)
        self._keep_nothing_for(group)

    def _count_lease(self, lease: Lease, times: int) -> None:
        """Enter a lease with its node, its bundle and its caps, or with -1 take it out."""
        state, node = self.state, self._node(lease.node_id)
        id_sets = [node.leases]
        if lease.bundle:
            self._own(reservation := state.reservation(lease.bundle), "resources", "leases")
            id_sets.append(reservation.leases)
        else:
            self._charge(lease, lease.amounts_in_use, times)
        if lease.id in self._revoked:
            self._own(state, "revoked")
            id_sets.append(state.revoked)
        for ids in id_sets:
            (ids.add if times > 0 else ids.discard)(lease.id)
        if lease.id in self._awaited:
            self._own(state, "awaited")
            if state.awaited.pop(lease.id, None) is None:
                state.awaited[lease.id] = self._awaited[lease.id]
        lease.give_back(state.resources_of(lease), -times)
        node.spread_leases += lease.spread * times

    def _count_bundle(self, group: Group, position: int, bundle: Reservation, times: int) -> None:
        """Enter a bundle with its node, its group and its caps, or with -1 take it out."""
        node, key = self._node(bundle.node_id), BundleKey(group.id, position)
        self._own(group, "placed", "state")
        if times > 0:
            group.placed[position] = bundle
            node.bundles.add(key)
        else:
            del group.placed[position]
            node.bundles.remove(key)
        if group.state is not GroupState.REMOVED:
            is_whole = len(group.placed) == len(group.bundles)
            group.state = GroupState.CREATED if is_whole else GroupState.RESCHEDULING
        node.resources.give(bundle.allocation, -times)
        self._charge(group, bundle.allocation.amounts, times)

    def _charge(self, holder: Lease | Group, amounts: Amounts, times: int) -> None:
        state = self.state
        self._own(state, "usage")
        state.usage.add(holder.share_key, amounts, times)
        state.waiting.note_use(holder.share_key)
        self._changed_shares.add(holder.share_key)
        for account in allowances(state, holder.accounts):
            if job := state.jobs.live.get(account):
                self._own(job, "allowance")
            else:
                self._own(state, "queue_allowances")
                state.queue_allowances[account] = state.queue_allowances[account].copy()
        charge(allowances(state, holder.accounts), amounts, times)

    def _keep_nothing_for(self, demand: Demand) -> None:
        if demand.id in self.state.nominations:
            self._set_nominations(demand.id, [])
        if self.state.busy_hold and self.state.busy_hold.demand_id == demand.id:
            self._own(self.state, "busy_hold")
            self.state.busy_hold = None

    def _node(self, id: str) -> Node:
        """Return a node that the caller is about to change."""
        node = self.state.nodes.live[id]
        if id not in self._changed_nodes:
            self._changed_nodes[id] = node
            self._own(node, "resources", "leases", "bundles", "spread_leases", "last_spread")
        self.state.node_index.note_change(node)
        return node

    def _own(self, record: object, *names: str) -> None:
        """Save these fields of a record, once, and give it copies of those that are containers.

        The real containers never change, so a forecast that refers to them stays valid.
        """
        for name in names:
            if (id(record), name) not in self._saved:
                value = getattr(record, name)
                self._saved[id(record), name] = record, value
                if hasattr(value, "copy"):
                    setattr(record, name, value.copy())
