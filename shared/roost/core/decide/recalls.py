"""When a home must stop reusing a lease. The task that runs on it always finishes."""

from collections.abc import Iterator, Mapping
from functools import cache, partial

from roost.core.allowances import allowances, allowances_after, allows, cost_of, times_allowed
from roost.core.busy_hold import Held, comes_after
from roost.core.demands import Ask, Backlog, Demand, GroupAsk
from roost.core.fit import UNLIMITED, copies
from roost.core.nodes import Lease, LeaseState
from roost.core.placement import open_nodes, search_on
from roost.core.reasons import Outlook
from roost.core.search import Placed
from roost.core.shapes import ANY_BUNDLE
from roost.core.state import State
from roost.core.why.explain import Reason
from roost.internal.events_pb2 import Event, LeaseChanged


def recalls(
    state: State, reasons: Mapping[str, list[Reason]], passed_over: list[Demand]
) -> Iterator[Event]:
    claims = _Claims(state, reasons, passed_over)
    for backlog in state.backlogs.values():
        for lease in (state.leases[id] for id in sorted(backlog.leases)):
            if lease.state is LeaseState.GRANTED and (why := claims.on(backlog, lease)):
                yield Event(lease_recalled=LeaseChanged(id=lease.id, detail=why))


class _Claims:
    def __init__(
        self, state: State, reasons: Mapping[str, list[Reason]], passed_over: list[Demand]
    ) -> None:
        self.state, self.passed_over, self.held = state, passed_over, Held(state)
        self._fits_now = cache(partial(_fits_now, state))
        self.wanting_room: dict[Ask | GroupAsk, Demand] = {}
        self.capped: dict[Ask | GroupAsk, Demand] = {}
        for ask, queue in state.queues.items():
            if any(reason.outlook is not Outlook.NEVER for reason in reasons[queue[0].id]):
                (self.wanting_room if allows(state, ask) else self.capped)[ask] = queue[0]

    def on(self, backlog: Backlog, lease: Lease) -> str:
        if self.state.nodes.live[lease.node_id].drain and not lease.bundle:
            return "its node is draining"
        if lease.lent:
            return ""
        if self.held.holder and self._is_held(backlog, lease):
            return f"its place is held for {self.held.holder.title}"
        demand = (
            self._for_room(backlog, lease)
            or self._for_cap(backlog, lease)
            or self._for_a_test(backlog, lease)
        )
        return f"{demand.title} waits for it" if demand else ""

    def _is_held(self, backlog: Backlog, lease: Lease) -> bool:
        """Whether it has some of what the hold still lacks, on its node or under its caps."""
        held, lacking = self.held, set()
        if held.holder is None or lease.bundle or not held.binds(backlog):
            return False
        if allocations := held.allocations.get(lease.node_id):
            room = self.state.nodes.live[lease.node_id].room.copy()
            lacking = {name for each in allocations for name in room.take_what_is_free(each)}
        for left in allowances(self.state, held.accounts.intersection(lease.accounts)).values():
            cost = cost_of(held.holder.ask)
            lacking |= {name for name, units in cost if left.free.get(name, units) < units}
        return any(name in lacking for name, _ in lease.held)

    def _for_room(self, backlog: Backlog, lease: Lease) -> Demand | None:
        for ask, demand in self.wanting_room.items():
            if demand is backlog or not _shares_room(ask, lease):
                continue
            if not backlog.wanted or (_is_ahead(demand, backlog) and self._would_fit(ask, lease)):
                return demand
        return None

    def _would_fit(self, ask: Ask | GroupAsk, lease: Lease) -> bool:
        """If this one lease were not enough, it would only be granted straight back."""
        room = self.state.room_of(lease).copy()
        lease.give_back(room)
        return len(ask.shapes) == 1 and copies(room, ask.shapes[0]) > 0

    def _for_cap(self, backlog: Backlog, lease: Lease) -> Demand | None:
        for ask, demand in self.capped.items() if lease.accounts else ():
            if demand is not backlog and _is_ahead(demand, backlog):
                rooms = allowances_after(self.state, ask.accounts, [(lease.accounts, lease.held)])
                freed = times_allowed(rooms, ask)
                if freed and (self._would_fit(ask, lease) or self._fits_now(ask)):
                    return demand
        return None

    def _for_a_test(self, backlog: Backlog, lease: Lease) -> Demand | None:
        """A lease from before a demand's wait may run one long task or many short ones.

        The first rules out a hold, and the second calls for one. Asking for it back shows which.
        """
        empty = self.state.nodes.live[lease.node_id].empty
        for demand in () if lease.bundle else self.passed_over:
            older = lease.sequence < demand.passed_since.sequence
            if older and comes_after(backlog, demand):
                ask = demand.ask
                same_cap = any(id in ask.accounts for id in lease.accounts)
                shapes = (shape for shape in set(ask.shapes) if same_cap or copies(empty, shape))
                if any(shape.amount(name) for shape in shapes for name, _ in lease.held):
                    return demand
        return None


def _fits_now(state: State, ask: Ask | GroupAsk) -> bool:
    nodes = open_nodes(state, state.nodes.live)
    return isinstance(search_on(ask, nodes, [node.room for node in nodes]), Placed)


def _shares_room(ask: Ask | GroupAsk, lease: Lease) -> bool:
    wanted = ask.bundle if isinstance(ask, Ask) else None
    if wanted is None or lease.bundle is None:
        return wanted is lease.bundle
    return wanted.group_id == lease.bundle.group_id and wanted.position in (
        ANY_BUNDLE,
        lease.bundle.position,
    )


def _is_ahead(demand: Demand, backlog: Backlog) -> bool:
    # Age takes no last lease from one class for another that has some: both are to make progress.
    if len(backlog.leases) == 1 and isinstance(demand, Backlog) and demand.leases:
        return (demand.priority, demand.depth) > (backlog.priority, backlog.depth)
    # A backlog with nothing queued would reuse its lease for a task that is younger than any.
    return demand.rank < (backlog.rank if backlog.queued else backlog.rank._replace(age=UNLIMITED))
