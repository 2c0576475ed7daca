"""The planner's interface: a problem in shapes and counts, and a plan for it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from roost.core.fit.group_search import LaunchBudget
from roost.core.fit.resources import FreeResources, Share
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.state.demands import Ask, Demand, GroupAsk


class Origin(IntEnum):
    """Soonest first."""

    RUNNING = 0
    STARTING = 1
    NEW = 2


class DemandQueue(NamedTuple):
    """Waiting demands with one ask and one priority, oldest first.

    A group for which nodes are held is a line of its own, and only its other bundles are planned.
    """

    ask: Ask | GroupAsk
    demands: list[Demand]
    # How much of each is planned: all that it waits for, but for what its job's cap rules out.
    counts: list[int]
    to_plan: Ask | GroupAsk
    earmarked_positions: frozenset[int] = frozenset()


class Request(NamedTuple):
    """So many equal leases, or so many copies of one group."""

    ask: Ask | GroupAsk
    times: int


class Assignment(NamedTuple):
    """What a node holds of one want: some leases, or some bundles of one copy of a group."""

    request_index: int
    leases: int = 0
    copy: int = 0
    bundles: tuple[int, ...] = ()
    shares: tuple[Share, ...] = ()


class PlannedNodes(NamedTuple):
    """Equal nodes with equal seats. `free` is what each has left, and is never changed in place."""

    origin: Origin
    node_type: str
    resources: FreeResources
    # Of the running node or the starting instance, of which a lot has just one.
    id: str = ""
    nodes: int = 1
    assignments: tuple[Assignment, ...] = ()


class Problem(NamedTuple):
    """Earlier lots are filled first. Where the stock runs out, earlier wants come first."""

    planned_nodes: Sequence[PlannedNodes]
    budget: LaunchBudget
    requests: Sequence[Request]
    # What earlier plans meant to seat, on starting nodes and on new ones not yet launched.
    earmarked: Sequence[PlannedNodes] = ()
    # Without it, any supply that has room may be bought.
    device_rule: DeviceNodeRule | None = None

    def waits_for(self, ask: Ask | GroupAsk) -> frozenset[str]:
        """The types for which the ask waits, in place of buying devices that it would not use."""
        return self.device_rule.waits_for(ask) if self.device_rule else frozenset()


class Plan(NamedTuple):
    """The problem's lots, perhaps split, then those bought. A group is seated whole or not at all.

    `unassigned` has a count for each want. `gave_up` names those that were not proved unseatable.
    """

    planned_nodes: list[PlannedNodes]
    unassigned: list[int]
    gave_up: set[int]


# It must be deterministic, and confirm every seat with the fit function.
Planner = Callable[[Problem], Plan]


def new_nodes(planned_nodes: Iterable[PlannedNodes]) -> Counter[str]:
    count: Counter[str] = Counter()
    new = Origin.NEW
    for planned in planned_nodes:
        if planned.origin is new:
            count[planned.node_type] += planned.nodes
    return count
