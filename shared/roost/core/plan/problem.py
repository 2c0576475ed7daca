"""The planner's interface: a `Problem` in shapes and counts, and the `Plan` that answers it.

A problem has one request for each demand queue, in the same order, so one index names both.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from roost.core.fit.group_search import LaunchBudget
from roost.core.fit.resources import FreeResources, Share
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.state.demands import Ask, Demand, GroupAsk


class Origin(IntEnum):
    """Where a planned node comes from. A lower value can take work sooner."""

    RUNNING = 0
    STARTING = 1
    NEW = 2


class DemandQueue(NamedTuple):
    """Waiting demands with one ask and one priority, in the order of service.

    A group whose earmarked nodes have begun to arrive is a queue of its own. The bundles that have
    such a node are its `earmarked_positions`, and `to_plan` has only the others.
    """

    ask: Ask | GroupAsk
    demands: list[Demand]
    # How much of each demand is planned: all that it waits for, less what its job's cap rules out.
    counts: list[int]
    to_plan: Ask | GroupAsk
    earmarked_positions: frozenset[int] = frozenset()


class Request(NamedTuple):
    """A number of equal leases, or of copies of one group, that need nodes."""

    ask: Ask | GroupAsk
    times: int


class Assignment(NamedTuple):
    """The part of one request that a node takes: some leases, or some bundles of one group."""

    request_index: int
    leases: int = 0
    # For a group: which of the request's copies, and the indexes of the bundles in its ask.
    copy: int = 0
    bundles: tuple[int, ...] = ()
    shares: tuple[Share, ...] = ()


class PlannedNodes(NamedTuple):
    """One or more equal nodes with equal assignments.

    `resources` is what each of them has left. It may be shared, so it is never changed in place.
    """

    origin: Origin
    node_type: str
    resources: FreeResources
    # The id of the running node or the starting instance, in which case `nodes` is 1.
    id: str = ""
    nodes: int = 1
    assignments: tuple[Assignment, ...] = ()


class Problem(NamedTuple):
    """The requests to serve, the nodes that exist, and what may be launched.

    Earlier nodes are filled first. Where the budget runs out, earlier requests come first.
    """

    planned_nodes: Sequence[PlannedNodes]
    budget: LaunchBudget
    requests: Sequence[Request]
    # What earlier plans assigned to starting nodes, and to new ones that are not yet launched.
    earmarked: Sequence[PlannedNodes] = ()
    # With None, any supply that fits a request may be bought for it.
    device_rule: DeviceNodeRule | None = None

    def waits_for(self, ask: Ask | GroupAsk) -> frozenset[str]:
        """Return the types that an ask waits for, rather than buy devices that it won't use."""
        return self.device_rule.waits_for(ask) if self.device_rule else frozenset()


class Plan(NamedTuple):
    """The problem's nodes, perhaps split, followed by those bought, all with their assignments.

    A group is assigned whole or not at all. `unassigned` has a count for each request. `gave_up`
    has the indexes of the requests whose search ended without proof that they do not fit.
    """

    planned_nodes: list[PlannedNodes]
    unassigned: list[int]
    gave_up: set[int]


# A planner must be deterministic, and confirm every assignment with the fit function.
Planner = Callable[[Problem], Plan]


def new_nodes(planned_nodes: Iterable[PlannedNodes]) -> Counter[str]:
    """Count the nodes that have yet to be launched, by node type."""
    count: Counter[str] = Counter()
    new = Origin.NEW
    for planned in planned_nodes:
        if planned.origin is new:
            count[planned.node_type] += planned.nodes
    return count
