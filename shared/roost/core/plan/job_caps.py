"""Decides how much of each waiting demand its job's `max_resources` cap lets the planner see.

Nodes are launched only for what is within the caps, as the rest could not run on them.
"""

from collections.abc import Callable

from roost.core.plan.inputs import assignable_counts, running_and_starting
from roost.core.plan.problem import Request
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk
from roost.core.state.holds import HeldCapacity
from roost.core.state.job_limits import allowances, charge, cost_of, times_allowed
from roost.core.state.order import (
    job_limit_order,
)


def counts_within_caps(state: State, possible: Callable[[Ask | GroupAsk], bool]) -> dict[str, int]:
    """Return, by id, how much of each capped demand its jobs' caps allow, serving them in turn."""
    asks = [ask for ask in state.queues if ask.accounts and possible(ask)]
    accounts = {id for ask in asks for id in ask.accounts}
    left = {id: allowance.copy() for id, allowance in allowances(state, accounts).items()}
    waiting = [(demand, ask) for ask in asks for demand in state.queues[ask]]
    held, counts = HeldCapacity(state), {}
    assignable_left = _assignable_under_caps(state, asks)
    waiting.sort(
        key=lambda pair: job_limit_order(pair[0], held.binds(pair[0]), pair[0] is held.claimant)
    )
    for demand, ask in waiting:
        remaining = {id: left[id] for id in ask.accounts if id in left}
        counts[demand.id] = min(demand.unmet, times_allowed(remaining, ask))
        # What no node can take uses none of the cap, so it must not stop a launch for the rest.
        assigned = min(counts[demand.id], assignable_left[ask])
        assignable_left[ask] -= assigned
        # The hold keeps the cost of one lease or group under the caps, even without a node.
        charged = max(assigned, 1) if demand is held.claimant else assigned
        charge(remaining, cost_of(ask), charged)
    return counts


def _assignable_under_caps(state: State, asks: list[Ask | GroupAsk]) -> dict[Ask | GroupAsk, int]:
    """Return how many of each ask its caps allow and nodes could take, if nothing else waited."""
    requests = []
    for ask in asks:
        wanted = sum(demand.unmet for demand in state.queues[ask])
        requests.append(
            Request(ask, min(wanted, times_allowed(allowances(state, ask.accounts), ask)))
        )
    counts = assignable_counts(state, requests, running_and_starting(state)) if asks else []
    return dict(zip(asks, counts, strict=True))
