"""The arithmetic of a job's `max_resources` cap.

A job's *allowance* is what its cap leaves. It is a `FreeResources`, which the job's leases and
bundles are taken from as well as from their node's. A demand's *accounts* are the capped jobs that
it counts against: its own, and those that started it. Work inside a bundle has none, as the bundle
is counted whole.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from roost.core.fit.resources import UNLIMITED, FreeResources, copies
from roost.core.model.shapes import Shape
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk

Amounts = Iterable[tuple[str, int]]
# What each capped job's cap leaves, by job id.
Allowances = Mapping[str, FreeResources]


def accounts_of(state: State, job_id: str) -> tuple[str, ...]:
    """Return the accounts of a job's new demand: the live capped jobs that it counts against."""
    job = state.jobs.live.get(job_id)
    return tuple(allowances(state, job.accounts)) if job and job.accounts else ()


def allowances(state: State, accounts: Iterable[str]) -> dict[str, FreeResources]:
    """Return what is left under each cap, by job id. A job that has ended caps nothing."""
    jobs = (state.jobs.live.get(id) for id in accounts)
    return {job.id: job.allowance for job in jobs if job and job.allowance}


def allowances_after(
    state: State, accounts: Iterable[str], ended: Iterable[tuple[tuple[str, ...], Amounts]]
) -> dict[str, FreeResources]:
    """Return the allowances as they would be if some (accounts, amounts) were given back."""
    remaining = {id: allowance.copy() for id, allowance in allowances(state, accounts).items()}
    if not remaining:
        return remaining
    for charged, amounts in ended:
        charge({id: remaining[id] for id in charged if id in remaining}, amounts, -1)
    return remaining


def charge(remaining: Allowances, amounts: Amounts, times: int = 1) -> None:
    """Subtract amounts from each allowance that caps them. A negative `times` gives them back.

    An allowance goes below zero only when a blocked task resumes and takes back its CPU.
    """
    if not remaining:
        return
    for name, units in amounts:
        for allowance in remaining.values():
            if name in allowance.amounts:
                allowance.lend(name, -units * times)


def cost_of(ask: Ask | GroupAsk) -> tuple[tuple[str, int], ...]:
    """Return what one lease, or all of a group's unplaced bundles, count against a cap."""
    if isinstance(ask, Ask):
        return ask.to_run.amounts
    total: Counter[str] = Counter()
    for shape, count in Counter(ask.bundles).items():
        total.update({name: units * count for name, units in shape.amounts})
    return tuple(sorted(total.items()))


def times_allowed(remaining: Allowances, ask: Ask | GroupAsk) -> int:
    """Return how many of an ask fit under all of the allowances."""
    times = UNLIMITED
    if not remaining:
        return times
    cost = cost_of(ask)
    for allowance in remaining.values():
        capped = tuple(each for each in cost if each[0] in allowance.amounts)
        times = min(times, copies(allowance, Shape(capped)))
    return times


def allows(state: State, ask: Ask | GroupAsk) -> bool:
    """True if one more of an ask fits under its jobs' caps."""
    return not ask.accounts or times_allowed(allowances(state, ask.accounts), ask) > 0
