"""Seats wants on nodes. Every plan is made here, so every seat has passed the fit function."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

from roost.core.fit.group_search import NO_STOCK, Candidate, LaunchBudget, Placed, Unplaced, search
from roost.core.fit.resources import Allocation, Share, copies, fill
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost.core.model.shapes import Shape, Strategy
from roost.core.plan.bins import Bin, Bins
from roost.core.plan.device_layouts import Layout, lay_out
from roost.core.plan.device_nodes import wastes_devices
from roost.core.plan.greedy import GreedyChooser, leases_that_fit, search_thriftily
from roost.core.plan.problem import Assignment, Origin, Plan, PlannedNodes, Problem
from roost.core.state.demands import Ask, GroupAsk


class _Pin(NamedTuple):
    bin: Bin
    allocation: Allocation


# A bin, and the bundles of one copy that are on it: by index, and by shape.
_Place = tuple[Bin, tuple[int, ...], Counter[Shape]]


def _by_bin(pins: dict[int, _Pin]) -> dict[Bin, tuple[int, ...]]:
    bundles: dict[Bin, list[int]] = {}
    for index in sorted(pins):
        bundles.setdefault(pins[index].bin, []).append(index)
    return {bin: tuple(indexes) for bin, indexes in bundles.items()}


def _has(stock: LaunchBudget, replicas: list[int]) -> bool:
    """Whether it has a replica of each of these supplies."""
    for index in replicas:
        if not (stock.nodes and stock.replicas_of(index)):
            return False
        stock = stock.less(index, 1)
    return True


def _uses_devices(ask: Ask | GroupAsk) -> bool:
    return any(name in DEVICE_RESOURCES for shape in set(ask.shapes) for name, _ in shape.amounts)


def plan_greedily(problem: Problem) -> Plan:
    """Keep what was planned before; for the rest, buy for each want in turn what serves it best."""
    return Packing(problem).follow(problem.earmarked).finish()


def filling_order(ask: Ask) -> tuple[bool, int]:
    """First what needs a CPU to be free, then the largest shares, which are the hardest to fit."""
    shares = (units for name, units in ask.hold.amounts if name in DEVICE_RESOURCES)
    return ask.place == ask.hold, -max((min(units, ONE) for units in shares), default=0)


class Packing:
    """It starts with all that fits on the running nodes seated there, as the scheduler would."""

    def __init__(self, problem: Problem) -> None:
        self.wants, self.stock = problem.wants, problem.stock
        self._waits_for = problem.waits_for
        self.left = [want.times for want in self.wants]
        self.followed_all = True
        self._bins = Bins(problem.lots, self.wants)
        self._by_id = {bin.id: bin for bin in self._bins.all if bin.id}
        new = Origin.NEW
        self._untouched = {bin.node_type: bin for bin in self._bins.all if bin.origin is new}
        self._gave_up: set[int] = set()
        # By want: how its last copy that had only new nodes was placed.
        self._bought_whole: dict[int, Placed] = {}
        # The bundles of each (want, copy) that have been put where they were earmarked.
        self._pins: dict[tuple[int, int], dict[int, _Pin]] = {}
        for want in range(len(self.wants)):
            self._seat(want, running_only=True)

    @property
    def lots(self) -> list[PlannedNodes]:
        return [
            PlannedNodes(b.origin, b.node_type, b.room, b.id, b.nodes, b.seats)
            for b in self._bins.all
        ]

    def follow(self, earmarked: Iterable[PlannedNodes]) -> Self:
        """Take the seats of these lots as far as they still fit and are wanted, buying new ones."""
        for lot in earmarked:
            nodes = lot.nodes
            while nodes and (seated := self._follow_lot(lot, nodes)):
                nodes -= seated
            self.followed_all &= not nodes
        for (want, _), pins in sorted(self._pins.items(), key=lambda pair: pair[0]):
            ask = self.wants[want].ask
            if isinstance(ask, GroupAsk) and not self._complete(want, ask, pins):
                self.followed_all = False
                for bin, allocation in pins.values():
                    self._bins.give_back(bin, allocation)
        self._pins = {}
        return self

    def finish(self) -> Plan:
        """Seat the rest, oldest first.

        Leases that use no device get the room beside devices only after the work that uses those.
        Otherwise that work would find its node's CPUs taken, and buy more devices.
        """
        users = (want for want, (ask, _) in enumerate(self.wants) if _uses_devices(ask))
        last_user, deferred = max((want for want in users if self.left[want]), default=0), []
        for want, (ask, _) in enumerate(self.wants):
            if not self.left[want]:
                continue
            if want < last_user and isinstance(ask, Ask) and self._waits_for(ask):
                self._seat_on_plain(want, ask)
                deferred.append(want)
            else:
                self._seat(want, running_only=False)
        for want in deferred:
            self._seat(want, running_only=False)
        gave_up = {want for want in self._gave_up if self.left[want]}
        return Plan(self.lots, list(self.left), gave_up)

    def _seat(self, want: int, running_only: bool) -> None:
        ask = self.wants[want].ask
        if not self.left[want]:
            return
        if isinstance(ask, GroupAsk):
            self._seat_copies(want, ask, running_only)
            return
        for at in self._bins.with_room(ask.place, running_only):
            self._seat_leases(want, ask, at)
            if not self.left[want]:
                return
        if not running_only and self.stock.nodes:
            self._buy_for_leases(want, ask)

    def _seat_on_plain(self, want: int, ask: Ask) -> None:
        for at in self._bins.with_room(ask.place, running_only=False):
            if not self.left[want]:
                return
            if not wastes_devices(self._bins.all[at].room, ask.shapes):
                self._seat_leases(want, ask, at)
        self._buy_for_leases(want, ask)

    def _seat_copies(self, want: int, ask: GroupAsk, running_only: bool) -> None:
        """Each goes where the last one went for as long as it fits there, which takes no search."""
        shortlists = self._bins.shortlists(ask, running_only)
        while self.left[want]:
            pins = self._seat_group(want, ask, next(shortlists), {}, may_buy=not running_only)
            if not pins:
                return
            places = [
                (bin, bundles, Counter(ask.bundles[index] for index in bundles))
                for bin, bundles in _by_bin(pins).items()
            ]
            while self.left[want] and self._seat_again(want, places):
                pass

    def _seat_again(self, want: int, places: list[_Place]) -> bool:
        filled = []
        for bin, _, shapes in places:
            room, shares = bin.room.copy(), tuple[Share, ...]()
            for shape, count in shapes.items():
                if copies(room, shape) < count:
                    return False
                shares += fill(room, shape, count).shares
            filled.append((room, shares))
        copy = self.wants[want].times - self.left[want]
        for (bin, bundles, _), (room, shares) in zip(places, filled, strict=True):
            bin.room, bin.seats = room, (*bin.seats, Assignment(want, 0, copy, bundles, shares))
        self.left[want] -= 1
        return True

    def _buy_for_leases(self, want: int, ask: Ask) -> None:
        shopper = GreedyChooser(self.stock.supplies, ask, self._waits_for(ask))
        at = len(self._bins.all)
        while left := self.left[want]:
            if at == len(self._bins.all):
                if (purchase := shopper.best_buy(self.stock, left)) is None:
                    return
                self._buy(*purchase)
            self._seat_leases(want, ask, at)
            at += 1

    def _seat_leases(self, want: int, ask: Ask, at: int) -> None:
        left = self.left[want]
        if each := min(leases_that_fit(self._bins.all[at].room, ask), left):
            self._put_leases(self._bins.narrow(at, left // each), want, ask, each, {})

    def _put_leases(self, bin: Bin, want: int, ask: Ask, each: int, layout: Layout) -> None:
        if layout:
            taken = [layout[ask.hold].pop() for _ in range(each)]
            for allocation in taken:
                bin.take(allocation)
        else:
            bin.room = bin.room.copy()
            taken = [fill(bin.room, ask.hold, each)]
        bin.seats += (Assignment(want, each, shares=tuple(s for a in taken for s in a.shares)),)
        self.left[want] -= each * bin.nodes

    def _complete(self, want: int, ask: GroupAsk, pins: dict[int, _Pin]) -> bool:
        bins = self._bins.with_room_for_any(ask.bundles) if len(pins) < len(ask.bundles) else []
        return bool(self._seat_group(want, ask, bins, pins))

    def _seat_group(
        self,
        want: int,
        ask: GroupAsk,
        bins: list[Bin],
        pins: dict[int, _Pin],
        may_buy: bool = True,
    ) -> dict[int, _Pin]:
        """Seat one copy, some of whose bundles may be in place already. Empty if it cannot."""
        rest = [index for index in range(len(ask.bundles)) if index not in pins]
        if not self.left[want] or (rest and pins and ask.strategy is Strategy.STRICT_PACK):
            return {}
        if rest:
            kept, pinned = Counter(ask.kept), Counter(pin.bin for pin in pins.values())
            nodes = [bin for bin in bins for _ in range(min(bin.nodes, len(rest)))]
            candidates = [Candidate(bin.room, kept[bin.id] + pinned[bin]) for bin in nodes]
            bundles = [ask.bundles[index] for index in rest]
            stock = self.stock if may_buy else NO_STOCK
            if (found := self._search(want, bundles, ask.strategy, candidates, stock)) is None:
                return {}
            for index in found.bought:
                bought = self._buy(index, 1)
                nodes += [bought] * bought.nodes
            singles = {
                node: self._bins.single(nodes[node])
                for node in sorted({s.node for s in found.spots})
            }
            pins = dict(pins)
            for index, (node, allocation) in zip(rest, found.spots, strict=True):
                singles[node].take(allocation)
                pins[index] = _Pin(singles[node], allocation)
        self._commit(want, pins)
        return pins

    def _search(
        self,
        want: int,
        bundles: Sequence[Shape],
        strategy: Strategy,
        candidates: Sequence[Candidate],
        stock: LaunchBudget,
    ) -> Placed | None:
        afresh = not candidates and len(bundles) == len(self.wants[want].ask.shapes)
        if afresh and (last := self._bought_whole.get(want)) and _has(stock, last.bought):
            return last
        # The greedy pass would buy a node where backtracking could do without.
        for allowed in [NO_STOCK] * bool(candidates) + [stock] * bool(stock.nodes):
            attempt = partial(search, bundles, strategy, candidates)
            found = search_thriftily(attempt, allowed, self.wants[want].ask, self._waits_for)
            if isinstance(found, Placed):
                if afresh:
                    self._bought_whole[want] = found
                return found
            if found is Unplaced.GAVE_UP:
                self._gave_up.add(want)
        return None

    def _commit(self, want: int, pins: dict[int, _Pin]) -> None:
        copy = self.wants[want].times - self.left[want]
        for bin, bundles in _by_bin(pins).items():
            shares = tuple(share for index in bundles for share in pins[index].allocation.shares)
            bin.seats += (Assignment(want, copy=copy, bundles=bundles, shares=shares),)
        self.left[want] -= 1

    def _follow_lot(self, lot: PlannedNodes, most: int) -> int:
        """Returns on how many nodes the lot's seats were taken."""
        seats = [seat for seat in lot.seats if self.left[seat.want]]
        self.followed_all &= len(seats) == len(lot.seats)
        whole = [
            max(self.left[seat.want] // seat.leases, 1) if seat.leases else 1 for seat in seats
        ]
        bin = self._bin_for(lot, min(most, *whole)) if seats else None
        if bin is None:
            return 0
        layout = lay_out(bin.room, sum(map(self._shapes_of, seats), Counter()))
        for seat in sorted(seats, key=self._order_of):
            ask = self.wants[seat.want].ask
            if isinstance(ask, GroupAsk):
                self._pin(bin, seat, ask, layout)
                continue
            each = min(seat.leases, self.left[seat.want], leases_that_fit(bin.room, ask))
            self.followed_all &= each == seat.leases
            if each:
                self._put_leases(bin, seat.want, ask, each, layout)
        return bin.nodes

    def _shapes_of(self, seat: Assignment) -> Counter[Shape]:
        ask = self.wants[seat.want].ask
        if isinstance(ask, Ask):
            return Counter({ask.hold: min(seat.leases, self.left[seat.want])})
        return Counter(ask.bundles[index] for index in seat.bundles)

    def _order_of(self, seat: Assignment) -> tuple[bool, int]:
        ask = self.wants[seat.want].ask
        if isinstance(ask, Ask):
            return filling_order(ask)
        return min(filling_order(Ask(ask.bundles[i], ask.bundles[i])) for i in seat.bundles)

    def _pin(self, bin: Bin, seat: Assignment, ask: GroupAsk, layout: Layout) -> None:
        pins = self._pins.setdefault((seat.want, seat.copy), {})
        indexes = [index for index in seat.bundles if index not in pins]
        here = [Candidate(bin.room, ask.kept.count(bin.id))]
        found = search([ask.bundles[index] for index in indexes], ask.strategy, here)
        if not isinstance(found, Placed):
            self.followed_all = False
            return
        for index, spot in zip(indexes, found.spots, strict=True):
            allocation = layout[ask.bundles[index]].pop() if layout else spot.allocation
            bin.take(allocation)
            pins[index] = _Pin(bin, allocation)

    def _bin_for(self, lot: PlannedNodes, nodes: int) -> Bin | None:
        """The lot's own node; or up to so many new ones, from those owed to a minimum if any."""
        if lot.id:
            return self._by_id.get(lot.id)
        if (bin := self._untouched.get(lot.node_type)) is None:
            for index, supply in enumerate(self.stock.supplies):
                replicas = min(-(-nodes // supply.hosts), self.stock.replicas_of(index))
                if supply.node_type == lot.node_type and replicas:
                    bin = self._buy(index, replicas)
                    break
            else:
                return None
        if bin.nodes <= nodes:
            self._untouched.pop(lot.node_type, None)
            return bin
        self._untouched[lot.node_type] = bin
        return self._bins.add(bin.part(nodes))

    def _buy(self, index: int, replicas: int) -> Bin:
        supply, self.stock = self.stock.supplies[index], self.stock.less(index, replicas)
        nodes = replicas * supply.hosts
        return self._bins.add(Bin(Origin.NEW, supply.node_type, supply.room, "", nodes, ()))
