"""Looks for moves that are worth making. The autoscaler calls it when it has nothing else to do.

Each search tries a few replicas, the most wasteful first, and the next goes on with the others. So
one costs little at any size.
"""

from collections.abc import Hashable, Iterator, Sequence

from roost.core.autoscale.propose import ScalingDecision
from roost.core.consolidation.rehearsal import after_moves, rehearse
from roost.core.consolidation.stays import StayCode
from roost.core.consolidation.survey import (
    Option,
    Survey,
    plan_replacements,
    quiet_until_ms,
    type_of,
)
from roost.core.consolidation.work import has_movable_work
from roost.core.model.quantities import ONE
from roost.core.plan.caps import node_cost
from roost.core.plan.problem import Plan, Planner, Problem
from roost.core.schedule.drains import hosts_of
from roost.core.state.cluster import State
from roost.core.state.nodes import Node
from roost.internal.reports_pb2 import Proposal, ProposedMove

SEARCH_PAUSE_MS = 2_000
# One search looks at the work of so many replicas, and tries to empty so many of them.
_MAX_LOOKED_AT = 256
_MAX_TRIED = 24
# The most replicas that are replaced in one move.
_MAX_TOGETHER = 6
_PLANS_KEPT = 256

_Replica = list[Node]


class MoveSearch:
    """The search, and how far it has come. Losing it costs only a fresh start."""

    def __init__(self, planner: Planner = plan_replacements) -> None:
        # How many nodes it has ranked and what-ifs it has asked, by which a simulation paces it.
        self.ranked = self.attempts = 0
        self._planner = planner
        self._plans: dict[Hashable, Plan] = {}
        self._searched_ms: int | None = None
        # A sweep is the searches that it takes to look at every node once.
        self._looked_at: set[str] = set()
        self._sweep_sequence = -1
        # When time alone may make a move possible.
        self._again_ms: int | None = None

    def due_ms(self, state: State) -> int | None:
        """Return when the next search is due, or None if only an event can call for one."""
        spec = state.spec
        if not spec.consolidation.enabled or not state.instances.live:
            return None
        if all(bounds.minimum == bounds.maximum for bounds in spec.bounds.values()):
            return None
        earliest_ms = 0 if self._searched_ms is None else self._searched_ms + SEARCH_PAUSE_MS
        if self._looked_at or state.sequence != self._sweep_sequence:
            return earliest_ms
        return None if self._again_ms is None else max(self._again_ms, earliest_ms)

    def added_to(self, decision: ScalingDecision, state: State, now_ms: int) -> ScalingDecision:
        """Return a round's decision, with any moves if it has no proposal of its own."""
        if decision.proposal:
            return decision
        proposal = self.propose(state, now_ms)
        times_ms = [each for each in (decision.again_ms, self.due_ms(state)) if each is not None]
        return decision._replace(proposal=proposal, again_ms=min(times_ms, default=None))

    def propose(self, state: State, now_ms: int) -> Proposal | None:
        """Search if that is due, and return the moves that were found, if any."""
        if (due_ms := self.due_ms(state)) is None or due_ms > now_ms:
            return None
        self._searched_ms = now_ms
        if not self._looked_at:
            self._sweep_sequence, self._again_ms = state.sequence, None
        for back_off in state.back_offs.values():
            self._wake_at(back_off.avoid_until_ms, now_ms)
        if not (has_movable_work(state) and (quiet := self._quiet_nodes(state, now_ms))):
            self._looked_at.clear()
            return None
        self.ranked += len(quiet)
        survey = Survey(state, now_ms, self._plan)
        replicas = self._candidates(survey, quiet) if survey.nodes_left > 0 else []
        if survey.nodes_left <= 0 or self._looked_at.issuperset(node.id for node in quiet):
            self._looked_at.clear()
        if not (moves := self._moves(survey, replicas) if replicas else []):
            return None
        # The proposal may be lost, or come too early for the GCS's clock.
        self._sweep_sequence = -1
        return Proposal(sequence=state.sequence, moves=moves)

    def _quiet_nodes(self, state: State, now_ms: int) -> list[Node]:
        """Return the workers in use that are yet to be looked at, and have been left alone."""
        quiet = []
        for id, node in reversed(state.nodes.live.items()):
            if node.in_use and node.info.instance_id and id not in self._looked_at:
                if (until_ms := quiet_until_ms(state, node)) > now_ms:
                    self._wake_at(until_ms, now_ms)
                else:
                    quiet.append(node)
        return quiet

    def _candidates(self, survey: Survey, quiet: list[Node]) -> list[_Replica]:
        """Return the next replicas that nothing keeps, the most wasteful first."""
        state, replicas = survey.state, list[_Replica]()
        for node in sorted(quiet, key=_Waste(state), reverse=True)[:_MAX_LOOKED_AT]:
            if node.id in self._looked_at:
                continue
            hosts = hosts_of(state, node)
            self._looked_at.update(host.id for host in hosts)
            if not (obstacles := survey.obstacles(hosts)):
                replicas.append(hosts)
                if len(replicas) == _MAX_TRIED:
                    break
            elif obstacles[0].code is StayCode.TOO_RECENT:
                self._wake_at(obstacles[0].until_ms, survey.now_ms)
        return replicas

    def _moves(self, survey: Survey, replicas: list[_Replica]) -> list[ProposedMove]:
        """Return the moves that need no launch, or else the best one that does."""
        moves: list[ProposedMove] = []
        with after_moves(survey.state) as trial:
            for hosts in replicas:
                # An earlier move may have work for it, or may leave it to a minimum.
                if moves and survey.obstacles(hosts):
                    continue
                if option := self._option(survey, hosts, may_launch=False):
                    moves.append(option.move)
                    rehearse(trial, hosts, option.move.destinations)
                    survey.count(option.move)
            if moves:
                return moves
            options = filter(None, (self._option(survey, each) for each in _sets_of(replicas)))
            best = max(options, key=lambda option: option.saving, default=None)
        return [best.move] if best else []

    def _option(
        self, survey: Survey, nodes: Sequence[Node], may_launch: bool = True
    ) -> Option | None:
        if not (survey.is_within_budget(nodes) and survey.keeps_minimums(nodes)):
            return None
        self.attempts += 1
        option = survey.option(nodes, may_launch)
        return option if isinstance(option, Option) else None

    def _plan(self, problem: Problem) -> Plan:
        """Plan replacements, or recall the plan, as one search asks much the same as the last."""
        most = sum(len(ask.shapes) * times for ask, times in problem.requests)
        supplies = (
            (each.node_type, each.cost, each.hosts, min(each.replicas, most), repr(each.resources))
            for each in problem.budget.supplies
        )
        largest = max((each.hosts for each in problem.budget.supplies), default=1)
        key = (*problem.requests,), (*supplies,), min(problem.budget.nodes, most * largest)
        self._plans[key] = plan = self._plans.pop(key, None) or self._planner(problem)
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan

    def _wake_at(self, time_ms: int, now_ms: int) -> None:
        if time_ms > now_ms and (self._again_ms is None or time_ms < self._again_ms):
            self._again_ms = time_ms


def _sets_of(replicas: list[_Replica]) -> Iterator[list[Node]]:
    """Yield the nodes of each replica, and those of the first two, three and so on."""
    yield from replicas
    for count in range(2, min(len(replicas), _MAX_TOGETHER) + 1):
        yield [node for hosts in replicas[:count] for node in hosts]


class _Waste:
    """Estimates a node's cost, less that of the least part of any type that has what it uses."""

    def __init__(self, state: State) -> None:
        self._state, spec = state, state.spec
        self._offers = [
            (node_cost(spec, each), each.expected_resources)
            for each in spec.node_types
            if spec.bounds[each.name].maximum
        ]

    def __call__(self, node: Node) -> int:
        used = [(name, units) for name in node.empty.amounts if (units := node.used(name))]
        cost = node_cost(self._state.spec, type_of(self._state, node))
        parts = (
            price * max((units * ONE // offer[name] for name, units in used), default=0) // ONE
            for price, offer in self._offers
            if all(offer.get(name) for name, _ in used)
        )
        return cost - min(parts, default=cost)
