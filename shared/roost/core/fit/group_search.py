"""The search that places all the bundles of a group, on existing nodes and on nodes to launch.

It is a depth-first search with backtracking, and is complete: unless it runs out of steps, it finds
a placement or proves that there is none. A *move* puts the next bundle on a node. Bundles go
hardest first, and moves are tried best first, so the first descent is a greedy pass and usually
succeeds.

Three things keep the backtracking small:

- Symmetry. Nodes are counted by *kind*, which is all that matters about a node to this group. So
  equal nodes and devices are tried once, and not in every order.
- Memory. A *position*, which is the count of each kind and what is left to buy, is explored once.
- Bounds. A branch ends when the remaining bundles cannot fit, by their number or by their sums.

The scheduler and the planner both use it. It changes nothing that it is given.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import NamedTuple

from roost.core.fit.resources import Allocation, FreeResources, choices, copies
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.core.model.shapes import Shape, Strategy

# The most steps of backtracking. A step tests one shape on one kind of node.
MAX_STEPS = 300_000
# Comparing every pair of shapes sharpens the bound, but is quadratic.
_MAX_SHAPES_COMPARED = 200


class Candidate(NamedTuple):
    """A node that may take bundles. `used` counts the bundles of this group already on it."""

    resources: FreeResources
    used: int = 0
    # How many nodes it represents. Above 1, equal nodes were left out of the candidates, which must
    # still have enough of them for every bundle.
    stands_for: int = 1


class Supply(NamedTuple):
    """Replicas of one node type that may still be launched. `cost` is for one node."""

    node_type: str
    resources: FreeResources
    replicas: int
    hosts: int
    cost: int
    # A supply with a lower penalty is preferred, whatever the cost.
    penalty: int = 0


class LaunchBudget(NamedTuple):
    """All that may still be launched. `nodes` is what the cluster-wide cap leaves."""

    supplies: tuple[Supply, ...] = ()
    nodes: int = 0

    def replicas_of(self, index: int) -> int:
        """Return how many replicas of a supply may be launched, under both caps."""
        supply = self.supplies[index]
        return max(min(supply.replicas, self.nodes // supply.hosts), 0)

    def less(self, index: int, replicas: int) -> "LaunchBudget":
        """Return the budget after launching replicas of a supply. A negative number undoes that."""
        supplies = list(self.supplies)
        supplies[index] = supplies[index]._replace(replicas=supplies[index].replicas - replicas)
        return LaunchBudget(tuple(supplies), self.nodes - replicas * supplies[index].hosts)


NO_LAUNCHES = LaunchBudget()


class BundleLocation(NamedTuple):
    """Where one bundle goes. `node` is an index into the candidates and then the hosts bought."""

    node: int
    allocation: Allocation


class Placed(NamedTuple):
    """A location for each bundle, and the index of a supply for each replica to launch."""

    locations: list[BundleLocation]
    bought: list[int]


class Unplaced(Enum):
    """Why a search found no placement."""

    NO_FIT = "proved not to fit"
    GAVE_UP = "gave up without proof"


def search(
    bundles: Sequence[Shape],
    strategy: Strategy,
    candidates: Sequence[Candidate],
    budget: LaunchBudget = NO_LAUNCHES,
    max_steps: int = MAX_STEPS,
) -> Placed | Unplaced:
    """Place all the bundles or none. Earlier candidates are preferred."""
    if placed := _on_first_that_fits(bundles, strategy, candidates):
        return placed
    if strategy is Strategy.PACK and len(set(bundles)) > 1 and not any(c.used for c in candidates):
        # The greedy pass could split unequal bundles that one node can take, so try that first.
        on_one_node = _GroupSearch(bundles, Strategy.STRICT_PACK, candidates, NO_LAUNCHES)
        together = on_one_node.run(max_steps // 10)
        if isinstance(together, Placed):
            return together
    return _GroupSearch(bundles, strategy, candidates, budget).run(max_steps)


def _on_first_that_fits(
    bundles: Sequence[Shape], strategy: Strategy, candidates: Sequence[Candidate]
) -> Placed | None:
    """Place equal bundles on the first node that takes them all, or return None.

    This is a shortcut for the commonest groups. The search would put them in the same place.
    """
    packs = strategy in (Strategy.PACK, Strategy.STRICT_PACK) or len(bundles) == 1
    if not packs or len(set(bundles)) != 1 or any(each.used for each in candidates):
        return None
    for node, candidate in enumerate(candidates):
        if copies(candidate.resources, bundles[0]) >= len(bundles):
            free, locations = candidate.resources.copy(), []
            for bundle in bundles:
                free.take(allocation := next(choices(free, bundle)))
                locations.append(BundleLocation(node, allocation))
            return Placed(locations, [])
    return None


@dataclass(eq=False, slots=True)
class _Kind:
    """Nodes that are interchangeable for this group. `resources` are those of any one of them."""

    resources: FreeResources
    used: int
    # The index of the first candidate that had this kind, or that led to it. Lower is preferred.
    order: int
    # Caches, by shape: how many copies fit, and the kind that each choice of devices leads to.
    copies: dict[int, int] = field(default_factory=dict)
    after: dict[int, list["_Kind"]] = field(default_factory=dict)


class _Move(NamedTuple):
    """Puts one bundle on a node of kind `source`, which becomes one of kind `target`.

    `choice` is an index into the bundle's `choices`. `supply` is set if the node is bought for it.
    """

    source: _Kind
    choice: int
    target: _Kind
    supply: int | None


class _GroupSearch:
    """The state of one search. Its methods name a shape by its index in `shapes`."""

    def __init__(
        self,
        bundles: Sequence[Shape],
        strategy: Strategy,
        candidates: Sequence[Candidate],
        budget: LaunchBudget,
    ) -> None:
        self.strategy, self.candidates, self.budget = strategy, candidates, budget
        wanted = Counter(bundles)
        self.shapes = list(wanted)
        # For each shape: how many of its bundles are still to be placed.
        self.left = list(wanted.values())
        self.resource_names = sorted({name for shape in wanted for name, _ in shape.amounts})
        self.device_names = [name for name in self.resource_names if name in DEVICE_RESOURCES]
        self.requirements = sorted({r for shape in wanted for r in shape.selector})
        self.limit_keys = sorted({shape.limit_key for shape in wanted if shape.per_node})
        self.kinds: dict[Hashable, _Kind] = {}
        self.candidate_kinds = [
            self._kind(c.resources, c.used, order) for order, c in enumerate(candidates)
        ]
        self.supply_kinds = [self._kind(s.resources, 0, len(candidates)) for s in budget.supplies]
        # How many nodes of each kind there are, after the moves in `path`.
        self.counts: Counter[_Kind] = Counter()
        for kind, candidate in zip(self.candidate_kinds, candidates, strict=True):
            self.counts[kind] += candidate.stands_for
        self.path: list[_Move] = []
        self.steps = 0
        # The (shape, bundle index) pairs, hardest first: the shape of which the fewest copies fit.
        copies_possible = [self._copies_possible(shape) for shape in range(len(self.shapes))]
        number = {shape: index for index, shape in enumerate(self.shapes)}
        self.order = sorted(
            ((number[bundle], index) for index, bundle in enumerate(bundles)),
            key=lambda pair: (copies_possible[pair[0]], -_size(self.shapes[pair[0]]), pair),
        )
        # For each shape: the shapes that are at least as large. See `_compare_shapes`.
        self.at_least = [[shape] for shape in range(len(self.shapes))]

    def run(self, max_steps: int) -> Placed | Unplaced:
        """Make the greedy pass, which counts against no limit, and backtrack if that fails."""
        if not self._may_complete():
            return Unplaced.NO_FIT
        while not self._is_complete() and (move := next(self._moves(), None)):
            self._make(move)
        if self._is_complete():
            return self._placed()
        while self.path:
            self._undo()
        self._compare_shapes()
        self.steps = 0
        return self._backtrack(max_steps)

    def _backtrack(self, max_steps: int) -> Placed | Unplaced:
        """Try every distinct sequence of moves, depth first, for at most `max_steps`."""
        seen: set[Hashable] = set()
        # A stack with the moves that are yet to be tried at each depth.
        untried = [self._moves()] if self._may_complete() else []
        while untried:
            if self.steps > max_steps:
                return Unplaced.GAVE_UP
            move = next(untried[-1], None)
            if move is None:
                untried.pop()
                if self.path:
                    self._undo()
                continue
            self._make(move)
            if self._is_complete():
                return self._placed()
            # A position met before has failed, or the search would be over.
            if (position := self._position()) not in seen and self._may_complete():
                untried.append(self._moves())
            else:
                self._undo()
            seen.add(position)
        return Unplaced.NO_FIT

    def _is_complete(self) -> bool:
        return len(self.path) == len(self.order)

    def _open_kinds(self) -> dict[_Kind, int]:
        """Return the counts of the nodes that may take the next bundle."""
        if self.strategy is Strategy.STRICT_PACK and self.path:
            return {self.path[-1].target: 1}
        return self.counts

    def _open_supplies(self) -> list[int]:
        """Return the indexes of the supplies that may be bought for the next bundle."""
        if self.strategy is Strategy.STRICT_PACK and self.path:
            return []
        return [index for index in range(len(self.supply_kinds)) if self.budget.replicas_of(index)]

    def _position(self) -> Hashable:
        """Return a key that is equal for paths which leave the same problem to solve."""
        kinds = self._open_kinds()
        self.steps += len(kinds)
        budget = [(i, self.budget.replicas_of(i)) for i in self._open_supplies()]
        return len(self.path), frozenset(kinds.items()), self.budget.nodes, tuple(budget)

    def _moves(self) -> Iterator[_Move]:
        """Return every distinct next move, best first. Buying a node comes last."""
        shape = self.order[len(self.path)][0]
        kinds = [kind for kind in self._open_kinds() if self._copies(kind, shape)]
        supplies = [i for i in self._open_supplies() if self._copies(self.supply_kinds[i], shape)]
        kinds.sort(key=lambda kind: self._preference(kind, shape))
        supplies.sort(key=lambda index: self._price(index, shape))
        sources: list[tuple[_Kind, int | None]] = [(kind, None) for kind in kinds]
        sources += [(self.supply_kinds[index], index) for index in supplies]
        return (
            _Move(kind, choice, target, supply)
            for kind, supply in sources
            for choice, target in enumerate(self._after(kind, shape))
        )

    def _preference(self, kind: _Kind, shape: int) -> tuple[int, ...]:
        """Return a kind's sort key. PACK prefers nodes that the group uses; others avoid them."""
        if self.strategy is Strategy.PACK:
            useful = min(self._copies(kind, shape), len(self.order) - len(self.path))
            return -kind.used, -useful, kind.order
        return kind.used, kind.order

    def _price(self, index: int, shape: int) -> tuple[int, float, int]:
        """Return a supply's sort key: its penalty, and then its cost for each bundle served."""
        supply = self.budget.supplies[index]
        served = min(self._copies(self.supply_kinds[index], shape) * supply.hosts, self.left[shape])
        if self.strategy is Strategy.STRICT_PACK:
            served = 1
        return supply.penalty, supply.cost * supply.hosts / served, -served

    def _make(self, move: _Move) -> None:
        self.left[self.order[len(self.path)][0]] -= 1
        self.path.append(move)
        self._apply(move, 1)

    def _undo(self) -> None:
        self._apply(self.path.pop(), -1)
        self.left[self.order[len(self.path)][0]] += 1

    def _apply(self, move: _Move, sign: int) -> None:
        """Apply a move to the counts and the budget, or with a `sign` of -1 reverse it."""
        if move.supply is not None:
            self.counts[move.source] += sign * self.budget.supplies[move.supply].hosts
            self.budget = self.budget.less(move.supply, sign)
        self.counts[move.source] -= sign
        self.counts[move.target] += sign
        for kind in (move.source, move.target):
            if not self.counts[kind]:
                del self.counts[kind]

    def _may_complete(self) -> bool:
        """False only if the remaining bundles cannot fit, by their number or by their sums."""
        waiting = [shape for shape, count in enumerate(self.left) if count]
        for shape in waiting:
            self.steps += len(self.at_least[shape])
            if self._copies_possible(shape) < sum(
                self.left[other] for other in self.at_least[shape]
            ):
                return False
        return all(self._enough_of(name, waiting) for name in self.resource_names)

    def _enough_of(self, name: str, waiting: list[int]) -> bool:
        """True if the nodes that could take a waiting shape have enough of a resource in all."""
        users = [shape for shape in waiting if self.shapes[shape].amount(name)]

        def usable(kind: _Kind) -> int:
            return kind.resources.amounts[name] if any(self._copies(kind, s) for s in users) else 0

        return self._upper_bound(usable) >= sum(
            self.shapes[s].amount(name) * self.left[s] for s in users
        )

    def _copies_possible(self, shape: int) -> int:
        """Return an upper bound on how many bundles of a shape can still be placed."""
        return self._upper_bound(lambda kind: self._copies(kind, shape))

    def _upper_bound(self, measure: Callable[[_Kind], int]) -> int:
        """Return the most that a measure can sum to, over the open nodes and the best to buy."""
        total = sum(measure(kind) * count for kind, count in self._open_kinds().items())
        nodes = self.budget.nodes
        for each, index in sorted(
            (-measure(self.supply_kinds[i]), i) for i in self._open_supplies()
        ):
            taken = min(nodes, self.budget.replicas_of(index) * self.budget.supplies[index].hosts)
            total, nodes = total - each * taken, nodes - taken
        return total

    def _compare_shapes(self) -> None:
        """Sharpen the bound by number, by filling in `at_least`.

        Wherever a bundle fits, a smaller one would, so it uses up one of the smaller shape's
        copies.
        """
        if len(self.shapes) <= _MAX_SHAPES_COMPARED:
            self.at_least = [
                [index for index, other in enumerate(self.shapes) if _covers(other, shape)]
                for shape in self.shapes
            ]

    def _kind(self, free: FreeResources, used: int, order: int) -> _Kind:
        """Return the kind of a node, making it if it is the first such node."""
        if self.strategy is not Strategy.SPREAD:
            used = min(used, 1)
        key = (
            used,
            *[requirement.matches(free.labels) for requirement in self.requirements],
            *[free.amounts.get(name, 0) for name in self.resource_names],
            *[tuple(sorted(free.devices.get(name, {}).values())) for name in self.device_names],
            *[free.counts.get(name, 0) for name in self.limit_keys],
        )
        if key not in self.kinds:
            self.kinds[key] = _Kind(free, used, order)
        return self.kinds[key]

    def _copies(self, kind: _Kind, shape: int) -> int:
        """Return how many more bundles of a shape one node of a kind can take. This is a step."""
        self.steps += 1
        if shape not in kind.copies:
            count = copies(kind.resources, self.shapes[shape])
            if self.strategy is Strategy.STRICT_SPREAD:
                count = min(count, 1 - kind.used)
            kind.copies[shape] = count
        return kind.copies[shape]

    def _after(self, kind: _Kind, shape: int) -> list[_Kind]:
        """Return the kinds that a node can become by taking a bundle, one for each choice."""
        if shape not in kind.after:
            kind.after[shape] = []
            for allocation in choices(kind.resources, self.shapes[shape]):
                free = kind.resources.copy()
                free.take(allocation)
                kind.after[shape].append(self._kind(free, kind.used + 1, kind.order))
        return kind.after[shape]

    def _placed(self) -> Placed:
        """Replay the moves on real nodes. All nodes of a kind order their choices alike."""
        free_by_node = [candidate.resources for candidate in self.candidates]
        nodes: dict[_Kind, deque[int]] = {kind: deque() for kind in self.kinds.values()}
        for node, kind in enumerate(self.candidate_kinds):
            nodes[kind].append(node)
        locations, bought = {}, []
        for move, (shape, bundle) in zip(self.path, self.order, strict=True):
            if move.supply is not None:
                supply = self.budget.supplies[move.supply]
                nodes[move.source].extend(
                    range(len(free_by_node), len(free_by_node) + supply.hosts)
                )
                free_by_node += [supply.resources] * supply.hosts
                bought.append(move.supply)
            node = nodes[move.source].popleft()
            free = free_by_node[node] = free_by_node[node].copy()
            allocation = next(islice(choices(free, self.shapes[shape]), move.choice, None))
            free.take(allocation)
            nodes[move.target].appendleft(node)
            locations[bundle] = BundleLocation(node, allocation)
        return Placed([locations[bundle] for bundle in range(len(locations))], bought)


def _size(shape: Shape) -> int:
    return sum(units for _, units in shape.amounts)


def _covers(large: Shape, small: Shape) -> bool:
    """True if `small` fits wherever `large` does."""
    if small.per_node and (small.limit_key, small.per_node) != (large.limit_key, large.per_node):
        return False
    return set(small.selector) <= set(large.selector) and all(
        large.amount(name) >= units for name, units in small.amounts
    )
