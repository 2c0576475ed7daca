"""A job's cap is a room that its leases and bundles are taken from, beside their node's.

A demand's *accounts* are the capped jobs that it counts against: its own, and those that started
it. Work inside a bundle has none, as the bundle is counted whole.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from roost.core.fit.resources import UNLIMITED, FreeResources, copies
from roost.core.model.shapes import Shape
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk

Amounts = Iterable[tuple[str, int]]
# By job id.
Allowances = Mapping[str, FreeResources]


def accounts_of(state: State, job_id: str) -> tuple[str, ...]:
    job = state.jobs.live.get(job_id)
    return tuple(allowances(state, job.accounts)) if job and job.accounts else ()


def allowances(state: State, accounts: Iterable[str]) -> dict[str, FreeResources]:
    """What is left under each cap. A job that has ended caps nothing."""
    jobs = (state.jobs.live.get(id) for id in accounts)
    return {job.id: job.allowance for job in jobs if job and job.allowance}


def allowances_after(
    state: State, accounts: Iterable[str], ended: Iterable[tuple[tuple[str, ...], Amounts]]
) -> dict[str, FreeResources]:
    """What would be left if some (accounts, amounts) were given back."""
    remaining = {id: allowance.copy() for id, allowance in allowances(state, accounts).items()}
    for charged, amounts in ended if remaining else ():
        charge({id: remaining[id] for id in charged if id in remaining}, amounts, -1)
    return remaining


def charge(remaining: Allowances, amounts: Amounts, times: int = 1) -> None:
    """A negative `times` gives back. Only a task that resumes ever overdraws."""
    for name, units in amounts if remaining else ():
        for allowance in remaining.values():
            if name in allowance.amounts:
                allowance.lend(name, -units * times)


def cost_of(ask: Ask | GroupAsk) -> tuple[tuple[str, int], ...]:
    if isinstance(ask, Ask):
        return ask.to_run.amounts
    total: Counter[str] = Counter()
    for shape, count in Counter(ask.bundles).items():
        total.update({name: units * count for name, units in shape.amounts})
    return tuple(sorted(total.items()))


def times_allowed(remaining: Allowances, ask: Ask | GroupAsk) -> int:
    cost = cost_of(ask) if remaining else ()
    capped = (
        (allowance, tuple(each for each in cost if each[0] in allowance.amounts))
        for allowance in remaining.values()
    )
    return min(
        (copies(allowance, Shape(amounts)) for allowance, amounts in capped), default=UNLIMITED
    )


def allows(state: State, ask: Ask | GroupAsk) -> bool:
    return not ask.accounts or times_allowed(allowances(state, ask.accounts), ask) > 0
