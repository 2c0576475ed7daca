"""Tries one lease, group or floor on an empty cluster that has grown as far as a spec allows.

`impossible` tries the spec in force, and the search for a fix tries changed ones.
"""

from collections.abc import Sequence

from roost.core.fit.resources import copies
from roost.core.model.shapes import Shape
from roost.core.model.spec import ClusterSpec
from roost.core.plan.caps import Headroom
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.plan.forecast import floor_requests, nodes_for_minimums
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Origin, PlannedNodes, Problem, Request
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Floor, GroupAsk
from roost.core.state.verdicts import EmptyNode


class EmptyClusterTrial:
    """Plans one subject on the fixed nodes, which no launch could replace, and on new ones."""

    def __init__(
        self, state: State, subject: Ask | GroupAsk | Floor, fixed_nodes: list[list[EmptyNode]]
    ) -> None:
        self._state, self.fixed_nodes = state, fixed_nodes
        if isinstance(subject, Floor):
            self._requests = floor_requests(subject.shapes)
        elif isinstance(subject, GroupAsk):
            self._requests = [Request(subject._replace(kept=()), 1)]
        else:
            self._requests = [Request(subject, 1)]
        count = sum(request.times for request in self._requests)
        # The most nodes of any one type that the subject could use.
        self.most_nodes = max(len(shapes_of(subject)), count)
        # Only a floor asks for many things at once.
        self._is_many = count > 1

    def fits(self, spec: ClusterSpec) -> bool:
        """True if the planner finds nodes for all of the subject under this spec."""
        return not any(plan_greedily(self._problem(spec)).unassigned)

    def may_fit(self) -> bool:
        """True if it fits under the spec in force, or if a search gave up before it could tell."""
        plan = plan_greedily(self._problem(self._state.spec))
        return not any(plan.unassigned) or bool(plan.gave_up)

    def is_misfit_certain(self) -> bool:
        """True if no choice of nodes could hold a subject for which `may_fit` is False.

        One lease or group is searched for in full. A floor is packed greedily, which can leave out
        what a better packing would hold.
        """
        if not self._is_many:
            return True
        problem = self._problem(self._state.spec)
        return any(_most_copies(problem, ask.shapes[0]) < times for ask, times in self._requests)

    def _problem(self, spec: ClusterSpec) -> Problem:
        headroom = Headroom(spec)
        planned = [
            PlannedNodes(Origin.RUNNING, "", equal[0].resources, nodes=len(equal))
            for equal in self.fixed_nodes
        ]
        planned += nodes_for_minimums(headroom, spec.node_types)
        # One lease or group gets devices if nothing else could hold it, but a floor does not.
        rule = DeviceNodeRule(self._state, spec, spec.node_types) if self._is_many else None
        return Problem(
            planned, headroom.launch_budget(spec.node_types), self._requests, device_rule=rule
        )


def shapes_of(subject: Ask | GroupAsk | Floor) -> Sequence[Shape]:
    if isinstance(subject, Floor):
        return [shape for shape, _ in subject.shapes]
    return subject.shapes


def named_nodes(shapes: Sequence[Shape]) -> set[str]:
    """Return the ids of the nodes that any of these shapes, or a choice of one, is pinned to."""
    return {id for shape in shapes if shape.selector for id in shape.wanted_nodes}


def _most_copies(problem: Problem, shape: Shape) -> int:
    """Return the most copies of a shape that any launches could hold, whatever they cost."""
    total = sum(
        copies(planned.resources, shape) * planned.nodes for planned in problem.planned_nodes
    )
    nodes_left = problem.budget.nodes
    for supply in sorted(problem.budget.supplies, key=lambda each: -copies(each.resources, shape)):
        nodes = min(supply.replicas * supply.hosts, nodes_left)
        total += copies(supply.resources, shape) * nodes
        nodes_left -= nodes
    return total
