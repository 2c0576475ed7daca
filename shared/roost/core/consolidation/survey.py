"""Judges whether nodes can be emptied: what keeps each, and what a move would save.

The search, the GCS's check of its proposals and `roost why` all ask here, so they agree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from roost.core.consolidation.rehearsal import Rehearsal, after_moves, nodes_of, rehearse
from roost.core.consolidation.stays import Stay, StayCode
from roost.core.consolidation.work import (
    at_home_on,
    mobility,
    waiting_for_nodes,
    with_use_for,
    work_on,
)
from roost.core.model.phrases import MAX_LISTED
from roost.core.model.quantities import ONE
from roost.core.model.spec import NodeType
from roost.core.plan.caps import Headroom, LaunchRateLimit, node_cost
from roost.core.plan.earmarks import EarmarkWriter
from roost.core.plan.forecast import Forecast
from roost.core.plan.inputs import PlanningInputs, running_and_starting
from roost.core.plan.planner import plan_cheapest
from roost.core.plan.problem import DemandQueue, Planner, Problem, Request
from roost.core.schedule.drains import hosts_of
from roost.core.schedule.what_if import what_if
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Demand, GroupAsk
from roost.core.state.holds import HeldCapacity
from roost.core.state.nodes import Node
from roost.core.state.victims import may_preempt, protected_until_ms
from roost.internal.reports_pb2 import ProposedMove

# By default, no work may have come to a node or left it for this long.
QUIET_MS = 10_000
_MAX_DOUBLINGS = 20
# The GCS plans replacements too, for `why`, so the solver gets only small problems.
_MAX_REQUESTS_SOLVED = 12
plan_replacements = partial(plan_cheapest, may_solve=lambda count: count <= _MAX_REQUESTS_SOLVED)


class Option(NamedTuple):
    """A move that could be made, with the `node_cost` of its nodes and of those that it needs."""

    move: ProposedMove
    cost: int
    cost_after: int

    @property
    def saving(self) -> int:
        return self.cost - self.cost_after


def new_host_id(position: int) -> str:
    """Return the name by which a proposal calls a host that it launches."""
    return f"+{position}"


def type_of(state: State, node: Node) -> NodeType:
    """Return the type of a node that was launched."""
    return state.instances.live[node.info.instance_id].node_type


def quiet_until_ms(state: State, node: Node) -> int:
    """Return when a launched node will have been left alone for long enough to be emptied."""
    after_ms, kept_ms = state.spec.consolidation.after_ms, 0
    if after_ms is None:
        # Room that new work has used is kept as an idle node would be. Work would otherwise move
        # off a node after each burst, and back onto the one that the next burst launches.
        kept_ms = state.spec.idle_timeout_of(type_of(state, node))
        after_ms = QUIET_MS
    if node.moves_called_off:
        after_ms = max(after_ms, QUIET_MS) << min(node.moves_called_off, _MAX_DOUBLINGS)
    return max(node.changed_ms + after_ms, node.granted_ms + kept_ms)


class Survey:
    """The judgements for one state at one time. `count` makes later ones allow for a move.

    Make it outside any trial. Its methods take all the hosts of a replica together.
    """

    def __init__(self, state: State, now_ms: int, planner: Planner = plan_replacements) -> None:
        self.state, self.now_ms, self._planner = state, now_ms, planner
        self._headroom, self._rate_limit = Headroom.of(state), LaunchRateLimit.of(state)
        self._waiting, self._requested = waiting_for_nodes(state), requested_nodes(state, now_ms)
        self._idle = {id for id, node in state.nodes.live.items() if node.could_leave}
        self._moving: set[str] = set()
        self._receiving: set[str] = set()
        for move in state.moves.values():
            targets = [*move.instance_ids, *(each.target_id for each in move.destinations)]
            self._note(move.node_ids, targets)

    @property
    def nodes_left(self) -> int:
        """How many more nodes the budget lets be emptied at once."""
        return self.state.spec.consolidation.max_nodes - len(self._moving)

    def reasons(self, node: Node) -> list[Stay]:
        """Return why a live node stays, or how it is leaving."""
        hosts = hosts_of(self.state, node)
        if obstacles := self.obstacles(hosts):
            return obstacles
        with after_moves(self.state):
            found = self.option(hosts)
        if isinstance(found, Stay):
            return [found]
        if not self.is_within_budget(hosts):
            return [Stay(StayCode.MOVE_BUDGET)]
        return [Stay(StayCode.MOVE_DUE, cost=found.cost, cost_after=found.cost_after)]

    def obstacles(self, hosts: Sequence[Node]) -> list[Stay]:
        """Return what keeps a replica from being emptied, wherever its work would fit."""
        if hosts[0].id in self._moving:
            return [Stay(StayCode.MOVING)]
        if any(host.drain for host in hosts):
            return [Stay(StayCode.DRAINING)]
        if not hosts[0].info.instance_id:
            return [Stay(StayCode.NOT_LAUNCHED)]
        return [*self._lasting_obstacles(hosts)] or [*islice(self._passing_obstacles(hosts), 1)]

    def is_within_budget(self, nodes: Sequence[Node]) -> bool:
        # A replica that is larger than the budget could otherwise never go.
        is_alone = not self._moving and len(nodes) == type_of(self.state, nodes[0]).hosts
        return len(nodes) <= self.nodes_left or is_alone

    def keeps_minimums(self, nodes: Sequence[Node]) -> bool:
        counts = Counter(node.info.node_type for node in nodes)
        return all(self._headroom.may_lose(name, count) for name, count in counts.items())

    def may_launch(self, names: Sequence[str]) -> bool:
        """True if a replica of each of these types may be launched now."""
        headroom, rate_limit = self._headroom.copy(), deepcopy(self._rate_limit)
        hosts = {each.name: each.hosts for each in self._trusted_types}
        for name in names:
            if not (name in hosts and headroom.may_launch(name)):
                return False
            if not rate_limit.allows(name, hosts[name]):
                return False
            headroom.add(name, hosts[name])
            rate_limit.add(name, hosts[name])
        return True

    def option(self, nodes: Sequence[Node], may_launch: bool = True) -> Option | Stay:
        """Return the move that would empty these nodes, or why none is worth making.

        Call it inside `after_moves`.
        """
        state, launches = self.state, list[str]()
        with what_if(state) as trial:
            rehearsal = rehearse(trial, nodes, in_full=may_launch)
            cost_after = self._idle_cost({target for _, target in rehearsal.placed})
            if rehearsal.left and not (may_launch and (launches := self._buy(rehearsal))):
                return Stay(StayCode.NO_ROOM, demands=rehearsal.left)
        cost = sum(node_cost(state.spec, type_of(state, node)) for node in nodes)
        bought = (state.spec.types[name] for name in launches)
        cost_after += sum(node_cost(state.spec, each) * each.hosts for each in bought)
        saving = cost - cost_after
        if saving <= 0 or saving * ONE < cost * state.spec.consolidation.min_saving:
            return Stay(StayCode.SMALL_SAVING, cost=cost, cost_after=cost_after)
        if launches and not self.may_launch(launches):
            return Stay(StayCode.LAUNCH_RATE)
        move = ProposedMove(
            node_ids=[node.id for node in nodes],
            launches=launches,
            destinations=rehearsal.destinations(),
            saving_micros=saving if state.spec.is_priced else 0,
        )
        return Option(move, cost, cost_after)

    def count(self, move: ProposedMove) -> None:
        """Count a move against the budget, the minimums and the caps."""
        self._note(move.node_ids, [each.target_id for each in move.destinations])
        for name in move.launches:
            hosts = self.state.spec.types[name].hosts
            self._headroom.existing[name] += hosts
            self._rate_limit.add(name, hosts)

    def _note(self, node_ids: Sequence[str], target_ids: Sequence[str]) -> None:
        for node in nodes_of(self.state, node_ids):
            self._moving.add(node.id)
            if not node.drain:
                self._headroom.staying[node.info.node_type] -= 1
        self._receiving.update(n.id for n in map(self.state.target_node, target_ids) if n)

    def _lasting_obstacles(self, hosts: Sequence[Node]) -> Iterator[Stay]:
        state = self.state
        if not self.keeps_minimums(hosts):
            yield Stay(StayCode.MIN_WORKERS)
        if any(host.id in self._requested for host in hosts):
            yield Stay(StayCode.REQUESTED)
        work = work_on(state, hosts)
        if work and not state.spec.consolidation.enabled:
            yield Stay(StayCode.CONSOLIDATION_OFF)
        at_home = at_home_on(state, hosts)
        # Calls that were made by work which moves come to an end, so they keep no node.
        if at_home or (not work and any(host.pinned for host in hosts)):
            yield Stay(StayCode.HOME_OF_WORK, demands=at_home)
        if unmovable := [each for each in work if not mobility(state, each).can_move]:
            yield Stay(StayCode.UNMOVABLE_WORK, work=unmovable)

    def _passing_obstacles(self, hosts: Sequence[Node]) -> Iterator[Stay]:
        state, node_type = self.state, type_of(self.state, hosts[0])
        if any(host.id in self._receiving for host in hosts):
            yield Stay(StayCode.RECEIVING)
        waiting = (each for host in hosts for each in with_use_for(host, self._waiting))
        if demands := list({each.id: each for each in islice(waiting, MAX_LISTED)}.values()):
            yield Stay(StayCode.WORK_WAITS, demands=demands)
        if not (work := work_on(state, hosts)):
            times = (self.now_ms if x.idle_since_ms is None else x.idle_since_ms for x in hosts)
            yield Stay(StayCode.IDLE, until_ms=max(times) + state.spec.idle_timeout_of(node_type))
        times_ms = [quiet_until_ms(state, host) for host in hosts]
        times_ms += (protected_until_ms(state, each) for each in work if may_preempt(state, each))
        if len(hosts) < node_type.hosts:
            times_ms.append(self.now_ms + QUIET_MS)
        if max(times_ms) > self.now_ms:
            yield Stay(StayCode.TOO_RECENT, until_ms=max(times_ms))

    def _idle_cost(self, target_ids: set[str]) -> int:
        """Return the cost of those targets that would leave as idle if they were given no work."""
        state, idle = self.state, self._idle - self._receiving - self._requested
        replicas = (hosts_of(state, state.nodes.live[id]) for id in target_ids & idle)
        leaving = {
            host.id: node_cost(state.spec, type_of(state, host))
            for hosts in replicas
            if idle.issuperset(host.id for host in hosts) and self.keeps_minimums(hosts)
            for host in hosts
        }
        return sum(leaving.values())

    def _buy(self, rehearsal: Rehearsal) -> list[str]:
        """Plan new nodes for what a rehearsal has left, and add them to its places.

        Return the type of each replica, or nothing if the caps allow no plan.
        """
        by_ask: dict[Ask | GroupAsk, list[Demand]] = {}
        for demand in rehearsal.left:
            by_ask.setdefault(demand.ask._replace(accounts=()), []).append(demand)
        queues = [DemandQueue(ask, each, [1] * len(each), ask) for ask, each in by_ask.items()]
        requests = [Request(queue.ask, len(queue.demands)) for queue in queues]
        plan = self._planner(
            Problem([], self._headroom.launch_budget(self._trusted_types), requests)
        )
        if any(plan.unassigned):
            return []
        writer, names = EarmarkWriter(queues), list[str]()
        planned = (x for nodes in plan.planned_nodes for x in writer.planned_launches(nodes))
        # The hosts of one replica must be next to each other.
        for name, nodes, earmarks in sorted(planned, key=lambda each: each.node_type):
            for position in range(len(names), len(names) + nodes):
                for earmark in earmarks:
                    count = earmark.count or len(earmark.bundles)
                    rehearsal.placed[earmark.demand_id, new_host_id(position)] += count
            names += [name] * nodes
        types = self.state.spec.types
        return [name for name, n in Counter(names).items() for _ in range(n // types[name].hosts)]

    @cached_property
    def _trusted_types(self) -> list[NodeType]:
        """The node types whose launches have not failed lately."""
        back_offs = self.state.back_offs
        return [
            each
            for each in self.state.spec.node_types
            if each.name not in back_offs or back_offs[each.name].avoid_until_ms <= self.now_ms
        ]


def requested_nodes(state: State, now_ms: int) -> set[str]:
    """Return the ids of the nodes that `request_resources` keeps."""
    if not state.floors:
        return set()
    inputs = PlanningInputs([], running_and_starting(state), {}, HeldCapacity(state))
    planned_nodes = Forecast(state, now_ms, inputs).floors.plan.planned_nodes
    return {planned.id for planned in planned_nodes if planned.assignments}
