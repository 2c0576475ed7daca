"""Words what a running task, method or constructor is blocked on, and cycles of such calls."""

from roost.core.feasibility.blockers import BlockedOnItself, Blocker, is_in_constructor
from roost.core.feasibility.call_cycles import Cycles
from roost.core.model.phrases import sentence
from roost.core.model.reasons import Wording
from roost.core.state.cluster import State

_MAX_LINKS = 8
_FIX_FOR_CALLS = (
    "A call that waits keeps its place in its actor: call the actor's own method directly, return "
    "the reference in place of getting it, await it in an async actor, or raise max_concurrency."
)
_FIX_FOR_CONSTRUCTORS = (
    "An actor answers no call until its constructor has returned: move the get into a method."
)
_FIX_FOR_GENERATORS = (
    "Read the generator to its end, or drop it, before waiting for other work of the same actor."
)
_FIX_FOR_TASKS = "Cancel one of these tasks, and have none wait for a result that needs its own."


def call_cycle(state: State, cycles: Cycles, lease_id: int) -> Wording:
    """Word a DEADLOCK of running work, from this lease until the cycle closes."""
    path = {lease_id: None}  # An ordered set.
    following_id = cycles[lease_id]
    while following_id not in path:
        path[following_id] = None
        following_id = cycles[following_id]
    links: list[str] = []
    for position, id in enumerate(path):
        following = _running(state, cycles[id])
        if state.awaited[id].paused:
            links.append(f"is paused until its items are read by {following}")
            continue
        if position == len(path) - 1:
            following = f"work that cannot finish until {following} returns"
        verb = "waits for" if position else "waits with no timeout for"
        links.append(f"{verb} {following}")
    if len(links) > _MAX_LINKS:
        skipped = f"leads through {len(links) - _MAX_LINKS} more to work"
        links = [*links[: _MAX_LINKS - 1], skipped, links[-1]]
    detail = f"{_running(state, lease_id)} {', which '.join(links)}"
    return Wording(detail, _fix(state, list(path)))


def with_blocker(state: State, words: Wording, blocker: Blocker | None) -> Wording:
    """Add to the words of work that waits for a lease what that lease is itself blocked on.

    If the lease is stuck behind other work, the fix is that work's.
    """
    if blocker is None:
        return words
    if isinstance(blocker, BlockedOnItself):
        cycle = (
            "That in turn waits for a call to this same actor. Unless its wait times out, or "
            "something else ends it, this is a deadlock."
        )
        return Wording(f"{words.detail} {cycle}", _fix(state, [blocker.lease_id]))
    demand, reason, is_stuck = blocker
    awaited = sentence(f"that in turn waits for {demand.title}, whose reason is {reason.code}")
    fix = reason.fix if is_stuck else words.fix
    return Wording(f"{words.detail} {awaited} {reason.detail}", fix)


def _running(state: State, lease_id: int) -> str:
    """Name the constructor or function that runs on a lease."""
    if is_in_constructor(state, lease_id):
        return f"the constructor of {state.actors.live[state.leases[lease_id].demand_id].title}"
    return f"{state.awaited[lease_id].task_name or 'a call'}()"


def _fix(state: State, lease_ids: list[int]) -> str:
    if any(state.awaited[id].paused for id in lease_ids):
        return _FIX_FOR_GENERATORS
    if any(is_in_constructor(state, id) for id in lease_ids):
        return _FIX_FOR_CONSTRUCTORS
    actors = state.actors.live
    in_actor = any(state.leases[id].demand_id in actors for id in lease_ids)
    return _FIX_FOR_CALLS if in_actor else _FIX_FOR_TASKS
