"""Words a DEADLOCK over resources: one cycle of demands and holders, and how to break it."""

from functools import partial
from itertools import pairwise

from roost.core.explain import keys
from roost.core.explain.asks import needs, without_a_launch
from roost.core.explain.drains import DrainWords
from roost.core.explain.holders import lease_title
from roost.core.feasibility.deadlocks import DeadlockDetector
from roost.core.feasibility.spec_search import smallest_changes
from roost.core.fit.resources import copies
from roost.core.model.phrases import listed, sentence
from roost.core.model.reasons import Wording
from roost.core.state.demands import Ask, Demand, Group
from roost.core.state.job_limits import allowances, queue_of
from roost.core.state.nodes import Lease
from roost.core.state.order import (
    rank,
)

_MAX_LINKS = 8

# A step on the path through a deadlock.
_Member = Demand | Lease


def deadlock(detector: DeadlockDetector, demand: Demand) -> Wording:
    path = _path(detector, demand)
    links = [_link(detector, a, b) for a, b in pairwise(path)]
    if len(links) > _MAX_LINKS:
        links = [*links[: _MAX_LINKS - 1], f"and after {len(links) - _MAX_LINKS} more, {links[-1]}"]
    detail = f"{needs(demand.ask)} Nothing that holds that can end: {'; '.join(links)}."
    words = Wording(detail, sentence(", or ".join(_remedies(detector, demand, path))))
    if isinstance(ask := demand.ask, Ask) and ask.bundle:
        return words
    return DrainWords(detector.state).added_to(words, set(ask.shapes))


def _path(detector: DeadlockDetector, start: Demand) -> list[_Member]:
    """Follow what waits for what from a demand, until a member comes up for the second time."""
    path: list[_Member] = [start]
    seen = {id(start)}
    while following := _following(detector, path[-1]):
        path.append(next((each for each in following if id(each) in seen), following[0]))
        if id(path[-1]) in seen:
            break
        seen.add(id(path[-1]))
    return path


def _following(detector: DeadlockDetector, member: _Member) -> list[_Member]:
    """Return the stuck members that this one waits for."""
    if isinstance(member, Lease):
        return detector.blockers(member)
    if not member.unmet:
        inside = (
            x for x in detector.leases.values() if x.bundle and x.bundle.group_id == member.id
        )
        return list(inside)
    holders = _holders(detector, member)
    # A group that is in its own way is the last explanation.
    return [each for each in holders if each is not member] or holders


def _holders(detector: DeadlockDetector, demand: Demand) -> list[_Member]:
    """Return the stuck leases and groups that have what a waiting demand needs."""
    state, ask = detector.state, demand.ask
    if isinstance(ask, Ask) and ask.bundle:
        group = state.groups.live[ask.bundle.group_id]
        placed = (group.placed[i] for i in group.named(ask.bundle.position) if i in group.placed)
        ids = sorted(id for each in placed for id in each.leases if id in detector.leases)
        return [detector.leases[id] for id in ids] or [group]
    holdings: list[tuple[_Member, str, tuple[tuple[str, int], ...]]] = [
        (lease, lease.node_id, lease.amounts_in_use)
        for lease in detector.leases.values()
        if not lease.bundle
    ]
    for group in detector.groups.values():
        holdings += [(group, r.node_id, r.allocation.amounts) for r in group.placed.values()]
    shapes, capped = set(ask.shapes), not detector.is_under_caps(ask, detector.groups.values())

    def in_the_way(holder: _Member, node_id: str, amounts: tuple[tuple[str, int], ...]) -> bool:
        accounts = holder.accounts if isinstance(holder, Lease | Group) else ()
        if capped and set(accounts).isdisjoint(ask.accounts):
            return False
        suited = (s for s in shapes if capped or copies(state.nodes.live[node_id].empty, s))
        return any(shape.amount(name) for shape in suited for name, _ in amounts)

    if direct := [holding[0] for holding in holdings if in_the_way(*holding)]:
        return direct
    # None has what it needs, so they are in its way by keeping nodes that fill a cap.
    return [holder for holder, _, _ in holdings]


def _link(detector: DeadlockDetector, member: _Member, following: _Member) -> str:
    """Word one step of the path."""
    first, second = _title(detector, member), _title(detector, following)
    if isinstance(member, Lease):
        return f"{first} waits in get for {second}"
    if not member.unmet:
        return f"{first} is in use by {second}"
    if following is member:
        return f"{first} has no room beside the bundles that it has kept"
    if isinstance(ask := member.ask, Ask) and ask.bundle and isinstance(following, Group):
        return f"{first} waits for {second}"
    half = "half-placed " if isinstance(following, Group) and following.unmet else ""
    return f"{first} needs what {half}{second} holds"


def _title(detector: DeadlockDetector, member: _Member) -> str:
    return lease_title(detector.state, member) if isinstance(member, Lease) else member.title


def _remedies(detector: DeadlockDetector, demand: Demand, path: list[_Member]) -> list[str]:
    """Return the fixes, of which any one would end the deadlock."""
    ask, remedies = demand.ask, []
    if isinstance(ask, Ask) and ask.bundle:
        remedies.append("reserve more in the group")
    elif not detector.is_under_caps(ask, detector.groups.values()):
        for account in allowances(detector.state, ask.accounts):
            alone, queue = ask._replace(accounts=(account,)), queue_of(account)
            remedy = "start the job with a larger max_resources"
            remedy = f"raise the limit of queue {queue}" if queue else remedy
            if remedy not in remedies and not detector.is_under_caps(
                alone, detector.groups.values()
            ):
                remedies.append(remedy)
        remedies = [listed(remedies)]
    else:
        state, fits = detector.state, partial(detector.would_fit, ask, detector.groups.values())
        changes = smallest_changes(state.spec, fits, len(state.nodes.live) + len(ask.shapes))
        remedies.append(
            listed(keys.steps(changes, state.spec)) if changes else without_a_launch(ask)
        )
    groups = {
        each.id: each for each in path if isinstance(each, Group) and each.unmet and each.placed
    }
    if blocked := next((each for each in path if isinstance(each, Lease)), None):
        remedies.append(f"have {_title(detector, blocked)} hold less while it waits")
    elif len(groups) > 1:
        youngest = max(groups.values(), key=rank)
        remedies.insert(0, f"wait for {youngest.title} to let go, as the youngest will")
    else:
        remedies += [f"remove {group.title} and create it again" for group in groups.values()]
    return remedies
