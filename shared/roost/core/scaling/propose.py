"""The autoscaler's decision: which launches, cancellations and drains to propose."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from roost.core.demands import Group, GroupAsk
from roost.core.scaling.caps import Pace
from roost.core.scaling.forecast import (
    Forecast,
    idle_since_ms,
    lot_id,
    new_nodes,
)
from roost.core.scaling.greedy import plan_greedily
from roost.core.scaling.plans import Origin, Planner, Seat
from roost.core.scaling.present import Line, present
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
    forecast = Forecast(state, now_ms, planner, present(state))
    proposal = Proposal(sequence=state.sequence)
    awaited = _awaited(forecast)
    _add_launches(proposal, forecast, awaited)
    times = _add_departures(proposal, forecast, awaited)
    times += [b.retry_at_ms for b in state.back_offs.values() if b.retry_at_ms > now_ms]
    changes = proposal.launches or proposal.purposes or proposal.cancels or proposal.drains
    return Advice(proposal if changes else None, min(times, default=None))


def _add_launches(proposal: Proposal, forecast: Forecast, awaited: set[str]) -> None:
    state, lots = forecast.state, forecast.now.plan.lots
    dealer = _Dealer(forecast.lines)
    for lot in lots:
        if lot.origin is Origin.RUNNING:
            dealer.deal(lot.seats)
        elif lot.origin is Origin.STARTING and lot.id not in awaited:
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


def _add_departures(proposal: Proposal, forecast: Forecast, awaited: set[str]) -> list[int]:
    """Returns when each replica that is only waiting out its idle timeout will be due."""
    state, headroom, later_ms = forecast.state, forecast.now.headroom.copy(), []
    planned, in_the_way = _make_way(forecast)
    needed = awaited | {lot.id for lot in forecast.floors.plan.lots if lot.seats}
    for replica in sorted(forecast.spare, key=lambda r: r[0].replica_id not in in_the_way):
        id, name = replica[0].replica_id, replica[0].node_type.name
        if id in planned or not headroom.may_lose(name, len(replica)):
            continue
        idle_ms = idle_since_ms(state, replica)
        if id not in in_the_way:
            if any(lot_id(host) in needed for host in replica):
                continue
            timeout_ms = state.spec.idle_timeout_of(state.spec.types[name])
            if idle_ms is not None and idle_ms + timeout_ms > forecast.now_ms:
                later_ms.append(idle_ms + timeout_ms)
                continue
        headroom.add(name, -len(replica))
        (proposal.cancels if idle_ms is None else proposal.drains).append(id)
    return later_ms


def _awaited(forecast: Forecast) -> set[str]:
    """Starting instances whose group cannot be completed just now, but still waits.

    Cancelling them would let a brief task, or one failed launch, undo minutes of start-up.
    """
    blocked = {
        demand.id
        for line, unseated in zip(forecast.lines, forecast.now.plan.unseated, strict=True)
        if unseated and isinstance(line.ask, GroupAsk)
        for demand in line.demands[-unseated:]
    }
    instances = forecast.state.instances.live
    return {
        lot.id
        for lot in forecast.now.plan.lots
        if lot.origin is Origin.STARTING and not lot.seats
        if any(earmark.demand_id in blocked for earmark in instances[lot.id].earmarks)
    }


def _make_way(forecast: Forecast) -> tuple[set[str], set[str]]:
    """Where spare replicas fill a cap: those that waiting work will use, and those that must go."""
    planned: set[str] = set()
    in_the_way: set[str] = set()
    plan, headroom = forecast.after_leaving
    if any(lot.seats for lot in plan.lots):
        bought = new_nodes(plan.lots) - new_nodes(forecast.now.plan.lots)
        places = headroom.nodes_left()
        for replica in reversed(forecast.displaced):
            id, name = replica[0].replica_id, replica[0].node_type.name
            if bought[name] > 0:
                bought[name] -= len(replica)
                planned.add(id)
            elif places >= len(replica):
                places -= len(replica)
            else:
                in_the_way.add(id)
    return planned, in_the_way


class _Dealer:
    """Turns seats into earmarks, giving each line's oldest demand the soonest node."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        # For each line: the demand that is next, and how many of its leases are dealt.
        self._next = [(0, 0)] * len(lines)

    def deal(self, seats: Iterable[Seat]) -> list[Earmark]:
        return [earmark for seat in seats for earmark in self._earmarks(seat)]

    def _earmarks(self, seat: Seat) -> Iterator[Earmark]:
        _, demands, _, held = self._lines[seat.want]
        if isinstance(group := demands[seat.copy], Group):
            unplaced = [position for position in group.unplaced if position not in held]
            yield Earmark(demand_id=group.id, bundles=[unplaced[index] for index in seat.bundles])
        left = seat.leases
        while left:
            at, dealt = self._next[seat.want]
            count = min(left, demands[at].unmet - dealt)
            done = dealt + count == demands[at].unmet
            self._next[seat.want] = (at + 1, 0) if done else (at, dealt + count)
            left -= count
            yield Earmark(demand_id=demands[at].id, count=count)
