"""A planner that takes the wants in order: fill what there is, then buy what serves cheapest."""

from collections import Counter

from roost.core.demands import Ask, GroupAsk
from roost.core.fit import Room, copies, fill
from roost.core.scaling.plans import Lot, Origin, Plan, Problem, Seat
from roost.core.search import NO_STOCK, Candidate, Placed, Spot, Unplaced, search


def plan_greedily(problem: Problem) -> Plan:
    packing = _Packing(problem)
    unseated = [
        packing.seat_leases(index, ask, times)
        if isinstance(ask, Ask)
        else packing.seat_groups(index, ask, times)
        for index, (ask, times) in enumerate(problem.wants)
    ]
    return Plan(packing.lots, unseated, packing.gave_up)


def leases_that_fit(room: Room, ask: Ask) -> int:
    return copies(room, ask.hold) if copies(room, ask.place) else 0


class _Packing:
    def __init__(self, problem: Problem) -> None:
        self.lots = list(problem.lots)
        self.stock = problem.stock
        self.gave_up: set[int] = set()

    def seat_leases(self, want: int, ask: Ask, left: int) -> int:
        """Returns how many are left without a seat."""
        at = 0
        while left and (at < len(self.lots) or self._buy_for(ask, left)):
            lot = self.lots[at]
            if each := min(leases_that_fit(lot.room, ask), left):
                nodes = min(lot.nodes, left // each)
                room = lot.room.copy()
                fill(room, ask.hold, each)
                seated = lot._replace(room=room, nodes=nodes, seats=(*lot.seats, Seat(want, each)))
                rest = [lot._replace(nodes=lot.nodes - nodes)] if nodes < lot.nodes else []
                self.lots[at : at + 1] = [seated, *rest]
                left -= each * nodes
            at += 1
        return left

    def _buy_for(self, ask: Ask, left: int) -> bool:
        supplies = self.stock.supplies
        holds = {
            index: min(count, left)
            for index, supply in enumerate(supplies)
            if self.stock.replicas_of(index) and (count := leases_that_fit(supply.room, ask))
        }
        if not holds:
            return False

        def price(index: int) -> tuple[int, float, int]:
            supply = supplies[index]
            served = min(holds[index] * supply.hosts, left)
            return supply.reluctance, supply.cost * supply.hosts / served, -served

        def has_spare_devices(index: int) -> bool:
            return any(not ask.hold.amount(name) for name in supplies[index].room.devices)

        # Where the cluster's cap would leave work over, larger nodes beat cheaper ones; but that
        # is no reason to buy GPUs for work that uses none.
        cheapest, enough = min(holds, key=price), -(-left // self.stock.nodes)
        rivals = [
            index
            for index in holds
            if supplies[index].reluctance == supplies[cheapest].reluctance
            and has_spare_devices(index) <= has_spare_devices(cheapest)
        ]
        best = min(rivals, key=lambda index: (-min(holds[index], enough), price(index)))
        filled = left // (holds[best] * supplies[best].hosts)
        self.lots.append(self._buy(best, min(max(filled, 1), self.stock.replicas_of(best))))
        return True

    def _buy(self, index: int, replicas: int) -> Lot:
        supply, self.stock = self.stock.supplies[index], self.stock.less(index, replicas)
        return Lot(Origin.NEW, supply.node_type, supply.room, nodes=replicas * supply.hosts)

    def seat_groups(self, want: int, ask: GroupAsk, times: int) -> int:
        """Returns how many copies are left without seats."""
        shapes = set(ask.bundles)
        for copy in range(times):
            self._single_out(len(ask.bundles))
            singles = [
                at
                for at, lot in enumerate(self.lots)
                if lot.nodes == 1 and any(copies(lot.room, shape) for shape in shapes)
            ]
            kept = Counter(ask.kept)
            candidates = [Candidate(self.lots[at].room, kept[self.lots[at].id]) for at in singles]
            # The greedy pass would buy a node where backtracking could do without.
            found = at_hand = search(ask.bundles, ask.strategy, candidates, NO_STOCK)
            if not isinstance(found, Placed) and self.stock.nodes:
                found = search(ask.bundles, ask.strategy, candidates, self.stock)
            if not isinstance(found, Placed):
                if Unplaced.GAVE_UP in (found, at_hand):
                    self.gave_up.add(want)
                return times - copy
            for index in found.bought:
                lot = self._buy(index, 1)
                singles += range(len(self.lots), len(self.lots) + lot.nodes)
                self.lots += [lot._replace(nodes=1)] * lot.nodes
            self._seat_bundles(Seat(want, copy=copy), found.spots, singles)
        return 0

    def _single_out(self, most: int) -> None:
        """The search wants single nodes, and a group needs no more of them than it has bundles."""
        lots = []
        for lot in self.lots:
            singles = min(lot.nodes, most)
            lots += [lot if lot.nodes == 1 else lot._replace(nodes=1)] * singles
            if lot.nodes > singles:
                lots.append(lot._replace(nodes=lot.nodes - singles))
        self.lots = lots

    def _seat_bundles(self, seat: Seat, spots: list[Spot], singles: list[int]) -> None:
        by_lot: dict[int, list[int]] = {}
        for bundle, spot in enumerate(spots):
            by_lot.setdefault(singles[spot.node], []).append(bundle)
        for at, bundles in by_lot.items():
            lot, room = self.lots[at], self.lots[at].room.copy()
            for bundle in bundles:
                room.take(spots[bundle].allocation)
            seats = (*lot.seats, seat._replace(bundles=tuple(bundles)))
            self.lots[at] = lot._replace(room=room, seats=seats)
