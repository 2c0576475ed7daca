"""Finds the fewest victims without which a waiting demand would fit. `reclaims` calls it.

Only the what-if says what fits. The sums here choose which nodes are asked about first. The count
is exact unless a review has used up its tries, or a group has a choice of dozens of victims. Then
no victim is taken that the placement which was found could do without.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import accumulate, islice

from roost.core.fit.resources import UNLIMITED, copies
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape, Strategy
from roost.core.schedule.placer import are_free
from roost.core.schedule.what_if import Trial, what_if
from roost.core.state.cluster import Place, State
from roost.core.state.demands import Ask, Demand
from roost.core.state.job_limits import allowances, allows, times_allowed
from roost.core.state.usage import Amounts, cost_of
from roost.core.state.victims import Borrowed, Victim, held_by, lost_with, places_of

# How many nodes are searched for one lease, and how many more for a better choice of as few.
_MAX_NODES = 32
_MAX_TIES = 4
# The most victims among which every choice is tried, and the most choices that are tried.
_MAX_EXACT_VICTIMS = 32
_MAX_TRIES = 400


class NeededRoom:
    """The nodes and caps in which nominated work is to run, which tell which victims must go."""

    def __init__(self) -> None:
        self._nodes: set[str] = set()
        self._accounts: set[str] = set()
        # By node id: what must stay free there for an actor that runs with less than it needs.
        self._to_place: dict[str, Shape] = {}

    def add(self, demand: Demand, places: Sequence[Place]) -> None:
        ask = demand.ask
        self._nodes.update(place.node_id for place in places)
        self._accounts.update(ask.accounts)
        if isinstance(ask, Ask) and ask.to_place != ask.to_run:
            more = set(ask.to_place.amounts) - set(ask.to_run.amounts)
            self._to_place[places[0].node_id] = Shape(tuple(sorted(more)))

    def spares(self, trial: Trial, victim: Victim) -> bool:
        """Put a victim back in a trial that has placed this work, if the work leaves it room."""
        state = trial.state
        if (held := trial.removed_places(victim)) is None:
            return False
        places = [place for place in held if place.node_id in self._nodes]
        total = Counter[str]()
        for place in held:
            total.update(dict(place.allocation.amounts))
        shape = Shape(tuple(sorted(total.items())))
        caps = allowances(state, self._accounts.intersection(victim.accounts))
        if not (are_free(state, places) and times_allowed(caps, Ask(shape, shape))):
            return False
        trial.put_back(victim)
        for id in self._to_place.keys() & {place.node_id for place in places}:
            if not copies(state.nodes.live[id].resources, self._to_place[id]):
                trial.remove(victim)
                return False
        return True


class VictimSearch:
    """Searches for one lease or group after another, of demands with the same ask and rights.

    `candidates` are in the order in which they should go, and `in_part` is as for `Borrowed`.
    `taken` has the ids of those that the caller has since removed from the trial, and `may_try` is
    asked before each exact try.
    """

    def __init__(
        self,
        trial: Trial,
        demand: Demand,
        candidates: list[Victim],
        in_part: bool,
        taken: Collection[int | str],
        may_try: Callable[[], bool],
    ) -> None:
        self._trial, self._state, self._may_try = trial, trial.state, may_try
        self._ask, self._queue, self._taken = demand.ask, demand.queue, taken
        self._candidates, self._in_part = candidates, in_part
        self._order = {victim.id: at for at, victim in enumerate(candidates)}
        ask = self._ask
        self._is_on_one_node = isinstance(ask, Ask) or ask.strategy is Strategy.STRICT_PACK
        # One node must have one of these.
        self._wanted = {shape.amounts for shape in ask.shapes}
        if self._is_on_one_node and not isinstance(ask, Ask):
            self._wanted = {cost_of(ask)}
        self._by_node: dict[str, list[Victim]] = {}
        for victim in candidates:
            for id in dict.fromkeys(place.node_id for place in places_of(victim)):
                self._by_node.setdefault(id, []).append(victim)
        self._nodes = [entry for id in self._by_node if (entry := self._entry(id))]
        heapq.heapify(self._nodes)

    def fewest(self, demand: Demand) -> list[Victim] | None:
        """Return the victims for one more lease, or for a group. None if there are not enough."""
        if self._trial.fits(demand):
            return []
        if self._is_on_one_node and allows(self._state, self._ask):
            return self._on_one_node(demand)
        ordered = (victim for *_, id in sorted(self._nodes) for victim in self._left_on(id))
        pool = {victim.id: victim for victim in ordered}
        if not allows(self._state, self._ask):
            # Under a cap the cluster might yet grow, so only work under that cap has to go.
            accounts = set(self._ask.accounts)
            pool |= {each.id: each for each in self._candidates if each.id not in self._taken}
            pool = {id: each for id, each in pool.items() if accounts.intersection(each.accounts)}
        size = _MAX_EXACT_VICTIMS
        while pool:
            some = sorted(islice(pool.values(), size), key=self._rank)
            if (found := self._fewest_of(demand, some, 1)) or size >= len(pool):
                return found
            size *= 4
        return None

    def note_change(self, victims: Sequence[Victim]) -> None:
        """Note that these are about to be removed, which may make their nodes cheaper."""
        for id in sorted({place.node_id for victim in victims for place in places_of(victim)}):
            if id in self._by_node:
                heapq.heappush(self._nodes, (0, -1, id))

    def _on_one_node(self, demand: Demand) -> list[Victim] | None:
        """Search the nodes that may need the fewest victims, until no other could do better."""
        best: list[Victim] | None = None
        searched: dict[str, tuple[int, int, str]] = {}
        most = _MAX_NODES
        while self._nodes and len(searched) < most:
            if best and self._nodes[0][:2] >= self._cost(best):
                break
            stale = heapq.heappop(self._nodes)
            if stale[2] in searched or (entry := self._entry(stale[2])) is None:
                continue
            if entry > stale:
                heapq.heappush(self._nodes, entry)
                continue
            searched[entry[2]] = entry
            found = self._fewest_of(demand, self._left_on(entry[2]), entry[0])
            if found and (best is None or self._cost(found) < self._cost(best)):
                best = found
                if self._nodes and self._nodes[0][0] >= len(best):
                    most = min(most, len(searched) + _MAX_TIES)
        for entry in searched.values():
            heapq.heappush(self._nodes, entry)
        return best

    def _fewest_of(self, demand: Demand, pool: list[Victim], least: int) -> list[Victim] | None:
        """Return the fewest of these victims that are enough. No fewer than `least` can be."""
        if (enough := self._enough_of(demand, pool)) is None:
            return None
        best = enough if self._are_borrowed(enough) else None
        if len(pool) > _MAX_EXACT_VICTIMS:
            return best
        alike: dict[Hashable, list[Victim]] = {}
        for victim in pool:
            alike.setdefault(self._likeness(victim), []).append(victim)
        sizes = range(max(least, 1), len(best or pool) + 1)
        choices = (choice for size in sizes for choice in _choices(list(alike.values()), size))
        for choice in islice(choices, _MAX_TRIES):
            if not self._may_try():
                break
            if self._are_borrowed(choice) and self._fits_without(demand, choice):
                return choice
        return best

    def _enough_of(self, demand: Demand, pool: list[Victim]) -> list[Victim] | None:
        """Place the demand with all of these gone, and return those that cannot be put back."""
        # What a queue has not borrowed is put back first.
        borrowed = Borrowed(self._state, self._in_part)
        guaranteed = {each.id for each in self._of_other_queues(pool) if not borrowed.take(each)}
        with what_if(self._state, without=pool) as trial:
            if not (places := trial.place(demand)):
                return None
            room = NeededRoom()
            room.add(demand, places)
            last_first = pool[::-1]
            last_first.sort(key=lambda victim: victim.id not in guaranteed)
            return [victim for victim in last_first if not room.spares(trial, victim)][::-1]

    def _fits_without(self, demand: Demand, victims: list[Victim]) -> bool:
        for victim in victims:
            self._trial.remove(victim)
        fits = self._trial.fits(demand)
        for victim in victims:
            self._trial.put_back(victim)
        return fits

    def _are_borrowed(self, victims: list[Victim]) -> bool:
        return Borrowed(self._state, self._in_part).take(*self._of_other_queues(victims))

    def _of_other_queues(self, victims: list[Victim]) -> list[Victim]:
        return [victim for victim in victims if victim.share_key.queue != self._queue]

    def _entry(self, node_id: str) -> tuple[int, int, str] | None:
        """Return a node's lower bound on victims, its first's rank and its id. None if no use."""
        node, victims = self._state.nodes.live[node_id], self._left_on(node_id)
        if node.drain or not victims or not any(copies(node.empty, s) for s in {*self._ask.shapes}):
            return None
        frees = [_freed_on(node_id, victim) for victim in victims]
        least = min(_least(node.resources.amounts, frees, each) for each in self._wanted)
        return (least, self._rank(victims[0]), node_id) if least < UNLIMITED else None

    def _left_on(self, node_id: str) -> list[Victim]:
        return [victim for victim in self._by_node[node_id] if victim.id not in self._taken]

    def _rank(self, victim: Victim) -> int:
        return self._order[victim.id]

    def _cost(self, victims: list[Victim]) -> tuple[int, int]:
        return len(victims), max(map(self._rank, victims))

    def _likeness(self, victim: Victim) -> Hashable:
        """Return a key that is equal for victims of which either would do as well as the other."""
        places = tuple(
            (id, x.amounts, x.counts, tuple(share for share in x.shares if share.units < ONE))
            for id, x in places_of(victim)
        )
        lost = tuple(sorted(lost_with(self._state, victim).items()))
        return places, lost, victim.share_key.queue, victim.accounts


def suitability(state: State, ask_cost: Amounts, times: int, victim: Victim) -> tuple[int, int]:
    """Return how well a victim's size suits `times` of an ask. The lowest is best.

    One that makes room for several saves other victims. Otherwise the smallest loses least.
    """
    held = held_by(victim)
    served = min((held.get(name, 0) // units for name, units in ask_cost), default=0)
    return -min(max(served, 1), times), state.usage.dominant_share(lost_with(state, victim))


def _freed_on(node_id: str, victim: Victim) -> Counter[str]:
    freed = Counter[str]()
    for place in places_of(victim):
        if place.node_id == node_id:
            freed.update(dict(place.allocation.amounts))
    return freed


def _least(free: dict[str, int], frees: list[Counter[str]], wanted: Amounts) -> int:
    """Return how many victims it takes for each sum to be enough, or UNLIMITED if all are not."""
    least = 0
    for name, units in wanted:
        largest_first = sorted((each[name] for each in frees), reverse=True)
        sums = accumulate(largest_first, initial=free.get(name, 0))
        least = max(least, next((at for at, each in enumerate(sums) if each >= units), UNLIMITED))
    return least


def _choices(alike: list[list[Victim]], size: int) -> Iterator[list[Victim]]:
    """Yield each distinct choice of so many victims, those with the earlier ones first."""
    if not size:
        yield []
    elif size <= sum(map(len, alike)):
        for count in range(min(size, len(alike[0])), -1, -1):
            for rest in _choices(alike[1:], size - count):
                yield alike[0][:count] + rest
