"""Who goes first. Every comparison of one demand's claim with another's is stated here.

The order of service is `ServicePosition`: queues by guarantee and then by weighted dominant share;
within a queue, priority; then jobs by dominant share; then `Rank`, the part that no grant changes.
`state.waiting` walks the waiting demand in that order for the scheduler and the planner.

The other functions are the places where policy departs from it: earmarks, the hold for a demand
that was passed, recalls of task leases, and preemption. Nothing else in the core reads a demand's
priority, depth or share to decide an order.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roost.core.fit.resources import UNLIMITED
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.core.model.spec import ClusterSpec
from roost.core.model.states import GroupState
from roost.core.state.demands import Ask, Backlog, Demand, Floor, Group, GroupAsk, Moment
from roost.core.state.usage import WHOLE, ResourceUsage, counted_cost

_Cost = tuple[tuple[str, int], ...]


class Rank(NamedTuple):
    """A demand's position among those of its job. The lowest goes first, and no two are equal."""

    minus_priority: int
    # False for a group that was placed and has to be placed again, which goes before new work.
    is_first_wait: bool
    # Tasks that other tasks have submitted go first, as their parents wait for them.
    minus_depth: int
    age: int


class QueueStanding(NamedTuple):
    """A queue's position among the queues, for some ask. The lowest goes first."""

    has_its_guarantee: bool
    # The part of its guarantee that it holds, or else its dominant share divided by its weight.
    share: int


class ServicePosition(NamedTuple):
    """A demand's position in the order of service. The lowest goes first."""

    standing: QueueStanding
    minus_priority: int
    job_share: int
    rank: Rank


def rank(demand: Demand) -> Rank:
    """Return a demand's position among those of its job."""
    if isinstance(demand, Backlog):
        return Rank(-demand.priority, True, -demand.depth, demand.age)
    was_placed = isinstance(demand, Group) and demand.state is GroupState.RESCHEDULING
    return Rank(-demand.priority, not was_placed, 0, demand.age)


def urgency(demand: Demand) -> int:
    """Return what no earmark or hold in the same queue overrides. The highest goes first."""
    return demand.priority


def is_more_urgent(demand: Demand, other: Demand) -> bool:
    """True if a demand may take what is earmarked or held for the other."""
    return urgency(demand) > urgency(other) and demand.queue == other.queue


def may_preempt_class(demand: Demand, for_guarantee: bool, queue: str, priority: int) -> bool:
    """True if a demand may preempt work of this queue and priority, as far as those decide it."""
    return urgency(demand) > priority if queue == demand.queue else for_guarantee


def is_ordered_by_share(demand: Demand, other: Demand) -> bool:
    """True if shares decide between the two: they are of two queues, or two equally urgent jobs."""
    if demand.share_key == other.share_key:
        return False
    return demand.queue != other.queue or urgency(demand) == urgency(other)


def job_limit_order(makes_way: bool, has_hold: bool) -> tuple[bool, bool]:
    """Return what comes before the order of service when the planner shares out what a cap leaves.

    First comes the demand that the hold does not bind, then the claimant, and last the demand that
    `makes_way` for it.
    """
    return makes_way, has_hold


def hold_order(demand: Demand) -> tuple[int, Moment, Rank]:
    """Return the sort key of the candidates for the hold: most urgent, then longest passed.

    If age came before that, old classes of tasks could hand the one hold round among themselves.
    """
    return -urgency(demand), demand.passed_since, rank(demand)


def makes_way_for(demand: Demand, claimant: Demand) -> bool:
    """True if a demand must keep off what is held, or would be held, for `claimant`."""
    if demand.queue != claimant.queue:
        return True
    if isinstance(claimant, Backlog) and claimant.leases:
        # The claimant already makes progress, so its own job's equally urgent work need not wait.
        return is_more_urgent(claimant, demand) or is_ordered_by_share(claimant, demand)
    if isinstance(demand, Backlog):
        # A backlog that is never empty stays the oldest for ever, so its age counts for nothing.
        return not is_more_urgent(demand, claimant)
    return rank(demand) > rank(claimant)


class Shares:
    """The part of the order that depends on what each queue and job holds. It keeps no cache."""

    def __init__(self, spec: ClusterSpec, usage: ResourceUsage) -> None:
        self.spec, self.usage = spec, usage

    def position(self, demand: Demand) -> ServicePosition:
        """Return a demand's position in the order of service."""
        guaranteed = (
            () if isinstance(demand, Floor) else self.guaranteed_for(demand.queue, demand.ask)
        )
        standing = self.standing(demand.queue, guaranteed)
        job_share = self.usage.job_share(demand.share_key)
        return ServicePosition(standing, -urgency(demand), job_share, rank(demand))

    def guaranteed_for(self, queue: str, ask: Ask | GroupAsk) -> tuple[str, ...]:
        """Return the resources of an ask that a queue has a guarantee of."""
        guaranteed = self.spec.queue(queue).guaranteed
        if not guaranteed:
            return ()
        return tuple(name for name, _ in counted_cost(ask) if name in guaranteed)

    def standing(
        self, queue: str, guaranteed: tuple[str, ...], held: Mapping[str, int] | None = None
    ) -> QueueStanding:
        """Return a queue's standing for an ask with these guaranteed resources.

        It is below its guarantee only while it lacks some of each, so that a guarantee of one
        resource is no claim to all of another. `held` stands in for what the queue holds.
        """
        spec = self.spec.queue(queue)
        held = self.usage.by_queue.get(queue, {}) if held is None else held
        if guaranteed:
            part = max(held.get(name, 0) * WHOLE // spec.guaranteed[name] for name in guaranteed)
            if part < WHOLE:
                return QueueStanding(False, part)
        return QueueStanding(True, self.usage.dominant_share(held, spec.weight))

    def leases_guaranteed(self, demand: Demand) -> int:
        """Return how many more leases a demand gets before its queue has its guarantee."""
        guaranteed = self.spec.queue(demand.queue).guaranteed
        held = self.usage.by_queue.get(demand.queue, {})
        lacking = (
            -((held.get(name, 0) - guaranteed[name]) // units)
            for name, units in counted_cost(demand.ask)
            if name in guaranteed
        )
        return max(min(lacking, default=0), 0)

    def is_within_guarantee(self, queue: str, ask: Ask | GroupAsk) -> bool:
        """True if a queue's guarantee covers an ask, which may then preempt other queues' work.

        It must cover each device too, or a guarantee of CPUs would be a claim to all GPUs.
        """
        guaranteed, cost = self.spec.queue(queue).guaranteed, dict(counted_cost(ask))
        held = self.usage.by_queue.get(queue, {})
        claimed = cost.keys() & {*guaranteed, *DEVICE_RESOURCES}
        return bool(claimed) and all(
            held.get(name, 0) + cost[name] <= guaranteed.get(name, 0) for name in claimed
        )

    def has_borrowed(self, queue: str, amounts: Mapping[str, int]) -> bool:
        """True if a queue could lose these amounts to another's guarantee, and keep its own.

        None of its resources may fall below their guarantee. It may already have too little of
        some, if it keeps enough of another: the victims could then not preempt in their turn.
        """
        guaranteed, held = self.spec.queue(queue).guaranteed, self.usage.by_queue.get(queue, {})
        names = amounts.keys() & guaranteed.keys()
        met = [name for name in names if held.get(name, 0) >= guaranteed[name]]
        return not names or (bool(met) and all(held[n] - amounts[n] >= guaranteed[n] for n in met))

    def may_recall_from(self, demand: Demand, backlog: Backlog) -> bool:
        """True if a waiting demand goes before the next task that would reuse a backlog's lease.

        The backlog is judged as if the lease were gone, so that it cannot recall it in turn.
        """
        cost = counted_cost(backlog.ask)
        if is_more_urgent(backlog, demand) or self.would_break_guarantee(demand, backlog, cost):
            return False
        mine, theirs = self._positions_without(demand, backlog, cost)
        if mine != theirs:
            return mine < theirs
        # Age alone takes no last lease from one class for another that has some. Both must run.
        if len(backlog.leases) == 1 and isinstance(demand, Backlog) and demand.leases:
            return demand.depth > backlog.depth
        return rank(demand) < rank_of_next_task(backlog)

    def is_owed_by(self, demand: Demand, holder: Demand) -> bool:
        """True if by their shares a demand would go first even if `holder` gave up its cost."""
        if not is_ordered_by_share(demand, holder):
            return False
        mine, theirs = self._positions_without(demand, holder, counted_cost(demand.ask))
        # Between queues, only the standing counts.
        return mine < theirs if demand.queue == holder.queue else mine[0] < theirs[0]

    def leases_owed(self, backlog: Backlog, holders: Sequence[Demand], most: int) -> int:
        """Return how many leases, up to `most`, a backlog's share would take from `holders`."""
        shares, cost = Shares(self.spec, self.usage.copy()), counted_cost(backlog.ask)
        for owed in range(most):
            last_first = sorted(holders, key=shares.position, reverse=True)
            holder = next((each for each in last_first if shares.is_owed_by(backlog, each)), None)
            if holder is None:
                return owed
            held = shares.usage.by_job.get(holder.share_key, {})
            taken = [(name, min(units, held.get(name, 0))) for name, units in cost]
            shares.usage.add(holder.share_key, taken, -1)
            shares.usage.add(backlog.share_key, cost)
        return most

    def may_hold_against(self, claimant: Demand, holder: Demand) -> bool:
        """True if a hold for `claimant` may start on what `holder` has.

        Among queues and jobs, a hold must not undo their shares. Work that has nothing yet may go
        past its share once, or large work would never run, but not at the cost of a guarantee.
        """
        if not makes_way_for(holder, claimant):
            return False
        cost = counted_cost(claimant.ask)
        if self.would_break_guarantee(claimant, holder, cost):
            return False
        if not is_ordered_by_share(claimant, holder) or self.is_owed_by(claimant, holder):
            return True
        if isinstance(claimant, Backlog) and claimant.leases:
            return False
        if claimant.queue == holder.queue:
            held = [self.usage.by_job.get(each.share_key, {}) for each in (claimant, holder)]
            mine, theirs = (self.usage.dominant_share(_held_of(each, cost)) for each in held)
            return isinstance(claimant, Backlog) or mine < theirs
        own, other = self._standing_in(claimant, cost), self._standing_in(holder, cost)
        if not own.has_its_guarantee:
            return own < other
        if not self._standing_in(holder, cost, times=1).has_its_guarantee:
            return False
        # Tasks give back what they get, so each class may have a turn.
        return isinstance(claimant, Backlog) or own < other

    def would_break_guarantee(self, demand: Demand, holder: Demand, cost: _Cost) -> bool:
        """True if a demand that borrows would leave `holder`'s queue below its guarantee.

        `cost` is what it would take. If it is preemptible, it would then only be stopped again.
        """
        if demand.queue == holder.queue or not self.spec.queue(holder.queue).guaranteed:
            return False
        is_borrower = not self.is_within_guarantee(demand.queue, demand.ask)
        return is_borrower and not self._standing_in(holder, cost, times=1).has_its_guarantee

    def passes_hold(self, demand: Demand, claimant: Demand) -> bool:
        """True if a demand's guarantee lets it take what is held for a claimant that borrows."""
        return (
            demand.queue != claimant.queue
            and self.is_within_guarantee(demand.queue, demand.ask)
            and not self.is_within_guarantee(claimant.queue, claimant.ask)
        )

    def _positions_without(
        self, demand: Demand, holder: Demand, cost: _Cost
    ) -> tuple[tuple[QueueStanding, int, int], tuple[QueueStanding, int, int]]:
        """Return the positions of both, less their ranks, once `holder` has given up `cost`.

        Only those resources count in the holder's share. Otherwise a job that has the cluster's one
        GPU would lose every CPU to any other job.
        """
        usage, queue = self.usage, holder.queue
        guaranteed = [self.guaranteed_for(each.queue, each.ask) for each in (demand, holder)]
        if demand.queue != queue:
            mine, theirs = (
                self.standing(demand.queue, guaranteed[0]),
                self._standing_in(holder, cost, 1),
            )
        else:
            held = usage.by_queue.get(queue, {})
            held = {**held, **_held_of(held, cost, 1)}
            mine, theirs = (self.standing(queue, each, held) for each in guaranteed)
        own_share = their_share = 0
        if demand.share_key != holder.share_key:
            own_share = usage.job_share(demand.share_key)
            their_share = usage.dominant_share(
                _held_of(usage.by_job.get(holder.share_key, {}), cost, 1)
            )
        return (mine, -urgency(demand), own_share), (theirs, -urgency(holder), their_share)

    def _standing_in(self, demand: Demand, cost: _Cost, times: int = 0) -> QueueStanding:
        """Return the standing of a demand's queue in the resources of `cost`, less `times` that."""
        held = self.usage.by_queue.get(demand.queue, {})
        left, guaranteed = (
            _held_of(held, cost, times),
            self.guaranteed_for(demand.queue, demand.ask),
        )
        if isinstance(demand, Group):
            # A placed group asks for nothing more, so its bundles say what it has.
            guaranteed = self.guaranteed_for(
                demand.queue, GroupAsk(demand.bundles, demand.strategy)
            )
        standing = self.standing(demand.queue, guaranteed, {**held, **left})
        return self.standing(demand.queue, (), left) if standing.has_its_guarantee else standing


def _held_of(held: Mapping[str, int], cost: _Cost, times: int = 0) -> dict[str, int]:
    """Return what is held of the resources of `cost`, once `times` that cost has been given up."""
    return {name: max(held.get(name, 0) - units * times, 0) for name, units in cost}


def rank_of_next_task(backlog: Backlog) -> Rank:
    """Return the rank of the next task that would reuse one of a backlog's leases.

    If the backlog waits for no further lease, that task is younger than any demand.
    """
    own = rank(backlog)
    return own if backlog.queued else Rank(*own[:-1], UNLIMITED)
