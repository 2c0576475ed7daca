"""What the one hold for a BUSY demand means for other work. `decide/starvation.py` makes it."""

from functools import cached_property

from roost.core.awaited import all_awaited
from roost.core.demands import Backlog, Demand
from roost.core.fit import Room
from roost.core.state import State


def comes_after(demand: Demand, other: Demand) -> bool:
    """A backlog that is never empty stays the oldest for ever, so its age counts for nothing."""
    if isinstance(demand, Backlog):
        return demand.priority <= other.priority
    return demand.rank > other.rank


class Held:
    """Good until the hold, or what its nodes' leases wait for, next changes."""

    def __init__(self, state: State) -> None:
        self._state, hold = state, state.busy_hold
        self.holder = state.demand(hold.demand_id) if hold else None
        self.allocations = hold.allocations if hold else {}

    @cached_property
    def exempt(self) -> dict[str, Demand]:
        """The holder, and the work without which its nodes would never empty."""
        state = self._state
        leases = (id for node_id in self.allocations for id in state.nodes.live[node_id].leases)
        return {self.holder.id: self.holder} | all_awaited(state, leases) if self.holder else {}

    def binds(self, demand: Demand) -> bool:
        holder = self.holder
        return holder is not None and comes_after(demand, holder) and demand.id not in self.exempt

    def left_of(self, room: Room, node_id: str) -> Room:
        """What others may take of a node's room."""
        if allocations := self.allocations.get(node_id):
            room = room.copy()
            for allocation in allocations:
                room.take_what_is_free(allocation)
        return room
