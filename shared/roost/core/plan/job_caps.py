"""Decides how much of each waiting demand the planner may see, under its job's and queue's caps.

Nodes are launched only for what is within the caps, as the rest could not run on them.
"""

from collections.abc import Callable
from typing import NamedTuple

from roost.core.plan.inputs import assignable_counts, running_and_starting
from roost.core.plan.problem import Request
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk
from roost.core.state.holds import HeldCapacity
from roost.core.state.job_limits import allowances, charge, queue_of, times_allowed
from roost.core.state.order import job_limit_order
from roost.core.state.usage import cost_of
from roost.core.state.waiting import in_order


class Allowed(NamedTuple):
    """How much of a demand its caps allow, and whether its queue's limit is the tightest."""

    times: int
    by_its_queue: bool


def counts_within_caps(state: State, possible: Callable[[Ask | GroupAsk], bool]) -> dict[str, int]:
    """Return just the counts of `within_caps`."""
    return {id: allowed.times for id, allowed in within_caps(state, possible).items()}


def within_caps(state: State, possible: Callable[[Ask | GroupAsk], bool]) -> dict[str, Allowed]:
    """Return, by id, how much of each capped demand its caps allow, serving them in turn."""
    asks = [ask for ask in state.queues if ask.accounts and possible(ask)]
    accounts = {id for ask in asks for id in ask.accounts}
    left = {id: allowance.copy() for id, allowance in allowances(state, accounts).items()}
    waiting = in_order(state.waiting, state.shares, asks) if asks else []
    held, counts = HeldCapacity(state), {}
    held.charge_nominated(left)
    assignable_left = _assignable_under_caps(state, asks)
    waiting.sort(key=lambda pair: job_limit_order(held.binds(pair[1]), pair[1] is held.claimant))
    for ask, demand in waiting:
        remaining = {id: left[id] for id in ask.accounts if id in left}
        times = min(state.unnominated(demand), times_allowed(remaining, ask))
        of_jobs = {id: each for id, each in remaining.items() if not queue_of(id)}
        counts[demand.id] = Allowed(times, times < times_allowed(of_jobs, ask))
        # What no node can take uses none of the cap, so it must not stop a launch for the rest.
        assigned = min(times, assignable_left[ask])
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
