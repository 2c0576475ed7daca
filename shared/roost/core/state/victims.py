"""Says which running work Roost may stop, and what ends with it.

A *victim* is a lease outside any bundle, or a whole group. Preemption and consolidation choose
victims, and `schedule.preemptions` stops them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from roost.core.state.cluster import Place, State
from roost.core.state.demands import Demand, Group, Job, LeaseDemand
from roost.core.state.nodes import Lease, Node
from roost.core.state.order import may_preempt_class

Victim = Lease | Group


def victim_with(state: State, id: int | str) -> Victim:
    """Return the lease or group with an id from `state.preemptible` or `state.preemptions`."""
    return state.leases[id] if isinstance(id, int) else state.groups.live[id]


def demand_of(state: State, victim: Victim) -> Demand | None:
    return victim if isinstance(victim, Group) else state.lease_demand(victim.demand_id)


def holders_on(state: State, nodes: Iterable[Node]) -> list[Victim]:
    """Return the leases outside bundles and the groups on these nodes, preemptible or not."""
    found: dict[int | str, Victim] = {}
    for node in nodes:
        found |= {id: lease for id in sorted(node.leases) if not (lease := state.leases[id]).bundle}
        found |= {id: state.groups.live[id] for id, _ in sorted(node.bundles)}
    return list(found.values())


def is_leaving(state: State, work: Victim) -> bool:
    """True if it has been warned, or told to end."""
    is_ending = work.has_ending_bundles if isinstance(work, Group) else work.id in state.revoked
    return is_ending or work.id in state.preemptions


def may_preempt(state: State, victim: Victim) -> bool:
    """True if it is preemptible, is not leaving yet, and so is all that would end with it."""
    if victim.id not in state.preemptible or victim.id in state.preemptions:
        return False
    if isinstance(victim, Group) and (not victim.placed or victim.has_ending_bundles):
        return False
    return all(each.preemptible for each in running_within(state, victim))


def protected_until_ms(state: State, victim: Victim) -> int:
    """Return when its minimum running time ends. A group's counts from its last bundle."""
    parts = victim.placed.values() if isinstance(victim, Group) else [victim]
    return max((each.started_ms for each in parts), default=0) + state.spec.min_runtime_ms


def running_within(state: State, victim: Victim) -> Iterator[Demand]:
    """Yield the other running work that would end with a group, or with a job's command."""
    demand = demand_of(state, victim)
    if isinstance(demand, Group):
        ids = sorted(demand.members)
    elif isinstance(demand, Job):
        jobs = (state.jobs.live[id] for id in (demand.id, *demand.driver_ids))
        ids = sorted(id for job in jobs for id in job.owned)
    else:
        return
    for each in map(state.demand, ids):
        if isinstance(each, LeaseDemand) and each.leases:
            yield each
        elif isinstance(each, Group) and each.placed:
            yield each
            yield from running_within(state, each)


def candidates_for(
    state: State, demand: Demand, for_guarantee: bool, in_part: bool
) -> list[Victim]:
    """Return the preemptible work that a demand has a right to, each taken by itself.

    Some of it may be leaving already, or be protected by other work or by its short running time.
    """
    found = []
    wanted = {name for shape in set(demand.ask.shapes) for name, _ in shape.amounts}
    for (queue, priority), ids in state.preemptible_by_class.items():
        if not may_preempt_class(demand, for_guarantee, queue, priority):
            continue
        for victim in (victim_with(state, id) for id in ids):
            if wanted.isdisjoint(held_by(victim)):
                continue
            if queue == demand.queue or Borrowed(state, in_part).take(victim):
                found.append(victim)
    return found


class Borrowed:
    """What the queues hold beyond their guarantees, from which work is taken piece by piece.

    With `in_part`, it also has work that lies across the edge of a guarantee, such as an actor with
    4 GPUs in a queue that is guaranteed 1. Nothing is taken that the guarantee has room for.
    """

    def __init__(self, state: State, in_part: bool = False) -> None:
        self._state, self._in_part = state, in_part
        self._taken: set[int | str] = set()
        # By queue: the sum of what was taken, and of each resource the least that one piece had.
        self._lost: dict[str, tuple[Counter[str], dict[str, int]]] = {}

    def take(self, *work: Victim) -> bool:
        """Take all of this work, or none if some is not borrowed. True if it was taken."""
        state, lost = self._state, self._lost.copy()
        for each in {each.id: each for each in work if each.id not in self._taken}.values():
            if not state.spec.queue(queue := each.share_key.queue).guaranteed:
                continue
            amounts, (total, least) = lost_with(state, each), lost.get(queue, (Counter(), {}))
            total = total + Counter(amounts)
            least = least | {name: min(n, least.get(name, n)) for name, n in amounts.items()}
            lost[queue] = total, least
            if self._in_part:
                total = Counter({name: n - least[name] + 1 for name, n in total.items()})
            if not state.shares.has_borrowed(queue, total):
                return False
        self._lost = lost
        self._taken.update(each.id for each in work)
        return True


def places_of(victim: Victim) -> list[Place]:
    """Return what a victim frees on each node."""
    if isinstance(victim, Group):
        return [Place(each.node_id, each.allocation) for each in victim.placed.values()]
    return [Place(victim.node_id, victim.allocation._replace(amounts=victim.amounts_in_use))]


def held_by(victim: Victim) -> dict[str, int]:
    if isinstance(victim, Lease):
        return dict(victim.amounts_in_use)
    total = Counter[str]()
    for each in victim.placed.values():
        total.update(dict(each.allocation.amounts))
    return total


def lost_with(state: State, victim: Victim) -> dict[str, int]:
    """Return what a victim's queue loses with it. For a job's command, that is the whole job."""
    if victim.kind != Job.kind:
        return held_by(victim)
    total = Counter(held_by(victim))
    for each in running_within(state, victim):
        if isinstance(each, Group):
            total.update(held_by(each))
        elif isinstance(each, LeaseDemand) and not each.ask.bundle:
            for id in each.leases:
                total.update(held_by(state.leases[id]))
    return total


def leases_inside(group: Group) -> list[int]:
    return sorted(id for reservation in group.placed.values() for id in reservation.leases)
