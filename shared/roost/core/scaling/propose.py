"""The autoscaler's decision: which launches, cancellations and drains to propose."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from roost.core.demands import Group
from roost.core.nodes import Instance
from roost.core.scaling.caps import Pace
from roost.core.scaling.forecast import (
    Forecast,
    Line,
    idle_since_ms,
    lot_id,
    new_nodes,
    waiting_lines,
)
from roost.core.scaling.greedy import plan_greedily
from roost.core.scaling.plans import Lot, Origin, Planner, Seat
from roost.core.state import State
from roost.internal.reports_pb2 import Launch, Proposal, Purpose
from roost.internal.types_pb2 import Earmark

# Bounds one report. The rest follows in the next round, which these launches set off.
MAX_LAUNCHES_PROPOSED = 2000


class Advice(NamedTuple):
    """`proposal` is None if all is well. Unless an event comes first, plan again at `again_ms`."""

    proposal: Proposal | None
    again_ms: int | None


def propose(state: State, now_ms: int, planner: Planner = plan_greedily) -> Advice:
    forecast = Forecast(state, now_ms, planner, waiting_lines(state))
    proposal = Proposal(sequence=state.sequence)
    _add_launches(proposal, forecast)
    times = _add_departures(proposal, forecast)
    times += [b.retry_at_ms for b in state.back_offs.values() if b.retry_at_ms > now_ms]
    changes = proposal.launches or proposal.purposes or proposal.cancels or proposal.drains
    return Advice(proposal if changes else None, min(times, default=None))


def _add_launches(proposal: Proposal, forecast: Forecast) -> None:
    state, lots = forecast.state, forecast.now.plan.lots
    dealer = _Dealer(forecast.lines)
    for lot in lots:
        if lot.origin is Origin.RUNNING:
            dealer.deal(lot.seats)
        elif lot.origin is Origin.STARTING:
            earmarks = dealer.deal(lot.seats)
            if earmarks != state.instances.live[lot.id].earmarks:
                proposal.purposes.append(Purpose(instance_id=lot.id, earmarks=earmarks))
    wanted = [(lot.node_type, lot.nodes, lot.seats) for lot in lots if lot.origin is Origin.NEW]
    # A floor must not take the places that are being cleared for waiting work.
    if not any(lot.seats for lot in forecast.after_leaving.plan.lots):
        for_floors = new_nodes(forecast.floors.plan.lots) - new_nodes(lots)
        wanted += [(name, nodes, ()) for name, nodes in for_floors.items()]
    pace = Pace.of(state)
    for launch in _replicas(state, wanted, dealer):
        if not pace.allows(len(launch.hosts)) or len(proposal.launches) >= MAX_LAUNCHES_PROPOSED:
            break
        pace.pending += len(launch.hosts)
        proposal.launches.append(launch)


def _replicas(
    state: State, wanted: Iterable[tuple[str, int, Sequence[Seat]]], dealer: "_Dealer"
) -> Iterator[Launch]:
    gathering: dict[str, list[Purpose]] = {}
    for name, nodes, seats in wanted:
        for _ in range(nodes):
            gathering.setdefault(name, []).append(Purpose(earmarks=dealer.deal(seats)))
            if len(gathering[name]) == state.spec.types[name].hosts:
                yield Launch(node_type=name, hosts=gathering.pop(name))


def _add_departures(proposal: Proposal, forecast: Forecast) -> list[int]:
    """Returns when each replica that is only waiting out its idle timeout will be due."""
    state, headroom, due_ms = forecast.state, forecast.now.headroom.copy(), []
    planned, in_the_way = _make_way(forecast)
    # While its other launches are tried again, a group keeps those that are under way.
    awaited = _bought_again(forecast, new_nodes(_seated(forecast.after_back_off.plan.lots)))
    floored = {lot.id for lot in _seated(forecast.floors.plan.lots)}
    for replica in sorted(forecast.spare, key=lambda r: r[0].replica_id not in in_the_way):
        id, node_type = replica[0].replica_id, replica[0].node_type
        idle_ms = idle_since_ms(state, replica)
        if id in planned or not headroom.may_lose(node_type.name, len(replica)):
            continue
        if id not in in_the_way:
            if any(lot_id(host) in floored for host in replica):
                continue
            if idle_ms is None:
                if id in awaited:
                    continue
            else:
                timeout_ms = state.spec.idle_timeout_of(state.spec.types[node_type.name])
                if idle_ms + timeout_ms > forecast.now_ms:
                    due_ms.append(idle_ms + timeout_ms)
                    continue
        headroom.add(node_type.name, -len(replica))
        (proposal.cancels if idle_ms is None else proposal.drains).append(id)
    return due_ms


def _make_way(forecast: Forecast) -> tuple[set[str], set[str]]:
    """Where spare replicas fill a cap: those that waiting work will use, and those that must go."""
    plan, headroom = forecast.after_leaving
    if not any(lot.seats for lot in plan.lots):
        return set(), set()
    planned = _bought_again(forecast, new_nodes(plan.lots) - new_nodes(forecast.now.plan.lots))
    in_the_way, places = set(), headroom.nodes_left()
    for replica in reversed(forecast.displaced):
        if replica[0].replica_id in planned:
            continue
        if places >= len(replica):
            places -= len(replica)
        else:
            in_the_way.add(replica[0].replica_id)
    return planned, in_the_way


def _bought_again(forecast: Forecast, bought: Counter[str]) -> set[str]:
    """The displaced replicas that a later stage would only have to launch anew."""
    ids = set()
    for replica in reversed(forecast.displaced):
        if bought[name := _type_of(replica)] > 0:
            bought[name] -= len(replica)
            ids.add(replica[0].replica_id)
    return ids


def _type_of(replica: Sequence[Instance]) -> str:
    return replica[0].node_type.name


def _seated(lots: Iterable[Lot]) -> list[Lot]:
    return [lot for lot in lots if lot.seats]


class _Dealer:
    """Turns seats into earmarks, giving each line's oldest demand the soonest node."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        # For each line: the demand that is next, and how many of its leases are dealt.
        self._next = [(0, 0)] * len(lines)

    def deal(self, seats: Iterable[Seat]) -> list[Earmark]:
        return [earmark for seat in seats for earmark in self._earmarks(seat)]

    def _earmarks(self, seat: Seat) -> Iterator[Earmark]:
        demands = self._lines[seat.want].demands
        if isinstance(group := demands[seat.copy], Group):
            unplaced = group.unplaced
            yield Earmark(demand_id=group.id, bundles=[unplaced[index] for index in seat.bundles])
        left = seat.leases
        while left:
            at, dealt = self._next[seat.want]
            count = min(left, demands[at].unmet - dealt)
            done = dealt + count == demands[at].unmet
            self._next[seat.want] = (at + 1, 0) if done else (at, dealt + count)
            left -= count
            yield Earmark(demand_id=demands[at].id, count=count)
