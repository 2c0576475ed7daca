"""The arithmetic of caps: a job's `max_resources`, and a queue's `limit`.

An *allowance* is what a cap leaves. It is a `FreeResources`, which leases and bundles are taken
from as well as from their node's. A demand's *accounts* name the caps that it counts against: its
job's, those of the jobs that started it, and its queue's while that has a limit. Work inside a
bundle has none, as the bundle is counted whole.
"""

from collections.abc import Iterable, Mapping

from roost.core.fit.resources import UNLIMITED, FreeResources, copies
from roost.core.model.shapes import Shape
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk
from roost.core.state.usage import Amounts, cost_of

# What each cap leaves, by account.
Allowances = Mapping[str, FreeResources]
# A job's account is its id, in which there is no slash.
_QUEUE_PREFIX = "queue/"


def queue_of(account: str) -> str:
    """Return the name of the queue that an account stands for, or "" for a job's."""
    return account.removeprefix(_QUEUE_PREFIX) if account.startswith(_QUEUE_PREFIX) else ""


def in_queue(state: State, accounts: tuple[str, ...], queue: str) -> tuple[str, ...]:
    """Return the jobs' accounts among these, and this queue's if it has a limit."""
    of_jobs = tuple(account for account in accounts if not queue_of(account))
    return (*of_jobs, _QUEUE_PREFIX + queue) if state.spec.queue(queue).limit else of_jobs


def accounts_of(state: State, job_id: str) -> tuple[str, ...]:
    """Return the accounts of a job's new demand. Once the job has ended, only its queue's."""
    if job := state.jobs.live.get(job_id):
        return tuple(allowances(state, job.accounts)) if job.accounts else ()
    return in_queue(state, (), state.share_key_of(job_id).queue)


def allowances(state: State, accounts: Iterable[str]) -> dict[str, FreeResources]:
    """Return what is left under each cap, by account. A job that has ended caps nothing."""
    found = {}
    for account in accounts:
        job = state.jobs.live.get(account)
        if allowance := job.allowance if job else state.queue_allowances.get(account):
            found[account] = allowance
    return found


def whole_caps(state: State, accounts: Iterable[str]) -> dict[str, FreeResources]:
    """Return the allowances as they would be if nothing were held."""
    found = {}
    for account in allowances(state, accounts):
        queue = queue_of(account)
        cap = state.spec.queue(queue).limit if queue else state.jobs[account].spec.max_resources
        found[account] = FreeResources(dict(sorted(cap.items())), {}, {})
    return found


def queue_allowances(state: State) -> dict[str, FreeResources]:
    """Work out what each queue's limit leaves. One that was lowered may leave less than nothing."""
    found = {}
    for queue in state.spec.queues:
        if queue.limit:
            held = state.usage.by_queue.get(queue.name, {})
            left = {name: units - held.get(name, 0) for name, units in queue.limit.items()}
            found[_QUEUE_PREFIX + queue.name] = FreeResources(left, {}, {})
    return found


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

    An allowance goes below zero when a blocked task resumes and takes back its CPU.
    """
    if not remaining:
        return
    for name, units in amounts:
        for allowance in remaining.values():
            if name in allowance.amounts:
                allowance.lend(name, -units * times)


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
    """True if one more of an ask fits under its caps."""
    return not ask.accounts or times_allowed(allowances(state, ask.accounts), ask) > 0
