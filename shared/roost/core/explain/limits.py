"""Words JOB_LIMIT, QUEUE_LIMIT and QUEUE_SHARE: which cap or share is used up, and by what.

`explainer` calls it. It only reads the state.
"""

from collections.abc import Mapping
from functools import cached_property

from roost.core.explain.asks import needs
from roost.core.explain.holders import lease_title, tally
from roost.core.feasibility.evidence import BehindOtherQueues, OverQueueLimit
from roost.core.fit.resources import FreeResources
from roost.core.model.memo import memoized
from roost.core.model.phrases import listed, sentence
from roost.core.model.quantities import format_amounts, format_units
from roost.core.model.reasons import Wording
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk, Job
from roost.core.state.holds import HeldCapacity
from roost.core.state.job_limits import allowances, allows, charge, queue_of, times_allowed
from roost.core.state.nodes import Lease
from roost.core.state.usage import WHOLE, cost_of


def behind_other_queues(state: State, behind: BehindOtherQueues, busy: Wording) -> Wording:
    """Word QUEUE_SHARE, by adding the queues' shares to the words of BUSY."""

    def share(queue: str) -> str:
        part = state.usage.dominant_share(state.usage.by_queue.get(queue, {})) / WHOLE
        spec = state.spec.queue(queue)
        words = f"{part:.0%} of the cluster with a weight of {format_units(spec.weight)}"
        if spec.guaranteed:
            words += f" and a guarantee of {format_amounts(spec.guaranteed.items())}"
        return words

    others = listed([f"{queue} holds {share(queue)}" for queue in behind.others], "; ", "; ")
    return Wording(
        f"{busy.detail} Queue {behind.queue} has its share: it holds {share(behind.queue)}. Of the "
        f"other queues that wait, {others}.",
        f"{busy.fix} For a larger share, raise the weight or the guarantee of {behind.queue}.",
    )


class LimitWords:
    """Words JOB_LIMIT and QUEUE_LIMIT for any ask. Valid until the state next changes."""

    def __init__(self, state: State) -> None:
        self._state = state

    def of_queue(self, over: OverQueueLimit) -> Wording:
        """Say what a queue's limit is, what uses it, and what would help."""
        ask, limit = over.ask, self._state.spec.queue(over.queue).limit
        if over.is_too_low:
            least = [
                (name, units) for name, units in cost_of(ask) if units > limit.get(name, units)
            ]
            most = format_amounts(limit.items())
            return Wording(
                f"{needs(ask)} Queue {over.queue} may hold at most {most}.",
                f"Raise the limit of queue {over.queue} to {format_amounts(least)} or more, or use "
                "another queue.",
            )
        account = next(filter(queue_of, ask.accounts))
        return Wording(
            f"{needs(ask)} {self._cap(f'Queue {over.queue}', account, limit, ask)}."
            + self._held_under([account]),
            f"Wait for that work to end, or raise the limit of queue {over.queue}.",
        )

    def of_job(self, ask: Ask | GroupAsk) -> Wording:
        """Say which jobs' caps keep the ask waiting, what uses them, and what would help."""
        state, cost = self._state, dict(cost_of(ask))
        jobs = [state.jobs.live[id] for id in allowances(state, ask.accounts) if not queue_of(id)]
        jobs = [job for job in jobs if cost.keys() & job.spec.max_resources.keys()]
        caps = listed(
            [self._cap(job.title, job.id, job.spec.max_resources, ask) for job in jobs], "; ", "; "
        )
        detail = f"{needs(ask)} {sentence(caps)}{self._held_under([job.id for job in jobs])}"
        fix = "Wait for that work to end, or start the job with a larger max_resources."
        if any(_command_leaves_too_little(job, ask) for job in jobs):
            detail += " The job's own command keeps its part until the job ends."
            fix = "Submit the command with fewer resources of its own, or with a larger cap."
        return Wording(detail, fix)

    def _held_under(self, accounts: list[str]) -> str:
        held = HeldCapacity(self._state)
        if not held.claimant or held.accounts.isdisjoint(accounts):
            return ""
        return f" What frees under the cap is held for {held.claimant.title}."

    def _cap(self, title: str, account: str, cap: Mapping[str, int], ask: Ask | GroupAsk) -> str:
        """Say what a cap is, and which work it goes to."""
        ahead = "its work that is ahead in line"
        users = self._users_of(account, frozenset(dict(cost_of(ask)).keys() & cap.keys()))
        if users and allows(self._state, ask):
            users += f", and to {ahead}"
        most = format_amounts(sorted(cap.items()))
        return f"{title} may hold at most {most}, which goes to {users or ahead}"

    @memoized
    def _users_of(self, account: str, capped: frozenset[str]) -> str:
        """Name the leases and groups that have any of an account's capped resources."""
        state = self._state
        leases = (
            x
            for x in self._leases.get(account, ())
            if not capped.isdisjoint(dict(x.amounts_in_use))
        )
        titles = [lease_title(state, lease) for lease in leases]
        titles += [
            group.title
            for group in state.groups.live.values()
            if account in group.accounts
            if any(group.bundles[index].amount(name) for index in group.placed for name in capped)
        ]
        return tally(titles)

    @cached_property
    def _leases(self) -> dict[str, list[Lease]]:
        """The leases that count against each cap, by its account."""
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
