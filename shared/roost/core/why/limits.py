"""JOB_LIMIT in words."""

from roost.core.allowances import allowances, allows, charge, cost_of, times_allowed
from roost.core.busy_hold import Held
from roost.core.demands import Ask, GroupAsk, Job
from roost.core.fit import Room
from roost.core.quantities import format_amounts
from roost.core.reasons import Wording
from roost.core.state import State
from roost.core.why.holders import lease_title, tally
from roost.core.why.phrases import listed, needs, sentence


def job_limit(state: State, ask: Ask | GroupAsk) -> Wording:
    cost = dict(cost_of(ask))
    jobs = [state.jobs.live[id] for id in allowances(state, ask.accounts)]
    jobs = [job for job in jobs if cost.keys() & job.spec.max_resources.keys()]
    caps = [
        f"{job.title} may hold at most {format_amounts(sorted(job.spec.max_resources.items()))}, "
        f"which goes to {_users(state, job, ask)}"
        for job in jobs
    ]
    detail, held = f"{needs(ask)} {sentence(listed(caps, '; ', '; '))}", Held(state)
    if held.holder and any(job.id in held.accounts for job in jobs):
        detail += f" What frees under the cap is held for {held.holder.title}."
    fix = "Wait for that work to end, or start the job with a larger max_resources."
    if any(_command_leaves_too_little(job, ask) for job in jobs):
        detail += " The job's own command keeps its part until the job ends."
        fix = "Submit the command with fewer resources of its own, or with a larger cap."
    return Wording(detail, fix)


def _command_leaves_too_little(job: Job, ask: Ask | GroupAsk) -> bool:
    rooms = {job.id: Room(dict(job.spec.max_resources), {}, {})}
    charge(rooms, job.ask.hold.amounts, len(job.leases))
    return not times_allowed(rooms, ask)


def _users(state: State, job: Job, ask: Ask | GroupAsk) -> str:
    capped = dict(cost_of(ask)).keys() & job.spec.max_resources.keys()
    titles = [
        lease_title(state, lease)
        for lease in state.leases.values()
        if job.id in lease.accounts and capped & dict(lease.held).keys()
    ]
    titles += [
        group.title
        for group in state.groups.live.values()
        if job.id in group.accounts
        if any(group.bundles[index].amount(name) for index in group.placed for name in capped)
    ]
    ahead = "its work that is ahead in line"
    if not titles:
        return ahead
    return f"{tally(titles)}, and to {ahead}" if allows(state, ask) else tally(titles)
