"""Bounds the effort that a simulation spends on steps that look at the whole cluster.

A review or a plan takes time in proportion to the nodes and the work, so one after every event
would make a large run take hours. A real leader spaces its reviews by how long they take. Here
effort is counted and not timed, so that every run gives the same answer.
"""

import sys

from roost.core.state.cluster import State

# Effort is counted in looks at one node.
_AT_FIRST = 600_000
# A workload of so many entries starts with half of that, as the rest of its run takes long too.
_MANY_ENTRIES = 2000
_EARNED_PER_EVENT = 5
_PER_STEP = 30
_PER_WAITING_DEMAND = 4
_PER_WAITING_ASK = 50
_BACKLOGS_PER_LOOK = 8
_PER_NODE_RANKED = 30
_PER_WHAT_IF = 300
# The solver's effort grows with the square of the number of different requests, up to its limits.
_PER_PAIR_SOLVED = 400
_MOST_FOR_A_SOLVE = 200_000
_FIRST_PAUSE_MS = 5_000
_LONGEST_PAUSE_MS = 600_000


class EffortBudget:
    """What one kind of step may still spend. A small run never uses it up."""

    def __init__(self, entries: int | None) -> None:
        """With None for the workload's size, it has no limit."""
        self._at_first, self._spent = sys.maxsize, 0
        if entries is not None:
            self._at_first = _AT_FIRST * _MANY_ENTRIES // (_MANY_ENTRIES + entries)

    def allows(self, events: int) -> bool:
        """True if another step may be taken, after so many arrivals, starts and ends of work."""
        return self._spent <= self._earned(events)

    def pause_ms(self, events: int) -> int:
        """Return the virtual time to leave between steps that cannot be left out.

        It is 0 within the budget, and grows steeply with the overdraft.
        """
        if self.allows(events):
            return 0
        pause_ms = _FIRST_PAUSE_MS * self._spent**3 // self._earned(events) ** 3
        return min(pause_ms, _LONGEST_PAUSE_MS)

    def _earned(self, events: int) -> int:
        return self._at_first + max(events, 1) * _EARNED_PER_EVENT

    def spend(self, state: State) -> None:
        """Count one step on this state."""
        self._spent += _PER_STEP + len(state.nodes.live) + len(state.backlogs)
        for queue in state.queues.values():
            self._spent += _PER_WAITING_ASK + _PER_WAITING_DEMAND * len(queue)

    def spend_on_search(self, state: State, ranked: int, attempts: int) -> None:
        """Count one search for moves, which ranked so many nodes and asked so many what-ifs."""
        self._spent += len(state.backlogs) // _BACKLOGS_PER_LOOK
        self._spent += _PER_NODE_RANKED * ranked + _PER_WHAT_IF * attempts

    def spend_on_solver(self, requests: int) -> None:
        self._spent += min(_PER_PAIR_SOLVED * requests**2, _MOST_FOR_A_SOLVE)
