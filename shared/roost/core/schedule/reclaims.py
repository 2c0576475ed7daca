"""The policy of preemption: which work gives way, for a guarantee or for a higher priority.

It acts only for demand whose reason says that no launch will serve it. A review calls
`plan_reclaims`, which works in one what-if: the cluster as it will be once the warned work has
gone. There it checks the nominations that stand, finds victims and places for more demand, and last
spares each victim that no nomination needs. So it needs no memory beyond the log.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from roost.core.feasibility.evidence import Foreseen, ReasonsById, WaitReason
from roost.core.fold.turn import Turn
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.schedule.preemptions import call_off, may_call_off, preempt
from roost.core.schedule.victim_search import NeededRoom, VictimSearch, suitability
from roost.core.schedule.what_if import Trial, what_if
from roost.core.state.awaited import all_awaited
from roost.core.state.cluster import Nomination, State
from roost.core.state.demands import Ask, Demand, Group, GroupAsk
from roost.core.state.nodes import Lease
from roost.core.state.order import may_preempt_class, urgency
from roost.core.state.placement import nominations_set
from roost.core.state.usage import cost_of, counted_cost
from roost.core.state.victims import (
    Victim,
    candidates_for,
    demand_of,
    leases_inside,
    lost_with,
    may_preempt,
    protected_until_ms,
    victim_with,
)
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event

# A demand preempts only once it has got nothing for this long, in which recalls of short tasks
# would have served it at no cost.
_PREEMPT_AFTER_MS = 2_000
# Tasks that keep getting some leases, and still lack more, preempt once they have waited this long.
_PREEMPT_AT_LAST_MS = 10_000
# It waits this long for work to end its minimum running time, if that makes for fewer victims.
_WAIT_FOR_FEWER_MS = 10_000
# These bound one review: its searches, its exact tries, its new nominations, and those in all.
_MAX_SEARCHES = 32
_MAX_TRIES = 2000
_MAX_NEW_NOMINATIONS = 100
_MAX_NOMINATIONS = 1000
# The next search is put off by a millisecond for each so many candidates that the last one read,
# and for each of its exact tries.
_CANDIDATES_PER_MS = 5
# If the searches took several reviews, they begin again after this long even if no event comes.
_SEARCH_AGAIN_MS = 10_000

_OWN_CAUSES = (Cause.FOR_GUARANTEE, Cause.FOR_PRIORITY)
_CANNOT_GROW = (
    ReasonCode.BUSY,
    ReasonCode.QUEUE_SHARE,
    ReasonCode.LAUNCH_FAILING,
    ReasonCode.AUTOSCALER_DOWN,
    ReasonCode.DEADLOCK,
    ReasonCode.JOB_LIMIT,
    ReasonCode.QUEUE_LIMIT,
)


@dataclass
class Reclaims:
    """What one review is to do, and when to look again even if no event comes."""

    nominations: dict[str, list[Nomination]] = field(default_factory=dict)
    victims: list[tuple[Victim, Cause]] = field(default_factory=list)
    spared: list[Victim] = field(default_factory=list)
    times_ms: list[int] = field(default_factory=list)
    # When the next search may be made.
    search_ms: int = 0
    # The searches that the next review skips, as others have not had their turn.
    fruitless: frozenset[Hashable] = frozenset()

    @property
    def changes_anything(self) -> bool:
        return bool(self.nominations or self.victims or self.spared)


class _Waiter(NamedTuple):
    """A demand that may preempt, its ask, and for how many leases no launch will come."""

    demand: Demand
    ask: Ask | GroupAsk
    times: int

    @property
    def kind(self) -> tuple[Ask | GroupAsk, str, int]:
        """Waiters of one kind have the same choice of victims."""
        return self.ask, self.demand.queue, urgency(self.demand)


def may_preempt_from_ms(demand: Demand) -> int:
    """Return when a demand has waited for long enough to preempt."""
    return min(
        demand.passed_since.time_ms + _PREEMPT_AFTER_MS,
        demand.waiting_since_ms + _PREEMPT_AT_LAST_MS,
    )


def plan_reclaims(state: State, reasons: ReasonsById, now_ms: int) -> Reclaims:
    """Work out the nominations, warnings and called-off warnings that are due."""
    local = state.leader_local
    plan = Reclaims(search_ms=local.victim_search_ms, fruitless=local.fruitless_searches)
    if not (state.preemptible or state.nominations):
        return plan
    waiters = []
    for waiter in _waiters(state, reasons):
        due_ms = max(may_preempt_from_ms(waiter.demand), plan.search_ms)
        if due_ms <= now_ms:
            waiters.append(waiter)
        else:
            plan.times_ms.append(due_ms)
    warned = [
        victim_with(state, id)
        for id, preemption in state.preemptions.items()
        if preemption.cause.behind.code in _OWN_CAUSES and id in state.preemptible
    ]
    plan.spared = list(_no_longer_borrowed(state, warned))
    spared_ids = {victim.id for victim in plan.spared}
    warned = [victim for victim in warned if victim.id not in spared_ids]
    if waiters or warned or state.nominations:
        waiters.sort(key=lambda waiter: state.shares.position(waiter.demand))
        leaving = [
            *(lease for id in sorted(state.revoked) if not (lease := state.leases[id]).bundle),
            *(group for group in state.groups.live.values() if group.has_ending_bundles),
            *warned,
        ]
        standing = dict(state.nominations)
        with what_if(state, without=leaving) as trial:
            trial.set_aside_holds()
            _Planning(trial, plan, standing, now_ms).run(waiters, warned)
    return plan


def carry_out_reclaims(turn: Turn, plan: Reclaims) -> None:
    turn.state.leader_local.victim_search_ms = plan.search_ms
    turn.state.leader_local.fruitless_searches = plan.fruitless
    for id, nominations in plan.nominations.items():
        turn.emit(Event(nominations_set=nominations_set(id, nominations)))
    for victim in plan.spared:
        call_off(turn, victim)
    for victim, why in plan.victims:
        preempt(turn, victim, why)


def _no_longer_borrowed(state: State, warned: list[Victim]) -> Iterator[Victim]:
    """Yield the victims of a guarantee that their own queue's guarantee has come to cover."""
    if not warned:
        return
    usage = state.usage.copy()
    for demand in filter(None, map(state.demand, state.nominations)):
        usage.add(demand.share_key, counted_cost(demand.ask), len(state.nominations[demand.id]))
    gone: dict[str, Counter[str]] = {}
    for victim in warned:
        if state.preemptions[victim.id].cause.behind.code != Cause.FOR_GUARANTEE:
            continue
        queue, lost = victim.share_key.queue, lost_with(state, victim)
        guaranteed = state.spec.queue(queue).guaranteed
        left = Counter(usage.by_queue.get(queue, {})) - gone.setdefault(queue, Counter())
        covered = [left[name] <= guaranteed[name] for name in lost.keys() & guaranteed.keys()]
        if covered and all(covered) and may_call_off(victim):
            yield victim
        else:
            gone[queue].update(lost)


def _waiters(state: State, reasons: ReasonsById) -> Iterator[_Waiter]:
    """Yield the demands that the cluster cannot grow for, and that have a right to some work."""
    shares, classes = state.shares, state.preemptible_by_class
    for key, by_ask in state.waiting.by_job.items():
        for ask, demands in by_ask.items():
            if isinstance(ask, Ask) and ask.bundle:
                continue
            for_guarantee = shares.is_within_guarantee(key.queue, ask)
            # They are in order of priority, so the first with no right is the last to look at.
            for demand in demands:
                if not any(may_preempt_class(demand, for_guarantee, *each) for each in classes):
                    break
                if isinstance(demand, Group) and (demand.has_ending_bundles or demand.is_warned):
                    continue
                blocked = (each for each in reasons[demand.id] if _is_blocked(each, for_guarantee))
                if times := min(sum(each.times for each in blocked), state.unnominated(demand)):
                    yield _Waiter(demand, ask, times)


def _is_blocked(reason: WaitReason, for_guarantee: bool) -> bool:
    """True if only the end of other work, which nobody has yet asked for, would end this wait."""
    reason = reason.plain
    if reason.outside_queue or reason.outlook is Outlook.NEVER:
        return False
    if reason.code is ReasonCode.BUSY:
        return not (isinstance(reason.evidence, Foreseen) and reason.evidence.planned)
    return reason.code in _CANNOT_GROW or (
        for_guarantee and reason.code is ReasonCode.HELD_FOR_OTHER
    )


class _Planning:
    """Fills in a plan, from a trial in which the work that is leaving has gone."""

    def __init__(
        self, trial: Trial, plan: Reclaims, standing: dict[str, list[Nomination]], now_ms: int
    ) -> None:
        self._trial, self._state, self._now_ms = trial, trial.state, now_ms
        self._plan, self._standing = plan, standing
        self._needed = NeededRoom()
        # By victim id: each new victim, and what it gives way for.
        self._taken: dict[int | str, tuple[Victim, Cause]] = {}
        self._searches: dict[Hashable, VictimSearch] = {}
        self._fruitless = set(plan.fruitless)
        self._has_left_searches_out = False
        self._wanted = Counter[object]()
        self._tries_left = _MAX_TRIES
        self._candidates_read = 0

    def run(self, waiters: list[_Waiter], warned: list[Victim]) -> None:
        plan = self._plan
        for demand in filter(None, map(self._state.demand, self._standing)):
            standing = self._standing[demand.id]
            if len(kept := [each for each in standing if self._keeps(demand, each)]) < len(
                standing
            ):
                plan.nominations[demand.id] = kept
        room = min(_MAX_NEW_NOMINATIONS, _MAX_NOMINATIONS - sum(map(len, self._standing.values())))
        for waiter in waiters:
            self._wanted[waiter.kind] += waiter.times
        for waiter in waiters:
            if len(self._searches) >= _MAX_SEARCHES:
                self._has_left_searches_out = True
                break
            for _ in range(min(waiter.times, room)):
                if waiter.demand.id in self._taken or not self._nominate(waiter):
                    break
                room -= 1
        # A later victim may have made an earlier one needless.
        for victim, why in reversed(self._taken.values()):
            if not self._needed.spares(self._trial, victim):
                plan.victims.append((victim, why))
        plan.victims.reverse()
        plan.spared += [
            victim
            for victim in reversed(warned)
            if may_call_off(victim) and self._needed.spares(self._trial, victim)
        ]
        if waiters:
            self._pace_searches()

    def _pace_searches(self) -> None:
        """Put the next search off by what these cost, and see that each kind gets its turn."""
        plan, now_ms = self._plan, self._now_ms
        tries = _MAX_TRIES - max(self._tries_left, 0)
        plan.search_ms = now_ms + self._candidates_read // _CANDIDATES_PER_MS + tries
        if self._has_left_searches_out:
            plan.fruitless = frozenset(self._fruitless)
            plan.times_ms.append(plan.search_ms + 1)
        elif plan.fruitless:
            plan.fruitless = frozenset()
            plan.times_ms.append(plan.search_ms + _SEARCH_AGAIN_MS)

    def _keeps(self, demand: Demand, nomination: Nomination) -> bool:
        """Place a nomination that stands, unless it cannot be met or its guarantee now is."""
        shares = self._state.shares
        if nomination.for_guarantee and not shares.is_within_guarantee(demand.queue, demand.ask):
            return False
        if is_placed := self._trial.place_nominated(demand, nomination):
            self._needed.add(demand, nomination.places)
        return is_placed

    def _nominate(self, waiter: _Waiter) -> bool:
        """Find the victims and the place for one lease or group. False if that cannot be done."""
        state, demand = self._state, waiter.demand
        for_guarantee = state.shares.is_within_guarantee(demand.queue, waiter.ask)
        victims = self._fewest(waiter, for_guarantee, in_part=False)
        if victims is None and for_guarantee and self._others_have_guarantees(demand):
            victims = self._fewest(waiter, for_guarantee, in_part=True)
        if victims is None or any(
            protected_until_ms(state, each) > self._now_ms or each.id in self._plan.nominations
            for each in victims
        ):
            self._fruitless.update((waiter.kind, for_guarantee, each) for each in (False, True))
            return False
        for search in self._searches.values():
            search.note_change(victims)
        for victim in victims:
            code = Cause.FOR_PRIORITY
            if victim.share_key.queue != demand.queue:
                code = Cause.FOR_GUARANTEE
            why = Cause(code=code, subject=demand.as_subject(), queue=demand.queue)
            self._taken[victim.id] = victim, why
            self._trial.remove(victim)
        if places := self._trial.place(demand):
            self._needed.add(demand, places)
            earlier = self._plan.nominations.get(demand.id, self._standing.get(demand.id, []))
            self._plan.nominations[demand.id] = [*earlier, Nomination(tuple(places), for_guarantee)]
        return bool(places)

    def _fewest(self, waiter: _Waiter, for_guarantee: bool, in_part: bool) -> list[Victim] | None:
        """Return the fewest victims for one lease or group, or None if none are found."""
        demand, key = waiter.demand, (waiter.kind, for_guarantee, in_part)
        if key in self._fruitless:
            return None
        if key not in self._searches:
            classes = self._state.preemptible_by_class
            if not any(may_preempt_class(demand, for_guarantee, *each) for each in classes):
                return None
            candidates = self._candidates(waiter, for_guarantee, in_part)
            self._searches[key] = VictimSearch(
                self._trial, demand, candidates, in_part, self._taken, self._may_try
            )
        return self._searches[key].fewest(demand)

    def _others_have_guarantees(self, demand: Demand) -> bool:
        queues = {queue for queue, _ in self._state.preemptible_by_class} - {demand.queue}
        return any(self._state.spec.queue(queue).guaranteed for queue in queues)

    def _candidates(self, waiter: _Waiter, for_guarantee: bool, in_part: bool) -> list[Victim]:
        """Return the work that may go for a waiter, first that which should go first.

        That is borrowed work before the queue's own, and then the lowest priority, and the
        youngest, which loses least.
        """
        state, demand, now_ms = self._state, waiter.demand, self._now_ms
        by_ms = max(now_ms, may_preempt_from_ms(demand) + _WAIT_FOR_FEWER_MS)
        cost, times = cost_of(waiter.ask), self._wanted[waiter.kind]
        ranked: list[tuple[tuple[object, ...], Victim]] = []
        for victim in candidates_for(state, demand, for_guarantee, in_part):
            self._candidates_read += 1
            if (holder := demand_of(state, victim)) is None or not self._may_go(victim, demand):
                continue
            if (until_ms := protected_until_ms(state, victim)) > now_ms:
                self._plan.times_ms.append(until_ms)
            if until_ms <= by_ms:
                served, size = suitability(state, cost, times, victim)
                age = holder.age, victim.id if isinstance(victim, Lease) else 0
                rank = served, until_ms > now_ms, holder.queue == demand.queue, urgency(holder)
                ranked.append(((*rank, size, -until_ms, -age[0], -age[1]), victim))
        if by_ms > now_ms:
            self._plan.times_ms.append(by_ms)
        return [victim for _, victim in sorted(ranked, key=lambda pair: pair[0])]

    def _may_go(self, victim: Victim, demand: Demand) -> bool:
        """False for protected work, and for work that waits for the demand and would end it too."""
        state = self._state
        if victim.id in self._taken or not may_preempt(state, victim):
            return False
        # A group that has lost bundles may itself have a nomination for them.
        if victim.id in self._standing or victim.id in self._plan.nominations:
            return False
        lease_ids = leases_inside(victim) if isinstance(victim, Group) else [victim.id]
        return not state.awaited or demand.id not in all_awaited(state, lease_ids)

    def _may_try(self) -> bool:
        self._tries_left -= 1
        return self._tries_left >= 0
