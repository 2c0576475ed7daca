"""Puts the reason JOB_LIMIT into words: which job's max_resources are used up, and by what.

`explainer` calls it. It only reads the state.
"""

from functools import cached_property

from roost.core.explain.asks import needs
from roost.core.explain.holders import lease_title, tally
from roost.core.fit.resources import FreeResources
from roost.core.model.memo import memoized
from roost.core.model.phrases import listed, sentence
from roost.core.model.quantities import format_amounts
from roost.core.model.reasons import Wording
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk, Job
from roost.core.state.holds import HeldCapacity
from roost.core.state.job_limits import allowances, allows, charge, cost_of, times_allowed
from roost.core.state.nodes import Lease


class JobLimitWords:
    """Words JOB_LIMIT for any ask. Valid until the state next changes."""

    def __init__(self, state: State) -> None:
        self._state = state

    def wording(self, ask: Ask | GroupAsk) -> Wording:
        """Say which caps keep the ask waiting, what uses them, and what would help."""
        state, cost = self._state, dict(cost_of(ask))
        jobs = [state.jobs.live[id] for id in allowances(state, ask.accounts)]
        jobs = [job for job in jobs if cost.keys() & job.spec.max_resources.keys()]
        caps = listed([self._cap(job, ask) for job in jobs], "; ", "; ")
        detail, held = f"{needs(ask)} {sentence(caps)}", HeldCapacity(state)
        if held.claimant and any(job.id in held.accounts for job in jobs):
            detail += f" What frees under the cap is held for {held.claimant.title}."
        fix = "Wait for that work to end, or start the job with a larger max_resources."
        if any(_command_leaves_too_little(job, ask) for job in jobs):
            detail += " The job's own command keeps its part until the job ends."
            fix = "Submit the command with fewer resources of its own, or with a larger cap."
        return Wording(detail, fix)

    def _cap(self, job: Job, ask: Ask | GroupAsk) -> str:
        """Say what a job's cap is, and which work it goes to."""
        cap, ahead = job.spec.max_resources, "its work that is ahead in line"
        users = self._users_of(job.id, frozenset(dict(cost_of(ask)).keys() & cap.keys()))
        if users and allows(self._state, ask):
            users += f", and to {ahead}"
        most = format_amounts(sorted(cap.items()))
        return f"{job.title} may hold at most {most}, which goes to {users or ahead}"

    @memoized
    def _users_of(self, job_id: str, capped: frozenset[str]) -> str:
        """Name the leases and groups that have any of a job's capped resources."""
        state = self._state
        leases = (
            x for x in self._leases.get(job_id, ()) if not capped.isdisjoint(dict(x.amounts_in_use))
        )
        titles = [lease_title(state, lease) for lease in leases]
        titles += [
            group.title
            for group in state.groups.live.values()
            if job_id in group.accounts
            if any(group.bundles[index].amount(name) for index in group.placed for name in capped)
        ]
        return tally(titles)

    @cached_property
    def _leases(self) -> dict[str, list[Lease]]:
        """The leases that count against each capped job, by its id."""
        leases: dict[str, list[Lease]] = {}
        for lease in self._state.leases.values():
            for id in lease.accounts:
                leases.setdefault(id, []).append(lease)
        return leases


def _command_leaves_too_little(job: Job, ask: Ask | GroupAsk) -> bool:
    """True if the job's own command leaves too little of its cap for the ask ever to run."""
    left = {job.id: FreeResources(dict(job.spec.max_resources), {}, {})}
    charge(left, job.ask.to_run.amounts, len(job.leases))
    return not times_allowed(left, ask)
