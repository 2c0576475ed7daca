"""Assigns requests to nodes. Every plan is made here, so all have passed the fit function.

The greedy plan is first fit: each request in turn fills the nodes that exist, in order, and then
buys what suits it best (`greedy`). A packing can first *follow* proposed assignments, which come
from the last plan's earmarks or from the solver. It keeps those that fit, and does the rest
greedily.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

from roost.core.fit.group_search import (
    NO_LAUNCHES,
    Candidate,
    LaunchBudget,
    Placed,
    Unplaced,
    search,
)
from roost.core.fit.resources import Allocation, Share, copies, fill
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost.core.model.shapes import Shape, Strategy
from roost.core.plan.bins import Bin, Bins
from roost.core.plan.device_layouts import Layout, lay_out
from roost.core.plan.greedy import GreedyChooser, leases_that_fit, search_under_device_rule
from roost.core.plan.problem import Assignment, Origin, Plan, PlannedNodes, Problem
from roost.core.state.demands import Ask, GroupAsk


class _PlacedBundle(NamedTuple):
    """Where one bundle of a group has been put."""

    bin: Bin
    allocation: Allocation


# A bin, and the bundles of one copy that are on it: by index, and by shape.
_BinContents = tuple[Bin, tuple[int, ...], Counter[Shape]]


def _by_bin(placed: dict[int, _PlacedBundle]) -> dict[Bin, tuple[int, ...]]:
    """Return the indexes of the bundles that are in each bin."""
    bundles: dict[Bin, list[int]] = {}
    for index in sorted(placed):
        bundles.setdefault(placed[index].bin, []).append(index)
    return {bin: tuple(indexes) for bin, indexes in bundles.items()}


def _can_buy(budget: LaunchBudget, replicas: list[int]) -> bool:
    """True if a budget allows one replica for each entry in a list of supplies' indexes."""
    for index in replicas:
        if not (budget.nodes and budget.replicas_of(index)):
            return False
        budget = budget.less(index, 1)
    return True


def _uses_devices(ask: Ask | GroupAsk) -> bool:
    return any(shape.uses_devices for shape in set(ask.shapes))


def plan_greedily(problem: Problem) -> Plan:
    """Keep what earlier plans earmarked, and assign the rest greedily."""
    return Packing(problem).follow(problem.earmarked).finish()


def filling_order(ask: Ask) -> tuple[bool, int]:
    """Return the sort key by which asks are put on one node.

    Asks that need a free CPU in order to be placed go first. Then come the largest device shares,
    which are the hardest to fit.
    """
    shares = (units for name, units in ask.to_run.amounts if name in DEVICE_RESOURCES)
    return ask.to_place == ask.to_run, -max((min(units, ONE) for units in shares), default=0)


class Packing:
    """A plan under construction: make one, call `follow` if there is a proposal, then `finish`.

    It begins by assigning all that fits on the running nodes, as the scheduler would.
    """

    def __init__(self, problem: Problem) -> None:
        self.requests, self.budget = list(problem.requests), problem.budget
        self._waits_for = problem.waits_for
        # For each request: how many leases or copies are still unassigned.
        self.left = [request.times for request in self.requests]
        # False once `follow` has had to drop any part of what was proposed.
        self.followed_all = True
        self._bins = Bins(problem.planned_nodes, self.requests)
        self._by_id = {bin.id: bin for bin in self._bins.all if bin.id}
        new = Origin.NEW
        # By node type: new nodes that are launched anyway, and that `follow` has not yet filled.
        self._unfilled_new = {bin.node_type: bin for bin in self._bins.all if bin.origin is new}
        self._gave_up: set[int] = set()
        # While a portion is being assigned: how much of its request is left for later ones.
        self._later: int | None = None
        # By request: the placement of its last copy that had only new nodes, for the next to reuse.
        self._bought_whole: dict[int, Placed] = {}
        # By (request, copy): the bundles that `follow` has put where they were proposed.
        self._placed: dict[tuple[int, int], dict[int, _PlacedBundle]] = {}
        for request_index in range(len(self.requests)):
            self._assign(request_index, running_only=True)

    @property
    def planned_nodes(self) -> list[PlannedNodes]:
        return [
            PlannedNodes(b.origin, b.node_type, b.resources, b.id, b.nodes, b.assignments)
            for b in self._bins.all
        ]

    def follow(self, earmarked: Iterable[PlannedNodes]) -> Self:
        """Make the proposed assignments that still fit and are needed, buying the new nodes.

        A group with only some bundles proposed is completed by a search, or else taken off again.
        """
        for planned in earmarked:
            nodes = planned.nodes
            while nodes and (assigned := self._follow_nodes(planned, nodes)):
                nodes -= assigned
            self.followed_all &= not nodes
        for (request_index, _), placed in sorted(self._placed.items(), key=lambda pair: pair[0]):
            ask = self.requests[request_index].ask
            if isinstance(ask, GroupAsk) and not self._complete(request_index, ask, placed):
                self.followed_all = False
                for bin, allocation in placed.values():
                    self._bins.give_back(bin, allocation)
        self._placed = {}
        return self

    def take_portions(self, portions: Iterable[tuple[int, int]]) -> Self:
        """Assign so many leases or copies of each indexed request in turn.

        It is for a cap that cannot hold everything, so it buys the largest nodes that suit.
        """
        stuck: set[int] = set()
        for request_index, times in portions:
            if request_index in stuck:
                continue
            whole = self.requests[request_index]
            self._later = later = max(self.left[request_index] - times, 0)
            self.requests[request_index] = whole._replace(times=whole.times - later)
            self.left[request_index] -= later
            if isinstance(whole.ask, Ask) and self._waits_for(whole.ask):
                self._assign_to_plain(request_index, whole.ask)
            else:
                self._assign(request_index, running_only=False)
            if self.left[request_index]:
                stuck.add(request_index)
            self.requests[request_index], self._later = whole, None
            self.left[request_index] += later
        return self

    def finish(self) -> Plan:
        """Assign the rest in the order of the requests, and return the plan.

        Leases that use no device get the resources beside devices only after the work that uses
        those devices. Otherwise that work would find its node's CPUs taken, and buy more devices.
        """
        last_device_user = 0
        for request_index, (ask, _) in enumerate(self.requests):
            if self.left[request_index] and _uses_devices(ask):
                last_device_user = request_index
        deferred = []
        for request_index, (ask, _) in enumerate(self.requests):
            if not self.left[request_index]:
                continue
            if request_index < last_device_user and isinstance(ask, Ask) and self._waits_for(ask):
                self._assign_to_plain(request_index, ask)
                deferred.append(request_index)
            else:
                self._assign(request_index, running_only=False)
            if request_index == last_device_user:
                for older in deferred:
                    self._assign(older, running_only=False)
        gave_up = {request_index for request_index in self._gave_up if self.left[request_index]}
        return Plan(self.planned_nodes, list(self.left), gave_up)

    def _assign(self, request_index: int, running_only: bool) -> None:
        """Assign what is left of a request to the first bins that fit, and then to new nodes."""
        ask = self.requests[request_index].ask
        if not self.left[request_index]:
            return
        if isinstance(ask, GroupAsk):
            self._assign_copies(request_index, ask, running_only)
            return
        for at in self._bins.fitting(ask.to_place, running_only):
            self._assign_leases(request_index, ask, at)
            if not self.left[request_index]:
                return
        if not running_only and self.budget.nodes:
            self._buy_for_leases(request_index, ask)

    def _assign_to_plain(self, request_index: int, ask: Ask) -> None:
        """Assign leases as `_assign` does, but skip bins whose free devices they would waste."""
        for at in self._bins.fitting(ask.to_place, running_only=False):
            if not self.left[request_index]:
                return
            free = self._bins.all[at].resources
            if not any(free.amounts.get(n) and not ask.to_run.amount(n) for n in free.devices):
                self._assign_leases(request_index, ask, at)
        self._buy_for_leases(request_index, ask)

    def _assign_copies(self, request_index: int, ask: GroupAsk, running_only: bool) -> None:
        """Assign copies of a group. Each goes where the last went if it fits, saving a search."""
        shortlists = self._bins.shortlists(ask, running_only)
        while self.left[request_index]:
            placed = self._assign_group(
                request_index, ask, next(shortlists), {}, may_buy=not running_only
            )
            if not placed:
                return
            places = [
                (bin, bundles, Counter(ask.bundles[index] for index in bundles))
                for bin, bundles in _by_bin(placed).items()
            ]
            while self.left[request_index] and self._assign_again(request_index, places):
                pass

    def _assign_again(self, request_index: int, places: list[_BinContents]) -> bool:
        """Put one more copy of a group on the same bins as the last. False if it does not fit."""
        filled = []
        for bin, _, shapes in places:
            free, shares = bin.resources.copy(), tuple[Share, ...]()
            for shape, count in shapes.items():
                if copies(free, shape) < count:
                    return False
                shares += fill(free, shape, count).shares
            filled.append((free, shares))
        copy = self.requests[request_index].times - self.left[request_index]
        for (bin, bundles, _), (free, shares) in zip(places, filled, strict=True):
            bin.resources = free
            bin.assignments += (Assignment(request_index, 0, copy, bundles, shares),)
        self.left[request_index] -= 1
        return True

    def _buy_for_leases(self, request_index: int, ask: Ask) -> None:
        """Buy and fill nodes until a request is assigned, or nothing suitable can be bought."""
        chooser = GreedyChooser(self.budget.supplies, ask, self._waits_for(ask))
        at = len(self._bins.all)
        while left := self.left[request_index]:
            if at == len(self._bins.all):
                if (purchase := chooser.best_buy(self.budget, left, self._later)) is None:
                    return
                self._buy(*purchase)
            self._assign_leases(request_index, ask, at)
            at += 1

    def _assign_leases(self, request_index: int, ask: Ask, at: int) -> None:
        """Fill the bin at a position with leases, splitting off nodes that they do not fill."""
        left = self.left[request_index]
        if each := min(leases_that_fit(self._bins.all[at].resources, ask), left):
            self._put_leases(self._bins.narrow(at, left // each), request_index, ask, each, {})

    def _put_leases(
        self, bin: Bin, request_index: int, ask: Ask, each: int, layout: Layout
    ) -> None:
        """Put `each` leases on every node of a bin, on the layout's devices if one is given."""
        if layout:
            taken = [layout[ask.to_run].pop() for _ in range(each)]
            for allocation in taken:
                bin.take(allocation)
        else:
            bin.resources = bin.resources.copy()
            taken = [fill(bin.resources, ask.to_run, each)]
        bin.assignments += (
            Assignment(request_index, each, shares=tuple(s for a in taken for s in a.shares)),
        )
        self.left[request_index] -= each * bin.nodes

    def _complete(
        self, request_index: int, ask: GroupAsk, placed: dict[int, _PlacedBundle]
    ) -> bool:
        """Assign the rest of a copy that `follow` has partly placed. False if that fails."""
        bins = self._bins.fitting_any(ask.bundles) if len(placed) < len(ask.bundles) else []
        return bool(self._assign_group(request_index, ask, bins, placed))

    def _assign_group(
        self,
        request_index: int,
        ask: GroupAsk,
        bins: list[Bin],
        placed: dict[int, _PlacedBundle],
        may_buy: bool = True,
    ) -> dict[int, _PlacedBundle]:
        """Assign one copy of a group, some of whose bundles may be `placed` already.

        Return where each bundle is, or nothing if the copy cannot be assigned.
        """
        rest = [index for index in range(len(ask.bundles)) if index not in placed]
        if not self.left[request_index]:
            return {}
        if rest and placed and ask.strategy is Strategy.STRICT_PACK:
            return {}
        if rest:
            kept = Counter(ask.kept)
            placed_on = Counter(bundle.bin for bundle in placed.values())
            nodes = [bin for bin in bins for _ in range(min(bin.nodes, len(rest)))]
            candidates = [Candidate(bin.resources, kept[bin.id] + placed_on[bin]) for bin in nodes]
            bundles = [ask.bundles[index] for index in rest]
            budget = self.budget if may_buy else NO_LAUNCHES
            found = self._search(request_index, bundles, ask.strategy, candidates, budget)
            if found is None:
                return {}
            for index in found.bought:
                bought = self._buy(index, 1)
                nodes += [bought] * bought.nodes
            singles = {
                node: self._bins.single(nodes[node])
                for node in sorted({s.node for s in found.locations})
            }
            placed = dict(placed)
            for index, (node, allocation) in zip(rest, found.locations, strict=True):
                singles[node].take(allocation)
                placed[index] = _PlacedBundle(singles[node], allocation)
        self._commit(request_index, placed)
        return placed

    def _search(
        self,
        request_index: int,
        bundles: Sequence[Shape],
        strategy: Strategy,
        candidates: Sequence[Candidate],
        budget: LaunchBudget,
    ) -> Placed | None:
        """Run the group search on the candidates alone, and if that fails with launches too."""
        only_new_nodes = not candidates and len(bundles) == len(
            self.requests[request_index].ask.shapes
        )
        if (
            only_new_nodes
            and (last := self._bought_whole.get(request_index))
            and _can_buy(budget, last.bought)
        ):
            return last
        # The greedy pass would buy a node where backtracking could do without.
        budgets = [NO_LAUNCHES] if candidates else []
        if budget.nodes:
            budgets.append(budget)
        for allowed in budgets:
            attempt = partial(search, bundles, strategy, candidates)
            found = search_under_device_rule(
                attempt, allowed, self.requests[request_index].ask, self._waits_for
            )
            if isinstance(found, Placed):
                if only_new_nodes:
                    self._bought_whole[request_index] = found
                return found
            if found is Unplaced.GAVE_UP:
                self._gave_up.add(request_index)
        return None

    def _commit(self, request_index: int, placed: dict[int, _PlacedBundle]) -> None:
        """Record the assignments of one copy of a group, whose resources are already taken."""
        copy = self.requests[request_index].times - self.left[request_index]
        for bin, bundles in _by_bin(placed).items():
            shares = tuple(share for index in bundles for share in placed[index].allocation.shares)
            bin.assignments += (
                Assignment(request_index, copy=copy, bundles=bundles, shares=shares),
            )
        self.left[request_index] -= 1

    def _follow_nodes(self, planned: PlannedNodes, most: int) -> int:
        """Make the proposed assignments on up to `most` equal nodes, and return on how many."""
        assignments = [
            proposed for proposed in planned.assignments if self.left[proposed.request_index]
        ]
        self.followed_all &= len(assignments) == len(planned.assignments)
        nodes_needed = [
            max(self.left[proposed.request_index] // proposed.leases, 1) if proposed.leases else 1
            for proposed in assignments
        ]
        bin = self._bin_for(planned, min(most, *nodes_needed)) if assignments else None
        if bin is None:
            return 0
        layout = lay_out(bin.resources, sum(map(self._shapes_of, assignments), Counter()))
        for proposed in sorted(assignments, key=self._order_of):
            ask = self.requests[proposed.request_index].ask
            if isinstance(ask, GroupAsk):
                self._place_bundles(bin, proposed, ask, layout)
                continue
            each = min(
                proposed.leases,
                self.left[proposed.request_index],
                leases_that_fit(bin.resources, ask),
            )
            self.followed_all &= each == proposed.leases
            if each:
                self._put_leases(bin, proposed.request_index, ask, each, layout)
        return bin.nodes

    def _shapes_of(self, assignment: Assignment) -> Counter[Shape]:
        ask = self.requests[assignment.request_index].ask
        if isinstance(ask, Ask):
            return Counter(
                {ask.to_run: min(assignment.leases, self.left[assignment.request_index])}
            )
        return Counter(ask.bundles[index] for index in assignment.bundles)

    def _order_of(self, assignment: Assignment) -> tuple[bool, int]:
        ask = self.requests[assignment.request_index].ask
        if isinstance(ask, Ask):
            return filling_order(ask)
        return min(filling_order(Ask(ask.bundles[i], ask.bundles[i])) for i in assignment.bundles)

    def _place_bundles(
        self, bin: Bin, assignment: Assignment, ask: GroupAsk, layout: Layout
    ) -> None:
        """Take the resources of a proposal's bundles in one bin. `follow` completes their group."""
        placed = self._placed.setdefault((assignment.request_index, assignment.copy), {})
        indexes = [index for index in assignment.bundles if index not in placed]
        here = [Candidate(bin.resources, ask.kept.count(bin.id))]
        found = search([ask.bundles[index] for index in indexes], ask.strategy, here)
        if not isinstance(found, Placed):
            self.followed_all = False
            return
        for index, location in zip(indexes, found.locations, strict=True):
            allocation = layout[ask.bundles[index]].pop() if layout else location.allocation
            bin.take(allocation)
            placed[index] = _PlacedBundle(bin, allocation)

    def _bin_for(self, planned: PlannedNodes, nodes: int) -> Bin | None:
        """Return the bin for proposed nodes, or None if they are gone or cannot be bought.

        That is the proposal's own node if it names one. Otherwise it is up to `nodes` new ones,
        taken first from those that are launched anyway, as for a minimum.
        """
        if planned.id:
            return self._by_id.get(planned.id)
        if (bin := self._unfilled_new.get(planned.node_type)) is None:
            for index, supply in enumerate(self.budget.supplies):
                replicas = min(-(-nodes // supply.hosts), self.budget.replicas_of(index))
                if supply.node_type == planned.node_type and replicas:
                    bin = self._buy(index, replicas)
                    break
            else:
                return None
        if bin.nodes <= nodes:
            self._unfilled_new.pop(planned.node_type, None)
            return bin
        self._unfilled_new[planned.node_type] = bin
        return self._bins.add(bin.split_off(nodes))

    def _buy(self, index: int, replicas: int) -> Bin:
        """Take replicas of the supply at `index` from the budget, and return their new bin."""
        supply, self.budget = self.budget.supplies[index], self.budget.less(index, replicas)
        nodes = replicas * supply.hosts
        return self._bins.add(Bin(Origin.NEW, supply.node_type, supply.resources, "", nodes, ()))
