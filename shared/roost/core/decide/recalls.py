"""When a home must stop reusing a lease. The task that runs on it always finishes."""

from collections.abc import Iterator, Mapping

from roost.core.allowances import allowances, allows, charge, times_allowed
from roost.core.busy_hold import Held, comes_after
from roost.core.demands import Ask, Backlog, Demand, GroupAsk
from roost.core.fit import UNLIMITED, copies
from roost.core.nodes import Lease, LeaseState
from roost.core.reasons import Outlook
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
        """Whether it has some of what the hold on its node still lacks."""
        allocations = self.held.allocations.get(lease.node_id)
        if not allocations or lease.bundle or not self.held.binds(backlog):
            return False
        room = self.state.nodes.live[lease.node_id].room.copy()
        lacking = {name for each in allocations for name in room.take_what_is_free(each)}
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
                rooms = {id: r.copy() for id, r in allowances(self.state, ask.accounts).items()}
                charge({id: rooms[id] for id in lease.accounts if id in rooms}, lease.held, -1)
                if times_allowed(rooms, ask):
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
                shapes = (shape for shape in set(demand.ask.shapes) if copies(empty, shape))
                if any(shape.amount(name) for shape in shapes for name, _ in lease.held):
                    return demand
        return None


def _shares_room(ask: Ask | GroupAsk, lease: Lease) -> bool:
    wanted = ask.bundle if isinstance(ask, Ask) else None
    if wanted is None or lease.bundle is None:
        return wanted is lease.bundle
    return wanted.group_id == lease.bundle.group_id and wanted.position in (
        ANY_BUNDLE,
        lease.bundle.position,
    )


def _is_ahead(demand: Demand, backlog: Backlog) -> bool:
    # A backlog with nothing queued would reuse its lease for a task that is younger than any.
    return demand.rank < (backlog.rank if backlog.queued else backlog.rank._replace(age=UNLIMITED))
