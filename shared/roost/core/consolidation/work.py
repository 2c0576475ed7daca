"""Says which of a node's work may be moved and how, and which waiting work could use the node."""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum, auto
from itertools import chain
from operator import attrgetter

from roost.core.feasibility.impossible import ImpossibilityCheck
from roost.core.fit.resources import copies
from roost.core.model.errors import InvariantError
from roost.core.model.states import LeaseState
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Ask, Backlog, Demand, Group
from roost.core.state.job_limits import allows
from roost.core.state.nodes import Lease, Node
from roost.core.state.victims import Victim, demand_of, holders_on, may_preempt


class Mobility(StrEnum):
    """How a lease or a group can leave its node, or why it cannot."""

    # Its home gives the lease back after the present task, and gets one elsewhere for the next.
    BETWEEN_TASKS = auto()
    REPLACEABLE = auto()
    PREEMPTIBLE = auto()

    NOT_PREEMPTIBLE = auto()
    # It names its node, prefers some nodes to others, or asks to be spread.
    PINNED = auto()
    # Its job's cap or its queue's limit would keep it, or its successor, from starting elsewhere.
    CAPPED = auto()

    @property
    def can_move(self) -> bool:
        return self in (Mobility.BETWEEN_TASKS, Mobility.REPLACEABLE, Mobility.PREEMPTIBLE)


def work_on(state: State, nodes: Iterable[Node]) -> list[Victim]:
    """Return the leases outside bundles and the groups on these nodes, less what is ending."""
    return [each for each in holders_on(state, nodes) if not _is_ending(each)]


def _is_ending(work: Victim) -> bool:
    """True once it has been stopped. Work that is only warned still needs a place elsewhere."""
    if isinstance(work, Group):
        return all(each.ending for each in work.placed.values())
    return work.state is LeaseState.REVOKED


def live_demand(state: State, work: Victim) -> Demand:
    """Return the demand of something that `work_on` gave."""
    if (demand := demand_of(state, work)) is None:
        raise InvariantError(f"lease {work.id} has outlived its demand, and is not revoked")
    return demand


def is_replaceable(demand: Demand) -> bool:
    """True if its creator starts a successor when its node drains, as Serve does."""
    return isinstance(demand, Actor | Group) and demand.spec.replaceable


def mobility(state: State, work: Victim) -> Mobility:
    demand = live_demand(state, work)
    if _has_chosen_its_node(work, demand):
        return Mobility.PINNED
    if is_replaceable(demand):
        # Its bundles on other nodes would stay taken while its successor starts.
        if isinstance(work, Group) and len({x.node_id for x in work.placed.values()}) > 1:
            return Mobility.PINNED
        return Mobility.REPLACEABLE if allows(state, demand.ask) else Mobility.CAPPED
    if isinstance(work, Lease) and work.spread:
        return Mobility.PINNED
    if work.id in state.preemptions or may_preempt(state, work):
        return Mobility.CAPPED if _could_lose_its_cap(state, work) else Mobility.PREEMPTIBLE
    # A lease that was recalled and is still there runs a long task.
    is_granted = isinstance(work, Lease) and work.state is LeaseState.GRANTED
    if is_granted and isinstance(demand, Backlog) and demand.streaming:
        return Mobility.BETWEEN_TASKS
    return Mobility.NOT_PREEMPTIBLE


def at_home_on(state: State, nodes: Sequence[Node]) -> list[Demand]:
    """Return the work, wherever it runs, that was started from these nodes and so keeps them.

    That is their drivers and unfinished tasks. It is also each actor that may not be stopped, if
    the move would stop work that may have made it: an actor ends with its last handle.
    """
    found: list[Demand] = []
    for node in nodes:
        found += (state.jobs.live[id] for id in sorted(node.drivers))
        found += (state.backlogs[id] for id in sorted(node.backlogs))
        actors = filter(None, map(state.actors.live.get, sorted(node.actors)))
        unwilling = [each for each in actors if not (each.preemptible or each.spec.detached)]
        if unwilling and any(each.id in state.preemptible for each in work_on(state, [node])):
            found += unwilling
    return found


def has_movable_work(state: State) -> bool:
    """False if nothing that runs could move, which is far quicker to see than what can."""
    owners: Iterable[Actor | Group] = chain(state.actors.live.values(), state.groups.live.values())
    return (
        bool(state.preemptible)
        or any(map(attrgetter("streaming"), state.backlogs.values()))
        or any(each.spec.replaceable for each in owners)
    )


def _could_lose_its_cap(state: State, work: Victim) -> bool:
    """True of a group if other work waits under the same job's cap or queue's limit.

    A group's bundles come free one by one, so that work could take a part before the group returns.
    """
    accounts = set(work.accounts) if isinstance(work, Group) else None
    if not accounts:
        return False
    asks = (ask for ask in state.queues if not (isinstance(ask, Ask) and ask.bundle))
    return any(not accounts.isdisjoint(ask.accounts) for ask in asks)


def _has_chosen_its_node(work: Victim, demand: Demand) -> bool:
    if isinstance(work, Lease):
        if isinstance(demand.ask, Ask) and demand.ask.preferred_node_id == work.node_id:
            return True
        shapes = demand.ask.shapes
    else:
        shapes = work.bundles
    return any(shape.any_of or shape.named_nodes for shape in shapes)


def waiting_for_nodes(state: State) -> list[Demand]:
    """Return the first demand of each ask that waits for nothing but room on nodes."""
    is_possible = ImpossibilityCheck(state).is_possible
    return [
        first
        for ask, queue in state.queues.items()
        if not (isinstance(ask, Ask) and ask.bundle) and allows(state, ask) and is_possible(ask)
        # A group that was stopped is not placed until all of its bundles are free.
        if not (isinstance(first := queue[0], Group) and first.has_ending_bundles)
    ]


def with_use_for(node: Node, waiting: Iterable[Demand]) -> Iterator[Demand]:
    """Yield those of the waiting demands that could use a node if it were empty."""
    return (x for x in waiting if any(copies(node.empty, shape) for shape in set(x.ask.shapes)))
